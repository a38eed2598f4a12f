"""A batch of trees, and the links that follow from each node's parent."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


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
        tree.parents.copy_(parents)
        link_torch(tree)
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
    parents_ptr, depths_ptr, first_child_ptr, next_sibling_ptr, lineage_ptr, mask_ptr,
    N: tl.constexpr, F: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    root = tl.program_id(0).to(tl.int64) * N
    nodes = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    others = tl.arange(0, BLOCK_N)
    real = nodes < N
    parent = tl.load(parents_ptr + root + nodes, real, -1).to(tl.int32)
    other_parent = tl.load(parents_ptr + root + others, others < N, -2).to(tl.int32)[None, :]

    child = tl.min(tl.where(other_parent == nodes[:, None], others[None, :], N), 1)
    younger = (other_parent == parent[:, None]) & (others[None, :] > nodes[:, None])
    sibling = tl.min(tl.where(younger, others[None, :], N), 1)
    tl.store(first_child_ptr + root + nodes, tl.where(child < N, child, -1), real)
    tl.store(next_sibling_ptr + root + nodes, tl.where(sibling < N, sibling, -1), real)

    depth = tl.load(depths_ptr + root + nodes, real, 0).to(tl.int32)
    levels = tl.arange(0, BLOCK_F)[None, :]
    lineage = tl.full((BLOCK_ROWS, BLOCK_F), -1, tl.int32)
    sees = tl.zeros((BLOCK_ROWS, BLOCK_N), tl.int1)
    ancestor = tl.where(real, nodes, -1)
    for up in range(tl.max(depth) + 1):
        lineage = tl.where(levels == (depth - up)[:, None], ancestor[:, None], lineage)
        sees |= ancestor[:, None] == others[None, :]
        ancestor = tl.load(parents_ptr + root + ancestor, ancestor >= 0, -1).to(tl.int32)
    rows = (root + nodes)[:, None]
    tl.store(lineage_ptr + rows * F + levels, lineage, real[:, None] & (levels < F))
    tl.store(mask_ptr + rows * N + others[None, :], sees, real[:, None] & (others[None, :] < N))


def link(tree: Tree) -> None:
    """Fill the tree's links, lineage and mask from its parents and depths."""
    assert all(field.is_contiguous() for field in tree)
    bs, nodes, block = tree.lineage.shape
    _link_kernel[bs, triton.cdiv(nodes, 8)](
        tree.parents, tree.depths, tree.first_child, tree.next_sibling, tree.lineage, tree.mask,
        nodes, block, triton.next_power_of_2(nodes), triton.next_power_of_2(block), 8,
    )  # fmt: skip


def link_torch(tree: Tree) -> None:
    _, nodes, block = tree.lineage.shape
    for request, parents in enumerate(tree.parents.tolist()):
        paths = [[0]]
        first_child, next_sibling = [-1] * nodes, [-1] * nodes
        for node in range(1, nodes):
            paths.append([*paths[parents[node]], node])
        for node in range(nodes - 1, 0, -1):
            next_sibling[node], first_child[parents[node]] = first_child[parents[node]], node
        tree.first_child[request] = torch.tensor(first_child)
        tree.next_sibling[request] = torch.tensor(next_sibling)
        tree.lineage[request] = torch.tensor([path + [-1] * (block - len(path)) for path in paths])
    columns = torch.arange(nodes, device=tree.mask.device)
    tree.mask.copy_((tree.lineage[..., None] == columns).any(2))
