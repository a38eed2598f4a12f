"""What DDTREE's worker needs of the scheduler, the DFlash worker and the memory planner."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.lora.layers import unwrap_lora_layer
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.allocation_sizing import get_alloc_page_size, get_alloc_reserve_per_decode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models import dflash
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative import dflash_worker_v2

from ddtree_patches import hooks
from ddtree_patches.releases.v0_5_23 import add
from ddtree_patches.releases.v0_5_23.sampling import SamplingPipeline, needs_history


def _nothing(*_: Any) -> None:
    pass


def _renaming(**old_names: str | None) -> tuple[HookType, Callable]:
    """A hook that gives keyword arguments their old names, or drops those that had none."""

    def rename(*args: Any, **kwargs: Any) -> tuple[tuple, dict]:
        return args, {old: value for name, value in kwargs.items() if (old := old_names.get(name, name))}

    return HookType.BEFORE, rename


def _tail_hook(tail: Callable) -> Callable:
    return lambda _runner, out, batch, _rows: tail(out.hidden_states, batch.input_ids, batch.req_pool_indices)


def _waits_for_last_result(grammar_waits: bool, batch: Any) -> bool:
    return grammar_waits or any(map(needs_history, batch.reqs))


def _with_overlap(*args: Any, **kwargs: Any) -> tuple[tuple, dict]:
    """Only a rehearsal leaves this argument out."""
    return args, kwargs if len(args) > 6 else {"enable_overlap": False} | kwargs


def _unrounded_embeddings(arguments: dict, runner: Any, batch: Any, *_: Any, **__: Any) -> dict:
    """SGLang rounds given embeddings to bf16, whatever the drafter's dtype."""
    keep = runner.is_draft_worker and "input_embeds" in arguments
    return arguments | {"input_embeds": batch.input_embeds} if keep else arguments


def _reserve_for_widest(requests: Any, *, reserve: int, page_size: int) -> tuple[tuple, dict]:
    return (requests,), {"reserve": get_alloc_reserve_per_decode(), "page_size": page_size}


def _row_for_reserve(headroom: int) -> int:
    return max(headroom, get_alloc_reserve_per_decode() + get_alloc_page_size())


def _charge_saved_inputs(_: None, runner: Any, *args: Any, **kwargs: Any) -> None:
    """This planner charges by the state slot, of which a request has several."""
    from ddtree_patches.gdn_memory import saved_bytes_per_request

    if saved := saved_bytes_per_request(runner):
        planner = runner.kv_cache_configurator
        planner.extra_mamba_cache_bytes_per_req += saved // planner._calculate_mamba_ratio()


_SRT = "sglang.srt."
_HOOKS: hooks.Hooks = {
    _SRT + "managers.utils.GenerationBatchResult.__init__": _renaming(
        side_stream_done=None, kv_weight_version_record=None
    ),
    _SRT + "managers.schedule_batch.ScheduleBatch.init_new": (HookType.BEFORE, _with_overlap),
    _SRT + "model_executor.model_runner.ModelRunner._extend_forward_kwargs": (
        HookType.AFTER,
        _unrounded_embeddings,
    ),
    _SRT + "speculative.dflash_info.DFlashVerifyInput.__init__": _renaming(iteration_ids="kv_loc_plan"),
    _SRT + "speculative.spec_sampling_mask.SpeculativeSamplingMaskCapture.build_output": _renaming(
        accept_tokens="out_tokens", accept_lens="commit_lens"
    ),
    _SRT + "speculative.draft_worker_common.make_draft_sampler_capture_hook": (HookType.REPLACE, _tail_hook),
    _SRT + "managers.schedule_batch.ScheduleBatch.grammar_needs_sync": (
        HookType.AFTER,
        _waits_for_last_result,
    ),
    _SRT + "mem_cache.allocation_sizing.page_aligned_decode_alloc_lens": (
        HookType.BEFORE,
        _reserve_for_widest,
    ),
    _SRT + "mem_cache.allocation_sizing.get_req_to_token_extra_context_len": (
        HookType.AFTER,
        _row_for_reserve,
    ),
    _SRT + "mem_cache.kv_cache_configurator._pd_prefill_skips_mamba_spec_state": (
        HookType.REPLACE,
        lambda: True,
    ),
}
_PLANNER = _SRT + "model_executor.model_runner.ModelRunner.init_kv_cache_configurator"


def install() -> None:
    sys.modules[_SRT + "speculative.dflash_candidate_topk"] = dflash
    add(dflash_worker_v2, _draft_rows=lambda _drafter, blocks: blocks[:, 1:])
    add(
        worker := dflash_worker_v2.DFlashWorkerV2,
        _sampling_lm_head=property(lambda self: unwrap_lora_layer(self.model_runner.model.lm_head)),
        _append_target_hidden_decode=worker._append_target_hidden_to_draft_kv_by_loc,
        _join_aux=_nothing,
        _aux_pending=False,
    )
    add(
        ModelRunner,
        sampling_pipeline=SamplingPipeline(),
        sampling_params_pool=SimpleNamespace(write=_nothing),
    )
    add(Scheduler, _set_sampling_launch_state=_nothing)
    add(TpModelWorker, sampling_barrier=None)
    add(GenerationBatchResult, kv_weight_version_record=None)
    add(
        LogitsProcessorOutput,
        replace_next_token_logits=lambda self, new: setattr(self, "next_token_logits", new),
    )
    # Seeds count only under deterministic inference here, which DDTREE refuses.
    add(
        SamplingBatchInfo,
        facts=property(lambda self: SimpleNamespace(all_greedy=self.is_all_greedy, seeded=False)),
    )
    hooks.INSTEAD[_SRT + "sampling.sampling_params_pool._any_row_with_seed"] = {}
    hooks.INSTEAD[_PLANNER] = {_PLANNER: (HookType.AFTER, _charge_saved_inputs)}
    hooks.apply(_HOOKS)
