"""Checks and times rounds once weights, graphs and caches are final, before the scheduler reports ready.

Retired by: a call to the speculative worker at that point.
"""

from typing import Any

from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks
from sglang_ddtree import costs, self_check
from sglang_ddtree.metrics import Metrics
from sglang_ddtree.refusals import check_capacity
from sglang_ddtree.settings import SELF_CHECK


def _finish(scheduler: Any) -> None:
    worker = scheduler.draft_worker
    check_capacity(scheduler.max_total_num_tokens, get_decode_ahead())
    if SELF_CHECK.choice() == "on":
        self_check.check(scheduler)
    if len(worker.widths.every) > 1:
        costs.calibrate(scheduler)
    if scheduler.metrics_reporter.current_scheduler_metrics_enabled:
        worker.metrics = Metrics(scheduler.metrics_collector.labels)


HOOKS: Hooks = {"sglang.srt.managers.scheduler.Scheduler.get_init_info": (HookType.BEFORE, _finish)}
