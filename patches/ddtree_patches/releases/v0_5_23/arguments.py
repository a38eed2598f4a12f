"""What resolving DDTREE's arguments needs, in the launcher and again in the scheduler."""

import json
from typing import Any

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.speculative import dflash_utils
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.hf_transformers_utils import get_config

from ddtree_patches.algorithm import DDTree
from ddtree_patches.releases.v0_5_23 import add

# The scheduler calls these on any algorithm, and only the built-in ones have them.
_MISSING = ("create_future_map", "need_topk", "carries_draft_hidden_states", "get_platform_worker_cls")


def _drafter_config(resolved: Any) -> Any:
    return get_config(
        resolved.speculative_draft_model_path,
        trust_remote_code=resolved.trust_remote_code,
        revision=resolved.speculative_draft_model_revision,
        model_override_args=json.loads(resolved.json_model_override_args),
    )


def install() -> None:
    add(DDTree, **{name: vars(SpeculativeAlgorithm)[name] for name in _MISSING})
    add(speculative_hook, _load_draft_hf_config=_drafter_config)
    add(dflash_utils, is_dmtp_draft_config=lambda config: False)
    add(dflash_utils.DFlashDraftConfig, corrector=None, is_mla=False)
