"""Runs the last checks once weights, graphs and caches are final, before the scheduler reports ready.

Retired by: a call to the speculative worker at that point.
"""

from typing import Any

from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks
from sglang_ddtree import self_check
from sglang_ddtree.refusals import check_capacity
from sglang_ddtree.settings import read_self_check


def _check(scheduler: Any) -> None:
    check_capacity(scheduler.max_total_num_tokens, get_decode_ahead())
    if read_self_check():
        self_check.check(scheduler)


HOOKS: Hooks = {"sglang.srt.managers.scheduler.Scheduler.get_init_info": (HookType.BEFORE, _check)}
