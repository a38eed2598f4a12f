"""The walk from the root: take the target's token, and while it is a child, go there."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ddtree_kernels.sample import Law, pick_token_torch, pick_tokens
from ddtree_kernels.tree import Tree

# Requests whose tokens the caller picks: each function gives those of a slice of nodes, [n].
Pickers = Mapping[int, Callable[[slice], torch.Tensor]]


class Accepted(NamedTuple):
    """The accepted path of each request, root first.

    lens    int32 [bs], nodes on the path, which is also the number of tokens emitted
    tokens  int64 [bs, F], the target's token after each of them; 0 past the path
    bonus   int64 [bs], the last of those tokens: the next root
    nodes   int64 [bs, F]; past the path each column holds its own index, so a move leaves it be
    rows    int32 [bs, F], the nodes' rows among all bs * N; past the path, the root's
    guesses int64 [bs, N], the target's likeliest token at every node
    """

    lens: torch.Tensor
    tokens: torch.Tensor
    bonus: torch.Tensor
    nodes: torch.Tensor
    rows: torch.Tensor
    guesses: torch.Tensor


@triton.jit
def _follow_kernel(
    picks_ptr, tokens_ptr, parents_ptr, lens_ptr, emitted_ptr, bonus_ptr, path_ptr, rows_ptr,
    N: tl.constexpr, F: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    root = request * N
    nodes = tl.arange(0, BLOCK_N)
    parents = tl.load(parents_ptr + root + nodes, nodes < N, -1).to(tl.int32)
    tokens = tl.load(tokens_ptr + root + nodes, nodes < N, 0)
    picked = tl.load(picks_ptr + root + parents, parents >= 0, -1) == tokens

    levels = tl.arange(0, BLOCK_F)
    path = levels
    length = 0
    last = 0
    node = 0
    while node >= 0:
        path = tl.where(levels == length, node, path)
        length += 1
        last = node
        node = tl.max(tl.where(picked & (parents == node), nodes, -1))

    on_path = levels < length
    out = request * F + levels
    tl.store(lens_ptr + request, length)
    tl.store(emitted_ptr + out, tl.load(picks_ptr + root + path, on_path, 0), levels < F)
    tl.store(bonus_ptr + request, tl.load(picks_ptr + root + last))
    tl.store(path_ptr + out, path, levels < F)
    tl.store(rows_ptr + out, root + tl.where(on_path, path, 0), levels < F)


def follow(tree: Tree, picks: torch.Tensor) -> Accepted:
    """The path that picks int64 [bs, N], the target's token at each node, lead along."""
    assert picks.is_contiguous() and tree.tokens.is_contiguous() and tree.parents.is_contiguous()
    bs, nodes, block = tree.lineage.shape
    out = Accepted(
        lens=picks.new_empty(bs, dtype=torch.int32),
        tokens=picks.new_empty((bs, block)),
        bonus=picks.new_empty(bs),
        nodes=picks.new_empty((bs, block)),
        rows=picks.new_empty((bs, block), dtype=torch.int32),
        guesses=picks,
    )
    _follow_kernel[(bs,)](
        picks, tree.tokens, tree.parents, *out[:-1],
        nodes, block, triton.next_power_of_2(nodes), triton.next_power_of_2(block),
        num_warps=1,
    )  # fmt: skip
    return out


def accept(tree: Tree, logits: torch.Tensor, law: Law | None, pickers: Pickers | None = None) -> Accepted:
    """The path that the target takes, given its logits [bs * N, V]; greedy without a law."""
    picks, guesses = pick_tokens(logits, tree.depths, law)
    for request, picker in (pickers or {}).items():
        picks[request] = picker(slice(None))
    return follow(tree, picks)._replace(guesses=guesses)


def _walk(tree: Tree, guesses: torch.Tensor, pick: Callable[[int, int, int], int]) -> Accepted:
    """Ask `pick(request, node, depth)` only at the nodes that are reached."""
    _, nodes, block = tree.lineage.shape
    walks = []
    for request, edges in enumerate(torch.stack([tree.parents, tree.tokens], -1).tolist()):
        children = {tuple(edge): node for node, edge in enumerate(edges)}
        path, emitted = [0], [pick(request, 0, 0)]
        while child := children.get((path[-1], emitted[-1])):
            emitted.append(pick(request, child, len(path)))
            path.append(child)
        padding = [0] * (block - len(path))
        rows = [request * nodes + node for node in path + padding]
        padded_path = [*path, *range(len(path), block)]
        walks.append((len(path), emitted + padding, emitted[-1], padded_path, rows))
    lens, tokens, bonus, paths, all_rows = map(tree.tokens.new_tensor, zip(*walks, strict=True))
    return Accepted(lens.int(), tokens, bonus, paths, all_rows.int(), guesses)


def follow_torch(tree: Tree, picks: torch.Tensor) -> Accepted:
    return _walk(tree, picks, lambda request, node, depth: int(picks[request, node]))


def accept_torch(
    tree: Tree, logits: torch.Tensor, law: Law | None, pickers: Pickers | None = None
) -> Accepted:
    logits = logits.unflatten(0, tree.tokens.shape)

    def pick(request: int, node: int, depth: int) -> int:
        if pickers and request in pickers:
            return int(pickers[request](slice(node, node + 1)))
        return pick_token_torch(logits[request, node], law, request, depth)

    # NumPy's argmax is many times faster than PyTorch's on a CPU.
    return _walk(tree, tree.tokens.new_tensor(logits.float().cpu().numpy().argmax(-1)), pick)
