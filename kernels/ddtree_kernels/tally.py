"""Running counts of what rounds accept, kept on the device."""

import torch
import triton
import triton.language as tl

from ddtree_kernels.accept import Accepted
from ddtree_kernels.tree import Tree

# The rows of the counts, int64 [ROWS, N], each over all requests' rounds:
#   BY_WIDTH   at N - 1, the trees of N nodes
#   BY_NODE    how often each node was on the path; nodes are in order of score
#   BY_DEPTH   how often the path reached each depth
#   TOTALS     at OFF_TOP, the nodes accepted at or after a step to any but the best child;
#              at FIRST_CHOICE, the roots that were followed by the drafter's first choice
BY_WIDTH, BY_NODE, BY_DEPTH, TOTALS, ROWS = (tl.constexpr(i) for i in range(5))
OFF_TOP, FIRST_CHOICE = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _tally_kernel(
    counts_ptr, stride, lens_ptr, emitted_ptr, path_ptr, first_child_ptr, first_choices_ptr,
    N: tl.constexpr, F: tl.constexpr, BLOCK_F: tl.constexpr,
):  # fmt: skip
    row, levels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_F)
    length = tl.load(lens_ptr + row)
    on_path, stepped = levels < length, (levels > 0) & (levels < length)
    nodes = tl.load(path_ptr + row * F + levels, on_path, 0)
    best = tl.load(first_child_ptr + row * N + tl.load(path_ptr + row * F + levels - 1, stepped, 0))
    fork = tl.min(tl.where(stepped & (nodes != best), levels, length))
    right = tl.load(emitted_ptr + row * F) == tl.load(first_choices_ptr + row)
    tl.atomic_add(counts_ptr + BY_WIDTH * stride + N - 1, 1, sem="relaxed")
    tl.atomic_add(counts_ptr + BY_NODE * stride + nodes, 1, on_path, sem="relaxed")
    tl.atomic_add(counts_ptr + BY_DEPTH * stride + levels, 1, on_path, sem="relaxed")
    tl.atomic_add(counts_ptr + TOTALS * stride + OFF_TOP, (length - fork).to(tl.int64), sem="relaxed")
    tl.atomic_add(counts_ptr + TOTALS * stride + FIRST_CHOICE, right.to(tl.int64), sem="relaxed")


def tally(counts: torch.Tensor, tree: Tree, path: Accepted, first_choices: torch.Tensor) -> None:
    """first_choices int64 [bs] are the drafter's, for the token after each root."""
    bs, nodes, block = tree.lineage.shape
    _tally_kernel[(bs,)](
        counts, counts.stride(0), path.lens, path.tokens, path.nodes, tree.first_child, first_choices,
        nodes, block, triton.next_power_of_2(block), num_warps=1,
    )  # fmt: skip


def tally_torch(counts: torch.Tensor, tree: Tree, path: Accepted, first_choices: torch.Tensor) -> None:
    by_width, by_node, by_depth, totals = counts.numpy()
    fields = path.lens, path.tokens[:, 0], path.nodes, tree.first_child, first_choices
    for length, token, nodes, best, choice in zip(*(field.tolist() for field in fields), strict=True):
        by_width[len(best) - 1] += 1
        by_node[nodes[:length]] += 1
        by_depth[:length] += 1
        totals[OFF_TOP.value] += length - next(
            (i for i in range(1, length) if nodes[i] != best[nodes[i - 1]]), length
        )
        totals[FIRST_CHOICE.value] += token == choice
