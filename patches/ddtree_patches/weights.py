"""Lets `/update_weights_from_disk` work. SGLang would load the target's checkpoint into the drafter too.

Retired by: an update that names the drafter's own path, and tells the worker of new graphs.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks


def _drafter_keeps_its_checkpoint(updater: Any, *source: Any, **options: Any) -> tuple[tuple, dict]:
    if (runner := updater.get_model_runner()).is_draft_worker:
        source = runner.model_config.model_path, runner.load_config.load_format
    return (updater, *source), options


def _recapture(_: Any, manager: Any, _request: Any) -> None:
    manager.draft_worker.capture_other_widths()


_RUNNER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater."
_SCHEDULER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager."
HOOKS: Hooks = {
    _RUNNER + "update_weights_from_disk": (HookType.BEFORE, _drafter_keeps_its_checkpoint),
    _SCHEDULER + "update_weights_from_disk": (HookType.AFTER, _recapture),
}
