"""Memory planning for hybrids: no buffers per node, and our saved inputs charged instead.

Retired by: a way for an algorithm to declare its own verify scratch, as a model can.
"""

import math
from typing import Any

from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_schedule

from ddtree_patches.hooks import Hooks
from sglang_ddtree.backends.hybrid import gdn_layers, saved_for
from sglang_ddtree.equipment import widths_of


def saved_bytes_per_request(runner: Any) -> int:
    """Spread over the requests that were asked for; the planner may still settle on fewer."""
    if runner.is_draft_worker or not gdn_layers(runner):
        return 0
    requests = get_schedule().max_running_requests
    saved = saved_for(runner, math.ceil(widths_of(runner).rows(requests) / requests), "meta")
    return sum(part.nbytes for part in saved)


def _charge_saved_inputs(_: None, runner: Any, *args: Any, **kwargs: Any) -> None:
    if saved := saved_bytes_per_request(runner):
        runner.kv_cache_configurator.allocate_intermediate_ssm = False
        runner.kv_cache_configurator.extra_mamba_cache_bytes_per_request_row += saved


def _without_node_buffers(*args: Any, **kwargs: Any) -> tuple[tuple, dict]:
    return args, kwargs | {"speculative_num_draft_tokens": None}


HOOKS: Hooks = {
    "sglang.srt.model_executor.model_runner.ModelRunner.init_kv_cache_configurator": (
        HookType.AFTER,
        _charge_saved_inputs,
    ),
    "sglang.srt.mem_cache.memory_pool.MambaPool.__init__": (HookType.BEFORE, _without_node_buffers),
}
