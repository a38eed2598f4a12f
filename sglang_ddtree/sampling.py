"""The target's choice at each node, through SGLang's sampling pipeline.

The pipeline applies penalties, grammars, biases and custom processors to each node's logits
according to that node's own ancestors. We then pick tokens and walk the tree.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import create_sampler
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture

from ddtree_kernels.accept import Accepted, Pickers
from ddtree_kernels.ops import ops_for
from ddtree_kernels.sample import DRAWS, Law
from ddtree_kernels.tree import Tree

_stock_sampler = functools.cache(create_sampler)


class RoundSampling:
    """Made before the verify pass starts, so that a grammar's work on the host overlaps it."""

    def __init__(
        self, pipeline: SamplingPipeline, batch: ScheduleBatch, tree: Tree, positions: torch.Tensor
    ) -> None:
        self.tree, self.positions, self.draft_input = tree, positions, batch.spec_info
        links = tree.first_child, tree.next_sibling
        rows = VerifyRows(tree.tokens, positions, *links, custom_mask=tree.mask.flatten(), full_mask=False)
        self.step = pipeline.bind_verify(batch, rows)
        self.host_tree = (
            HostVerifyTree.from_device(*links, tree.tokens) if self.step.needs_host_tree else None
        )

    def accept(
        self, output: LogitsProcessorOutput, barrier: Callable | None, generator: torch.Generator
    ) -> tuple[Accepted, BlockAccept]:
        """The path, and its tokens as SGLang took them; a custom processor can cut those short."""
        batch = self.step.batch
        logits, info = self.step.adjust(output, host_tree=self.host_tree, barrier=barrier)
        seeded = {
            row: functools.partial(self._pick_with_seed, logits, info, row)
            for row, request in enumerate(batch.reqs if info.facts.seeded else ())
            if request.sampling_params.sampling_seed is not None and request.sampling_params.top_k > 1
        }
        path = choose_path(self.tree, logits, info, generator, seeded)

        # From here on the path is a chain, to which SGLang's own bookkeeping applies.
        wants_masks = info.sampling_mask_batch_indices is not None
        if batch.return_logprob or wants_masks:
            output.replace_next_token_logits(logits[path.rows.flatten()])
        masks = SpeculativeSamplingMaskCapture.from_logits(
            info,
            next_token_logits=output.next_token_logits,
            draft_input=self.draft_input,
            draft_token_num=path.rows.shape[1],
            bs=len(path.rows),
        )
        emitted = self.step.commit(as_block(path, batch.seq_lens), logits_output=output)
        if wants_masks:
            output.sampling_mask_output = masks.build_output(
                accept_tokens=emitted.tokens, accept_lens=emitted.accept_lens
            )
        return path._replace(lens=emitted.accept_lens), emitted

    def _pick_with_seed(
        self, logits: torch.Tensor, info: SamplingBatchInfo, row: int, nodes: slice
    ) -> torch.Tensor:
        """SGLang's own sampler at one request's nodes: its draw depends on seed and position alone."""
        own = logits.unflatten(0, self.positions.shape)[row, nodes].clone()
        per_node = {
            name: getattr(info, name)[row : row + 1].repeat_interleave(len(own), 0)
            for name in ("temperatures", "top_ks", "top_ps", "min_ps", "sampling_seeds")
        }
        own_info = dataclasses.replace(info, sampling_mask_batch_indices=None, **per_node)
        output = LogitsProcessorOutput(next_token_logits=own)
        return _stock_sampler()(output, own_info, False, None, None, self.positions[row, nodes])


def choose_path(
    tree: Tree,
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    generator: torch.Generator | None = None,
    pickers: Pickers | None = None,
) -> Accepted:
    """logits [bs * N, V], after the pipeline's stages."""
    ops = ops_for(logits.device)
    if info.facts.all_greedy:
        return ops.accept(tree, logits, None)
    bs, _, block = tree.lineage.shape
    noise = torch.rand((bs, block, DRAWS), generator=generator, device=logits.device)
    settings = info.temperatures.flatten(), info.top_ks, info.top_ps, info.min_ps
    law = Law._make([*(setting.contiguous() for setting in settings), noise])
    return ops.accept(tree, logits, law, pickers)


def as_block(path: Accepted, prefix_lens: torch.Tensor) -> BlockAccept:
    return BlockAccept(
        tokens=path.tokens,
        accept_lens=path.lens,
        num_correct_drafts=path.lens - 1,
        bonus_tokens=path.bonus,
        new_seq_lens=prefix_lens + path.lens,
    )


def compile_acceptance(tree: Tree, vocab: int) -> None:
    """Accept once greedily and once by sampling."""
    logits = tree.tokens.new_zeros((tree.tokens.numel(), vocab), dtype=torch.float32)
    bs, _, block = tree.lineage.shape
    ones = logits.new_ones(bs)
    for law in (None, Law(ones, ones.int(), ones, ones, logits.new_zeros((bs, block, DRAWS)))):
        ops_for(logits.device).accept(tree, logits, law)
