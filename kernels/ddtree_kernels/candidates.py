"""The K likeliest tokens of each row of logits.

The K best tokens lie in the K tiles with the highest peaks, so only those are read again.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ddtree_kernels.tiles import load_logits, load_logits_torch, summarize


class Candidates(NamedTuple):
    """tokens int64 [R, K], distinct, best first; logprobs fp32 [R, K]; log_norms fp32 [R]."""

    tokens: torch.Tensor
    logprobs: torch.Tensor
    log_norms: torch.Tensor


@triton.jit
def _keep_best(values, out_ptr, k, BITS: tl.constexpr):
    """Write the indices of the k largest values, ascending; earlier ones win ties.

    Bisects on the floats' leading BITS bits, which costs far less than a sort.
    """
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> (32 - BITS)
    cut = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= k, 0, -(1 << (BITS - 1)))
    step = tl.full((), 1 << (BITS - 2), tl.int32)
    for _ in range(BITS - 1):
        cut = tl.where(tl.sum((keys >= cut + step).to(tl.int32)) >= k, cut + step, cut)
        step = step >> 1
    # One scan counts both: values above the cut in the low half, ties in the high half.
    marks = tl.where(keys > cut, 1, tl.where(keys == cut, 1 << 16, 0))
    counts = tl.cumsum(marks, 0)
    ties_kept = k - (tl.sum(marks) & 0xFFFF)
    kept = (marks == 1) | ((marks > 1) & (counts >> 16 <= ties_kept))
    places = (counts & 0xFFFF) + tl.minimum(counts >> 16, ties_kept) - 1
    tl.store(out_ptr + places, tl.arange(0, values.shape[0]), kept)
    tl.debug_barrier()


@triton.jit
def _select_kernel(
    logits_ptr, row_stride, peaks_ptr, masses_ptr, scratch_ptr,
    tokens_ptr, logprobs_ptr, log_norms_ptr,
    V: tl.constexpr, K: tl.constexpr, T: tl.constexpr, TILE: tl.constexpr, KEPT_TILES: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_POOL: tl.constexpr, BLOCK_K: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * row_stride
    best_tiles_ptr = scratch_ptr + row * 2 * K
    best_tokens_ptr = best_tiles_ptr + K

    tiles = tl.arange(0, BLOCK_T)
    peaks = tl.load(peaks_ptr + row * T + tiles, tiles < T, float("-inf"))
    masses = tl.load(masses_ptr + row * T + tiles, tiles < T, 0.0)
    top = tl.max(peaks)
    log_total = tl.log(tl.sum(masses * tl.exp(peaks - top)))
    tl.store(log_norms_ptr + row, top + log_total)
    _keep_best(peaks, best_tiles_ptr, KEPT_TILES, BITS)

    pool = tl.arange(0, BLOCK_POOL)
    pooled = tl.load(best_tiles_ptr + pool // TILE, pool < KEPT_TILES * TILE, T) * TILE
    pooled += pool % TILE
    _keep_best(load_logits(logits_ptr, pooled, pooled < V), best_tokens_ptr, K, BITS)

    mine = tl.arange(0, BLOCK_K)
    kept = tl.load(best_tokens_ptr + mine, mine < K, 0)
    tokens = tl.load(best_tiles_ptr + kept // TILE) * TILE + kept % TILE
    tl.debug_barrier()
    tl.store(best_tokens_ptr + mine, tokens, mine < K)
    tl.debug_barrier()
    logits = load_logits(logits_ptr, tokens, mine < K)
    ranks = tl.zeros((BLOCK_K,), tl.int32)
    for start in range(0, K, 32):
        theirs = start + tl.arange(0, 32)
        rivals = load_logits(logits_ptr, tl.load(best_tokens_ptr + theirs, theirs < K, 0), theirs < K)
        wins_tie = (rivals[None, :] == logits[:, None]) & (theirs[None, :] < mine[:, None])
        ranks += tl.sum(((rivals[None, :] > logits[:, None]) | wins_tie).to(tl.int32), 1)
    tl.store(tokens_ptr + row * K + ranks, tokens, mine < K)
    tl.store(logprobs_ptr + row * K + ranks, logits - top - log_total, mine < K)


def top_candidates(logits: torch.Tensor, k: int) -> Candidates:
    """The k best of logits [R, V], with log-probabilities over all of V."""
    rows, vocab = logits.shape
    assert k <= vocab
    block_k = triton.next_power_of_2(k)
    # This balances the two selections: among V / tile peaks, then among k * tile tokens.
    tile = min(256, triton.next_power_of_2(math.isqrt(vocab // block_k) + 1))
    peaks, masses = summarize(logits, tile)
    tiles = peaks.shape[1]
    block_t = triton.next_power_of_2(tiles)
    block_pool = min(block_k, block_t) * tile
    assert max(block_t, block_pool) < 1 << 15, "_keep_best counts in 15 bits"
    found = Candidates(
        logits.new_empty((rows, k), dtype=torch.int64),
        peaks.new_empty((rows, k)),
        peaks.new_empty(rows),
    )
    _select_kernel[(rows,)](
        logits, logits.stride(0), peaks, masses, logits.new_empty((rows, 2, k), dtype=torch.int32),
        *found, vocab, k, tiles, tile, min(k, tiles), block_t, block_pool, block_k,
        16 if logits.dtype == torch.bfloat16 else 32,
        num_warps=8 if block_pool <= 4096 else 16,
    )  # fmt: skip
    return found


def top_candidates_torch(logits: torch.Tensor, k: int) -> Candidates:
    logits = load_logits_torch(logits)
    # As in the kernel, the k best lie in the k tiles with the highest peaks.
    tile = math.gcd(logits.shape[1], 64)
    tiles = logits.unflatten(1, (-1, tile))
    kept = tiles.amax(2).topk(min(k, tiles.shape[1])).indices
    best, places = tiles.gather(1, kept[..., None].expand(-1, -1, tile)).flatten(1).topk(k)
    tokens = kept.gather(1, places // tile) * tile + places % tile
    top = best[:, :1]
    log_totals = logits.sub_(top).exp_().sum(1, keepdim=True).log()
    return Candidates(tokens, best - top - log_totals, (top + log_totals)[:, 0])
