"""The tree of the likeliest paths, grown best first.

A path's score is the sum of its tokens' log-probabilities. Every node offers its best child not
yet taken, and the best offer becomes the next node. Ties go to the earliest parent, so equal
inputs give equal trees on every rank. One warp grows a tree: a step is two reductions over N
values, with no barrier.
"""

import heapq

import torch
import triton
import triton.language as tl

from ddtree_kernels.tree import Growth

# An impossible token scores this, which keeps its offer above that of a node with none left.
_LOWEST_LOGPROB = tl.constexpr(-1e4)


@triton.jit
def _grow_kernel(
    roots_ptr, root_stride, candidates_ptr, logprobs_ptr, tokens_ptr, parents_ptr, depths_ptr,
    N: tl.constexpr, F: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    SPENT: tl.constexpr = (F - 1) * K
    logprobs_ptr += request * SPENT
    nodes = tl.arange(0, BLOCK_N)
    scores = tl.zeros((BLOCK_N,), tl.float32)
    parents = tl.full((BLOCK_N,), -1, tl.int32)
    # Both index the flattened candidates: the one a node holds, and the one it offers.
    held = tl.full((BLOCK_N,), -1, tl.int32)
    offered = tl.where(nodes == 0, 0, SPENT)
    for node in range(1, N):
        logprobs = tl.load(logprobs_ptr + offered, offered < SPENT, 0.0)
        logprobs = tl.where(logprobs > _LOWEST_LOGPROB, logprobs, _LOWEST_LOGPROB)
        offers = tl.where(offered < SPENT, scores + logprobs, float("-inf"))
        best = tl.max(offers)
        winner = tl.min(tl.where(offers == best, (nodes << 20) | offered, 1 << 30))
        parent, taken = winner >> 20, winner & 0xFFFFF
        offered = tl.where(nodes == parent, tl.where(taken % K == K - 1, SPENT, taken + 1), offered)
        offered = tl.where(nodes == node, (taken // K + 1) * K, offered)
        scores = tl.where(nodes == node, best, scores)
        parents = tl.where(nodes == node, parent, parents)
        held = tl.where(nodes == node, taken, held)

    tokens = tl.load(candidates_ptr + request * SPENT + held, held >= 0, 0)
    tokens = tl.where(nodes == 0, tl.load(roots_ptr + request * root_stride), tokens)
    tl.store(tokens_ptr + request * N + nodes, tokens, nodes < N)
    tl.store(parents_ptr + request * N + nodes, parents, nodes < N)
    tl.store(depths_ptr + request * N + nodes, (held + K) // K, nodes < N)


def build_tree(roots: torch.Tensor, candidates: torch.Tensor, logprobs: torch.Tensor, out: Growth) -> None:
    """Fill `out` with the N - 1 best paths, which the candidates must be enough to form.

    roots int64 [bs]; candidates int64 [bs, F - 1, K], best first; logprobs fp32 [bs, F - 1, K].
    """
    (bs, nodes), block = out.tokens.shape, candidates.shape[1] + 1
    assert all(field.is_contiguous() for field in (candidates, logprobs, *out))
    _grow_kernel[(bs,)](
        roots, roots.stride(0), candidates, logprobs, out.tokens, out.parents, out.depths,
        nodes, block, candidates.shape[2], triton.next_power_of_2(nodes),
        num_warps=1,
    )  # fmt: skip


def build_tree_torch(
    roots: torch.Tensor, candidates: torch.Tensor, logprobs: torch.Tensor, out: Growth
) -> None:
    nodes, block = out.tokens.shape[1], candidates.shape[1] + 1
    lowest = _LOWEST_LOGPROB.value
    # NumPy scalars add in fp32 as the kernel does, so near-ties fall the same way.
    all_costs = (-logprobs.nan_to_num(lowest).clamp(min=lowest)).cpu().numpy()
    for request, (costs, choices) in enumerate(zip(all_costs, candidates.tolist(), strict=True)):
        tokens, parents, depths, totals = [int(roots[request])], [-1], [0], [0.0]
        offers = [(costs[0, 0], 0, 0)]
        for node in range(1, nodes):
            total, parent, rank = heapq.heappop(offers)
            level = depths[parent]
            tokens.append(choices[level][rank])
            parents.append(parent)
            depths.append(level + 1)
            totals.append(total)
            if rank + 1 < costs.shape[1]:
                heapq.heappush(offers, (totals[parent] + costs[level, rank + 1], parent, rank + 1))
            if level + 2 < block:
                heapq.heappush(offers, (total + costs[level + 1, 0], node, 0))
        out.tokens[request] = torch.tensor(tokens)
        out.parents[request] = torch.tensor(parents)
        out.depths[request] = torch.tensor(depths)
