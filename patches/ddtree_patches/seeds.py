"""Honours `sampling_seed`, which SGLang drops under any speculative algorithm.

Its reason is that drafts are sampled; ours are not. Retired by: asking the algorithm.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks


def _any_sampled_with_seed(has_seed: Any, top_ks: Any) -> bool:
    return bool((has_seed & (top_ks > 1)).any())


HOOKS: Hooks = {
    "sglang.srt.sampling.sampling_params_pool._any_row_with_seed": (
        HookType.REPLACE,
        _any_sampled_with_seed,
    ),
}
