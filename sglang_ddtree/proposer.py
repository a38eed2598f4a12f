"""From the drafter's output to a tree, as the tail of the draft graph."""

from collections.abc import Callable
from typing import Any

import torch

from ddtree_kernels.ops import ops_for
from ddtree_kernels.tree import Tree


class Proposer:
    """Builds each batch's trees in `trees`, the fixed buffers that the verify graphs read."""

    def __init__(
        self,
        trees: Tree,
        head: Any,
        vocab: int,
        project: Callable[[torch.Tensor, int], torch.Tensor],
    ) -> None:
        self.trees, self.project = trees, project
        self.ops = ops_for(trees.tokens.device)
        _, nodes, self.block = trees.lineage.shape
        # A node of rank r has r better siblings in the tree, so N - 1 candidates are enough.
        self.k = min(nodes - 1, vocab)
        # A head that is tied to a plain embedding is whole on every rank.
        self.group = head.tp_group if getattr(head, "tp_size", 1) > 1 else None
        self.shard_start, self.shard_size = 0, vocab
        if self.group is not None:
            self.shard_start = head.shard_indices.org_vocab_start_index
            self.shard_size = head.shard_indices.num_org_elements

    def __call__(
        self,
        hidden: torch.Tensor,
        block_tokens: torch.Tensor,
        _requests: torch.Tensor | None = None,
    ) -> None:
        """hidden [bs * F, H]; block_tokens [bs * F], each block led by its anchor."""
        roots = block_tokens[:: self.block]
        logits = self.project(hidden, self.shard_size)
        if self.group is None:
            tokens, logprobs, _ = self.ops.top_candidates(logits, self.k)
        else:
            tokens, logprobs = self._candidates_of_all_shards(logits)
        shape = len(roots), self.block - 1, self.k
        self.ops.build_tree(roots, tokens.view(shape), logprobs.view(shape), self.trees.first(len(roots)))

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
