"""SGLang's DFlash worker, as the few steps that a tree round needs.

This file holds every private name of that worker that we use. Loading, prefill, idle steps and
the drafter's cache stay SGLang's.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.kernels.ops.speculative.dflash import _prepare_dflash_draft_block_unchecked
from sglang.srt.environ import envs
from sglang.srt.lora.layers import unwrap_lora_layer
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, enable_num_token_non_padded
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.speculative import dflash_worker_v2 as stock
from sglang.srt.speculative.dflash_candidate_topk import _project_candidate_logits
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_utils import draft_tp_context

from ddtree_kernels.evidence import Drafts
from sglang_ddtree.settings import MAX_BLOCK


class Window(NamedTuple):
    """The cache slots that the scheduler reserved past each prefix, at least max(F, N) of them.

    They are read once, before verify: after it the scheduler may reuse a request's table row.
    tokens (the anchor, then masks), positions and slots are int64 [bs, max(F, N)].
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor


class DFlashHost(stock.DFlashWorkerV2):
    draft_tail: Any  # a callable that the draft graph runs on the drafter's output
    fed_blocks: list[int]  # the counts of blocks for which `feed_drafter` gets a graph

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nodes = get_spec().speculative_num_draft_tokens
        with (
            # The stock worker takes this setting for the draft block.
            get_spec().override(speculative_num_draft_tokens=get_spec().speculative_dflash_block_size),
            # Past the context that it was trained on, a drafter only gets fewer tokens accepted.
            envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.override(True),
        ):
            super().__init__(*args, **kwargs)
        self.speculative_num_draft_tokens = self.nodes = nodes
        self._block_starts = torch.arange(
            0, MAX_BLOCK, self.block_size, dtype=torch.int32, device=self.device
        )

    def _init_aux_graph_runner(self) -> None:
        """The stock method sizes these graphs by the target's."""
        runner = self.model_runner
        stock_sizes = runner.decode_cuda_graph_capture_bs, runner.max_running_requests
        runner.decode_cuda_graph_capture_bs, runner.max_running_requests = self.fed_blocks, sys.maxsize
        super()._init_aux_graph_runner()
        runner.decode_cuda_graph_capture_bs, runner.max_running_requests = stock_sizes

    def capture_target(self, nodes: int) -> Any:
        """A runner of the target's verify graphs at another width."""
        runner_class = type(self.model_runner.decode_cuda_graph_runner)
        return runner_class(self.model_runner, speculative_num_draft_tokens=nodes)

    def _maybe_build_draft_sampler(self) -> Any:
        return self.draft_tail

    def _maybe_build_fused_select(self) -> None:
        """DFlash2's selector walks one path, which a tree does not use."""

    def _defer_target_verify_gather(self) -> None:
        """Acceptance reads whole rows of logits on every rank."""

    def _validate_phase1_sampling_support(self, batch: ScheduleBatch) -> None:
        """Every sampling setting is supported."""

    @property
    def draft_head(self) -> torch.nn.Module:
        return self._sampling_lm_head

    def draft_logits(self, hidden: torch.Tensor, shard_size: int) -> torch.Tensor:
        """This rank's logits [bs * (F - 1), shard_size], from the drafter's output [bs * F, H]."""
        head, config = self.draft_head, self.draft_model.draft_config
        rows = stock._draft_rows(self.draft_model, hidden.unflatten(0, (-1, self.block_size)))
        quantized = stock.should_apply_lm_head_quant_method(head, getattr(head, "quant_method", None))
        logits = _project_candidate_logits(
            rows.flatten(0, 1), head, num_org=shard_size, use_quant_head=quantized
        )[:, :shard_size]
        if config.output_multiplier != 1:
            logits = logits * config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = cap * torch.tanh(logits / cap)
        return logits

    def draft_pairs(self, hidden: torch.Tensor, drafts: Drafts) -> torch.Tensor:
        """DFlash2's selector as `Drafts.pairs`: it shares out the candidates' mass anew for each parent."""
        self.selector.top_k = drafts.candidates.shape[2]
        lattice = self.selector.build_lattice(
            candidate_ids=drafts.candidates,
            unary_logits=drafts.logprobs,
            hidden_states=stock._draft_rows(self.draft_model, hidden.unflatten(0, (-1, self.block_size))),
            anchor_token_ids=drafts.roots,
        )
        return (lattice.log_softmax(-1) + drafts.logprobs.logsumexp(-1)[..., None, None]).contiguous()

    def finished_prompts(
        self, batch: ScheduleBatch, first_tokens: torch.Tensor
    ) -> Iterator[tuple[Any, torch.Tensor]]:
        """Each request whose prefill this batch ends, and its whole text, int64 [n] on the device."""
        for row, (request, length) in enumerate(zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True)):
            if length == len(ids := request.full_untruncated_fill_ids):
                prompt = (
                    torch.from_numpy(np.array(ids, np.int64)).pin_memory().to(self.device, non_blocking=True)
                )
                yield request, torch.cat([prompt, first_tokens[row : row + 1]])

    def open_window(self, batch: ScheduleBatch) -> Window:
        table = self.model_runner.req_to_token_pool.req_to_token
        anchors, width = batch.spec_info.bonus_tokens, max(self.block_size, self.nodes)
        if self.device == "cpu":
            positions = batch.seq_lens[:, None] + torch.arange(width)
            tokens = torch.full_like(positions, self._mask_token_id)
            tokens[:, 0] = anchors
            return Window(tokens, positions, table[batch.req_pool_indices[:, None], positions].long())
        # The overlap scheduler may have made these lengths on another stream.
        batch.seq_lens.record_stream(torch.cuda.current_stream())
        window = Window(*(anchors.new_empty((len(anchors), width), dtype=torch.int64) for _ in range(3)))
        _prepare_dflash_draft_block_unchecked(
            anchors, batch.seq_lens, batch.req_pool_indices, table, *window, self._mask_token_id
        )
        return window

    def run_drafter(self, batch: ScheduleBatch, window: Window) -> torch.Tensor | None:
        """The drafter's output [bs * F, H], or None if it ran as a graph, whose tail has used it."""
        tokens, positions, slots = (x[:, : self.block_size].flatten() for x in window)
        embed = stock._resolve_dflash_embedding_module(self.draft_model, self.model_runner.model)
        embeddings = unwrap_lora_layer(embed)(tokens)
        if self._noise_embed_scale != 1:
            embeddings = embeddings * self._noise_embed_scale
        lens_cpu = _host_lens(batch)
        forward_batch = ForwardBatch(
            forward_mode=ForwardMode.TARGET_VERIFY,
            batch_size=len(lens_cpu),
            input_ids=tokens,
            input_embeds=embeddings,
            positions=positions,
            req_pool_indices=batch.req_pool_indices,
            seq_lens=batch.seq_lens,
            seq_lens_cpu=lens_cpu,
            seq_lens_sum=int(lens_cpu.sum()),
            out_cache_loc=slots,
            spec_algorithm=SpeculativeAlgorithm.DFLASH,
            spec_info=self._draft_block_spec_info,
            capture_hidden_mode=CaptureHiddenMode.NULL,
            num_token_non_padded=(
                tokens.new_full((), len(tokens), dtype=torch.int32) if enable_num_token_non_padded() else None
            ),
            global_num_token_non_padded_cpu=len(tokens),
            can_run_decode_cuda_graph=batch.can_run_decode_cuda_graph,
        )
        self._plan(batch, slots).bind(forward_batch, self.draft_model_runner.runner_ids)
        self._join_aux()  # the last round's `feed_drafter` may run on a side stream
        with torch.inference_mode(), draft_tp_context(self.draft_parallel_layout):
            output = self.draft_model_runner.forward(forward_batch)
        return None if output.can_run_graph else output.logits_output.hidden_states

    def run_target(
        self, batch: ScheduleBatch, window: Window, tokens: torch.Tensor, positions: torch.Tensor
    ) -> GenerationBatchResult:
        """One pass over tokens and positions [bs, N]; the backends hold the trees' shape."""
        batch.out_cache_loc = window.slots[:, : self.nodes].flatten()
        verify_input = DFlashVerifyInput(
            draft_token=tokens.flatten(),
            positions=positions.flatten(),
            draft_token_num=self.nodes,
            iteration_ids=self._plan(batch, batch.out_cache_loc),
        )
        scheduler_lens = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu = _host_lens(batch)
        batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        forward_batch, _ = verify_input.prepare_for_verify(
            batch, self.target_worker, defer_metadata_init=True
        )
        batch.seq_lens_cpu, batch.seq_lens_sum = scheduler_lens
        return self.target_worker.forward_batch_generation(
            batch=None, forward_batch=forward_batch, is_verify=True
        )

    def feed_drafter(self, window: Window, hidden: torch.Tensor, lens: torch.Tensor) -> None:
        """Write the first `lens` [bs] of the paths' hidden states [bs * F, *] to the drafter's cache.

        SGLang takes one block for each request, so a longer path goes in as several requests.
        """
        longest, block = len(hidden) // len(lens), self.block_size
        if longest > block:
            lens = (lens[:, None] - self._block_starts[: longest // block]).clamp_(0, block).flatten()
        positions, slots = (x[:, :longest].flatten() for x in window[1:])
        self._append_target_hidden_decode(
            target_hidden=hidden,
            cache_loc=slots,
            cache_loc_2d=slots.view(-1, block),
            positions=positions,
            commit_lens=lens,
        )

    def close_round(self, verified: GenerationBatchResult, emitted: BlockAccept) -> GenerationBatchResult:
        # The scheduler would copy these to the host.
        verified.logits_output.hidden_states = None
        return GenerationBatchResult(
            logits_output=verified.logits_output,
            next_token_ids=emitted.tokens.flatten(),
            accept_lens=emitted.accept_lens,
            new_seq_lens=emitted.new_seq_lens,
            next_draft_input=self._make_next_draft_input_decode(
                bonus_tokens=emitted.bonus_tokens, new_seq_lens=emitted.new_seq_lens
            ),
            speculative_num_draft_tokens=self.nodes,
            speculative_output_stride=emitted.tokens.shape[1],
            can_run_cuda_graph=verified.can_run_cuda_graph,
            side_stream_done=self._aux_done if self._aux_pending else None,
            kv_weight_version_record=verified.kv_weight_version_record,
        )

    def _plan(self, batch: ScheduleBatch, slots: torch.Tensor) -> Any:
        return self.model_runner.runner_ids.plan(
            req_pool_indices=batch.req_pool_indices,
            seq_lens=batch.seq_lens,
            seq_lens_cpu=_host_lens(batch),
            write_virtual=slots,
            read_extent=len(slots) // len(batch.seq_lens),
        )


def _host_lens(batch: ScheduleBatch) -> torch.Tensor:
    """Prefix lengths [bs] on the host: exact if a backend asked for them, else upper bounds."""
    return batch.spec_info.nxt_kv_lens_cpu if batch.seq_lens_cpu is None else batch.seq_lens_cpu
