"""From the drafter's output to a tree, as the tail of the draft graph."""

from collections.abc import Callable
from typing import Any

import torch

from ddtree_kernels.evidence import Drafts
from ddtree_kernels.tree import Growth, Tree
from sglang_ddtree.scorers import Marginal


class Proposer:
    """Grows each batch's nodes in fixed buffers, from which `write` fills the tree of a width."""

    def __init__(
        self,
        scorer: Marginal,
        head: Any,
        project: Callable[[torch.Tensor, int], torch.Tensor],
        pairs: Callable[[torch.Tensor, Drafts], torch.Tensor] | None = None,
    ) -> None:
        self.scorer, self.project, self.pairs = scorer, project, pairs
        sizes, self.ops, self.k = scorer.sizes, scorer.ops, scorer.k
        self.growth = Growth.empty(sizes.batch, sizes.nodes, sizes.device)
        self.first_choices = self.growth.tokens.new_zeros(sizes.batch)
        self.limits = self.growth.tokens.new_zeros(2, dtype=torch.int32)
        # A head that is tied to a plain embedding is whole on every rank.
        self.group = head.tp_group if getattr(head, "tp_size", 1) > 1 else None
        self.shard_start, self.shard_size = 0, sizes.vocab
        if self.group is not None:
            self.shard_start = head.shard_indices.org_vocab_start_index
            self.shard_size = head.shard_indices.num_org_elements

    def limit(self, trees: Tree) -> None:
        """From now on, grow as many nodes as `trees` hold, and as deep."""
        for limit, value in zip(self.limits, trees.lineage.shape[1:], strict=True):
            limit.fill_(value)

    def __call__(self, hidden: torch.Tensor, block_tokens: torch.Tensor, requests: torch.Tensor) -> None:
        """hidden [bs * F, H]; block_tokens [bs * F], each block led by its anchor; requests [bs]."""
        bs, logits = len(requests), self.project(hidden, self.shard_size)
        if self.group is None:
            tokens, logprobs, _ = self.ops.top_candidates(logits, self.k)
        else:
            tokens, logprobs = self._candidates_of_all_shards(logits)
        roots = block_tokens[:: self.scorer.sizes.block]
        drafts = Drafts(roots, requests, tokens.view(bs, -1, self.k), logprobs.view(bs, -1, self.k))
        if self.pairs is not None:
            drafts = drafts._replace(pairs=self.pairs(hidden, drafts))
        self.first_choices[:bs].copy_(drafts.candidates[:, 0, 0])
        self.scorer.grow(drafts, self.limits, self.growth.first(bs))

    def write(self, tree: Tree) -> None:
        self.ops.link(self.growth, tree)

    def _candidates_of_all_shards(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Merge each rank's best K. Every rank merges the same gathered values, so trees agree."""
        assert self.group is not None
        # Tokens travel as fp32, which is exact below 2 ** 24, so that one collective is enough.
        packed = logits.new_full((len(logits), 1, 2 * self.k + 1), -torch.inf, dtype=torch.float32)
        if own := min(self.k, self.shard_size):
            tokens, logprobs, log_norms = self.ops.top_candidates(logits, own)
            packed[:, 0, :own] = tokens + self.shard_start
            packed[:, 0, self.k : self.k + own] = logprobs
            packed[:, 0, -1] = log_norms
        tokens, logprobs, log_norms = self.group.all_gather(packed, dim=1).split(self.k, -1)
        logprobs = (logprobs + log_norms.log_softmax(1)).flatten(1)
        logprobs, order = logprobs.sort(descending=True, stable=True)
        return tokens.flatten(1).gather(1, order[:, : self.k]).long(), logprobs[:, : self.k].contiguous()
