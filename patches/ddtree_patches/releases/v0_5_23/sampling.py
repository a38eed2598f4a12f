"""1.0.1's sampling pipeline for a verify pass, which 0.5.23 lacks.

0.5.23 gives every drafted token the penalties of the round's start. Here each node gets its own,
from the request's output on the host, so such a batch waits for its last result (`needs_history`).
A request with a custom processor keeps one token a round, as the processor may read that output.
"""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.layers.sampler import apply_custom_logit_processor
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask

HostVerifyTree = GrammarTree


class BlockAccept(NamedTuple):
    tokens: torch.Tensor
    accept_lens: torch.Tensor
    num_correct_drafts: torch.Tensor
    bonus_tokens: torch.Tensor
    new_seq_lens: torch.Tensor


class VerifyRows(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    first_child: torch.Tensor
    next_sibling: torch.Tensor
    custom_mask: torch.Tensor
    full_mask: bool


def _is_penalized(request: Any) -> bool:
    wanted = request.sampling_params
    additive = wanted.frequency_penalty or wanted.presence_penalty
    return bool(additive or wanted.repetition_penalty != 1 or len(request.output_ids) < wanted.min_new_tokens)


def needs_history(request: Any) -> bool:
    return _is_penalized(request) or bool(request.custom_logit_processor)


def _penalize(logits: torch.Tensor, request: Any, tokens: torch.Tensor, mask: torch.Tensor) -> None:
    """logits [N, V], tokens [N] and mask [N, N] are one request's. Its output ends with the root."""
    wanted, output = request.sampling_params, tokens.new_tensor(list(request.output_ids))
    drafted = mask[:, 1:].to(logits.dtype)
    counts = torch.zeros_like(logits).scatter_add_(1, tokens[1:].expand_as(drafted), drafted)
    counts += output.bincount(minlength=logits.shape[1])
    logits -= wanted.frequency_penalty * counts + wanted.presence_penalty * (counts > 0)
    if len(output) < wanted.min_new_tokens:
        tokenizer = request.tokenizer
        groups = wanted.stop_token_ids, request.eos_token_ids, tokenizer.additional_stop_token_ids
        stops = {tokenizer.eos_token_id, *(token for group in groups for token in group or ())} - {None}
        early = len(output) + drafted.sum(1, keepdim=True) < wanted.min_new_tokens
        logits[:, list(stops)] += torch.where(early, -torch.inf, 0.0)
    scales = torch.where(counts > 0, wanted.repetition_penalty, 1.0)
    logits.copy_(torch.where(logits < 0, logits * scales, logits / scales))


class _Step:
    def __init__(self, batch: Any, rows: VerifyRows) -> None:
        self.batch, self.rows, self.needs_host_tree = batch, rows, batch.has_grammar

    def adjust(self, output: Any, host_tree: Any, barrier: None) -> tuple[torch.Tensor, Any]:
        logits, info, (bs, nodes) = output.next_token_logits, self.batch.sampling_info, self.rows.tokens.shape
        by_request, masks = logits.view(bs, nodes, -1), self.rows.custom_mask.view(bs, nodes, nodes)
        for row, request in enumerate(self.batch.reqs):
            if _is_penalized(request):
                _penalize(by_request[row], request, self.rows.tokens[row], masks[row])
        if host_tree is not None:
            allowed = build_grammar_vocab_mask(
                reqs=self.batch.reqs,
                tree=host_tree,
                sampling_info=info,
                device=logits.device,
                barrier=barrier,
            )
            if allowed is not None:
                allowed.apply(logits)
        if info.logit_bias is not None:
            by_request += info.logit_bias[:, None]
        if info.has_custom_logit_processor:
            apply_custom_logit_processor(by_request[:, 0], info)
        return logits, info

    def commit(self, block: BlockAccept, logits_output: Any) -> BlockAccept:
        if (info := self.batch.sampling_info).has_custom_logit_processor:
            lens = block.accept_lens.clone()
            for entry in info.custom_logit_processor.values():
                lens.index_fill_(0, entry.indices, 1)
            bonus = block.tokens.gather(1, lens[:, None].long() - 1)[:, 0]
            block = BlockAccept(block.tokens, lens, lens - 1, bonus, self.batch.seq_lens + lens)
        if self.batch.return_logprob:
            compute_spec_logprobs(
                self.batch, logits_output, block.tokens.flatten(), chain_stride=block.tokens.shape[1]
            )
        return block


class SamplingPipeline:
    bind_verify = _Step
