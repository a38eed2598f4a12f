"""Graphs for several widths, each at the batch sizes where it can pay, within one bound on rows.

Retired by: a graph runner that takes its batch sizes as an argument.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks
from sglang_ddtree.backends.assembly import batch_capacity
from sglang_ddtree.equipment import widths_of


def _batch_sizes(stock: Any, runner: Any, width: int = 1, **options: Any) -> tuple[list[int], list[int]]:
    captured, compiled = stock(runner, width, **options)
    if runner.is_draft_worker or width == (widths := widths_of(runner)).base:
        return captured, compiled
    kept = widths.graphed(width, captured, batch_capacity(runner))
    return kept, [bs for bs in compiled if bs in kept]


def _logits_rows(stock: Any, runner: Any) -> int:
    return stock(runner) if runner.is_draft_worker else widths_of(runner).rows(batch_capacity(runner))


_EXECUTOR = "sglang.srt.model_executor."
HOOKS: Hooks = {
    _EXECUTOR + "runner.base_cuda_graph_runner.get_batch_sizes_to_capture": (HookType.AROUND, _batch_sizes),
    _EXECUTOR + "model_runner.ModelRunner.max_decode_logits_rows": (HookType.AROUND, _logits_rows),
}
