"""A batch of trees, and the links that follow from each node's parent."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl


class Growth(NamedTuple):
    """Nodes in order of score, so that any first n of them are the best tree of n; int64 [bs, N]."""

    tokens: torch.Tensor
    parents: torch.Tensor
    depths: torch.Tensor

    @classmethod
    def empty(cls, bs: int, nodes: int, device: torch.device | str) -> "Growth":
        return cls._make(torch.zeros((bs, nodes), dtype=torch.int64, device=device) for _ in range(3))

    def first(self, bs: int) -> "Growth":
        return Growth(*(field[:bs] for field in self))


class Tree(NamedTuple):
    """Node 0 is the root, parents precede their children, and -1 means no node.

    tokens, parents, depths    int64 [bs, N]
    first_child, next_sibling  int64 [bs, N]
    lineage                    int32 [bs, N, F], the node's ancestor at each depth, itself last
    mask                       bool [bs, N, N], whether the column is on the row's lineage
    """

    tokens: torch.Tensor
    parents: torch.Tensor
    depths: torch.Tensor
    first_child: torch.Tensor
    next_sibling: torch.Tensor
    lineage: torch.Tensor
    mask: torch.Tensor

    @classmethod
    def empty(cls, bs: int, nodes: int, block: int, device: torch.device | str) -> "Tree":
        """Buffers for `bs` trees of bare roots, so that a graph's padded rows read valid ones."""

        def full(value: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.full((bs, nodes, *shape), value, dtype=dtype, device=device)

        lineage = full(-1, block, dtype=torch.int32)
        lineage[:, :, 0] = torch.arange(nodes, device=device)
        mask = torch.eye(nodes, dtype=torch.bool, device=device).repeat(bs, 1, 1)
        return cls(full(0), full(-1), full(0), full(-1), full(-1), lineage, mask)

    @classmethod
    def from_parents(cls, parents: torch.Tensor, block: int) -> "Tree":
        """Trees without tokens from parents [bs, N]. Works on the host: not for a round on a GPU."""
        bs, nodes = parents.shape
        tree = cls.empty(bs, nodes, block, parents.device)
        link_torch(Growth(tree.tokens, parents, tree.depths), tree)
        tree.depths.copy_(tree.mask.sum(2) - 1)
        return tree

    @classmethod
    def chains(cls, bs: int, nodes: int, device: torch.device | str) -> "Tree":
        return cls.from_parents(torch.arange(-1, nodes - 1, device=device).expand(bs, -1), nodes)

    def first(self, bs: int) -> "Tree":
        """Views of the first `bs` trees."""
        assert bs <= len(self.tokens)
        return Tree(*(field[:bs] for field in self))


@triton.jit
def _link_kernel(
    grown_tokens_ptr, grown_parents_ptr, grown_depths_ptr, grown_stride,
    tokens_ptr, parents_ptr, depths_ptr, first_child_ptr, next_sibling_ptr, lineage_ptr, mask_ptr,
    N: tl.constexpr, F: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    root, grown = tl.program_id(0).to(tl.int64) * N, tl.program_id(0).to(tl.int64) * grown_stride
    nodes = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    others = tl.arange(0, BLOCK_N)
    real = nodes < N
    parent = tl.load(grown_parents_ptr + grown + nodes, real, -1).to(tl.int32)
    other_parent = tl.load(grown_parents_ptr + grown + others, others < N, -2).to(tl.int32)[None, :]

    child = tl.min(tl.where(other_parent == nodes[:, None], others[None, :], N), 1)
    younger = (other_parent == parent[:, None]) & (others[None, :] > nodes[:, None])
    sibling = tl.min(tl.where(younger, others[None, :], N), 1)
    tl.store(first_child_ptr + root + nodes, tl.where(child < N, child, -1), real)
    tl.store(next_sibling_ptr + root + nodes, tl.where(sibling < N, sibling, -1), real)

    depth = tl.load(grown_depths_ptr + grown + nodes, real, 0).to(tl.int32)
    tl.store(tokens_ptr + root + nodes, tl.load(grown_tokens_ptr + grown + nodes, real), real)
    tl.store(parents_ptr + root + nodes, parent, real)
    tl.store(depths_ptr + root + nodes, depth, real)
    levels = tl.arange(0, BLOCK_F)[None, :]
    lineage = tl.full((BLOCK_ROWS, BLOCK_F), -1, tl.int32)
    sees = tl.zeros((BLOCK_ROWS, BLOCK_N), tl.int1)
    ancestor = tl.where(real, nodes, -1)
    for up in range(tl.max(depth) + 1):
        lineage = tl.where(levels == (depth - up)[:, None], ancestor[:, None], lineage)
        sees |= ancestor[:, None] == others[None, :]
        ancestor = tl.load(grown_parents_ptr + grown + ancestor, ancestor >= 0, -1).to(tl.int32)
    rows = (root + nodes)[:, None]
    tl.store(lineage_ptr + rows * F + levels, lineage, real[:, None] & (levels < F))
    tl.store(mask_ptr + rows * N + others[None, :], sees, real[:, None] & (others[None, :] < N))


def link(growth: Growth, tree: Tree) -> None:
    """Fill `tree` from as many of the grown nodes as it holds."""
    assert all(field.is_contiguous() for field in (*growth, *tree))
    bs, nodes, block = tree.lineage.shape
    _link_kernel[bs, triton.cdiv(nodes, 8)](
        *growth, growth.tokens.shape[1], *tree,
        nodes, block, triton.next_power_of_2(nodes), triton.next_power_of_2(block), 8,
    )  # fmt: skip


def link_torch(growth: Growth, tree: Tree) -> None:
    bs, nodes, block = tree.lineage.shape
    for field, grown in zip(tree, growth, strict=False):
        field.copy_(grown[:bs, :nodes])
    first_child, next_sibling = np.full((2, bs, nodes), -1)
    lineage, mask = np.full((bs, nodes, block), -1), np.zeros((bs, nodes, nodes), bool)
    for request, parents in enumerate(tree.parents.tolist()):
        paths = [[0]]
        for node in range(1, nodes):
            paths.append([*paths[parents[node]], node])
        for node in range(nodes - 1, 0, -1):
            next_sibling[request, node] = first_child[request, parents[node]]
            first_child[request, parents[node]] = node
        steps = [(node, depth, above) for node, path in enumerate(paths) for depth, above in enumerate(path)]
        rows, depths, ancestors = np.array(steps).T
        lineage[request, rows, depths], mask[request, rows, ancestors] = ancestors, True
    for field, links in zip(tree[3:], (first_child, next_sibling, lineage, mask), strict=True):
        field.copy_(torch.from_numpy(links))
