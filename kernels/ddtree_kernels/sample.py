"""The target's token at a node: its argmax, or a draw under temperature, top-k, top-p and min-p.

Nothing is sorted. A token is drawn by inverse CDF, and kept if the tokens that beat it number
fewer than top-k and weigh at most top-p; otherwise the next draw is among those tokens. Every
draw's support contains the allowed set, so the token that is kept follows the truncated law.
Tokens tied at a cut-off are all allowed, as in FlashInfer's sampler.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ddtree_kernels.tiles import load_logits, load_logits_torch, summarize

# Uniforms per sampled token. A rejection halves the remaining mass on average, so a token that
# needs more, and then reuses them, has a probability below 1e-20.
DRAWS = 64
_MAX_TILES = 256


class Law(NamedTuple):
    """How each request samples; top_k = 1 is greedy.

    temperatures, top_ps, min_ps fp32 [bs]; top_ks int32 [bs];
    noise fp32 [bs, F, DRAWS], uniform in [0, 1). Nodes of one depth share their noise, since a
    path visits only one of them.
    """

    temperatures: torch.Tensor
    top_ks: torch.Tensor
    top_ps: torch.Tensor
    min_ps: torch.Tensor
    noise: torch.Tensor


def _tile_size(vocab: int) -> int:
    return max(16, triton.next_power_of_2(vocab) // _MAX_TILES)


@triton.jit
def _invert_cdf(weights, target, BLOCK: tl.constexpr):
    """The first entry whose running sum passes `target`, and how far into it the target lies."""
    entries = tl.arange(0, BLOCK)
    running = tl.cumsum(weights, 0)
    last = tl.max(tl.where(weights > 0, entries, 0))
    entry = tl.min(tl.where((running > target) & (weights > 0), entries, last))
    return entry, target - tl.sum(tl.where(entries < entry, weights, 0.0))


@triton.jit
def _weigh_above(
    logits_ptr, peaks, top, coldness, pivot, floor,
    V: tl.constexpr, TILE: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Each tile's mass, and the count, of the tokens above `pivot` and not below `floor`."""
    tiles = tl.arange(0, BLOCK_T)
    wanted = (peaks > pivot) & (peaks >= floor)
    turns = tl.where(wanted, tl.cumsum(wanted.to(tl.int32), 0) - 1, -1)
    masses = tl.zeros((BLOCK_T,), tl.float32)
    count = 0
    for start in range(0, tl.max(turns) + 1, 8):
        chosen = turns[None, :] == (start + tl.arange(0, 8))[:, None]
        tile = tl.min(tl.where(chosen, tiles[None, :], BLOCK_T), 1)
        tokens = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
        logits = load_logits(logits_ptr, tokens, tokens < V)
        above = (logits > pivot) & (logits >= floor)
        mass = tl.sum(tl.where(above, tl.exp((logits - top) * coldness), 0.0), 1)
        masses += tl.sum(tl.where(chosen, mass[:, None], 0.0), 0)
        count += tl.sum(above.to(tl.int32))
    return masses, count


@triton.jit
def _draw(
    logits_ptr, peaks, masses, noise_ptr, temperature, top_k, top_p, min_p,
    V: tl.constexpr, TILE: tl.constexpr, BLOCK_T: tl.constexpr, DRAWS: tl.constexpr,
):  # fmt: skip
    top = tl.max(peaks)
    coldness = 1.0 / temperature
    masses *= tl.exp((peaks - top) * coldness)
    allowed_mass = tl.where(top_p < 1, top_p * tl.sum(masses), float("inf"))

    # No allowed token lies below the min-p cut-off, or below the k-th highest peak.
    pivot = tl.full((), float("-inf"), tl.float32)
    floor = pivot
    if min_p > 0:
        floor = top + tl.log(min_p) * temperature
    if top_k <= BLOCK_T:
        ordered = tl.sort(peaks, descending=True)
        floor = tl.maximum(floor, tl.min(tl.where(tl.arange(0, BLOCK_T) < top_k, ordered, top)))
    if floor > pivot:
        masses, _ = _weigh_above(logits_ptr, peaks, top, coldness, pivot, floor, V, TILE, BLOCK_T)

    token = 0
    attempt = 0
    while attempt >= 0:
        uniform = tl.load(noise_ptr + attempt % DRAWS)
        tile, target = _invert_cdf(masses, uniform * tl.sum(masses), BLOCK_T)
        tokens = tile * TILE + tl.arange(0, TILE)
        logits = load_logits(logits_ptr, tokens, tokens < V)
        above = (logits > pivot) & (logits >= floor)
        entry, _rest = _invert_cdf(tl.where(above, tl.exp((logits - top) * coldness), 0.0), target, TILE)
        token = tile * TILE + entry
        pivot = tl.max(tl.where(tokens == token, logits, float("-inf")))
        if (top_k < V) | (top_p < 1):
            masses, count = _weigh_above(logits_ptr, peaks, top, coldness, pivot, floor, V, TILE, BLOCK_T)
            attempt = tl.where((count < top_k) & (tl.sum(masses) <= allowed_mass), -1, attempt + 1)
        else:
            attempt = -1
    return token


# The settings are rows of one table, so their alignment changes with the batch size.
@triton.jit(do_not_specialize_on_alignment=["temperatures_ptr", "top_ks_ptr", "top_ps_ptr", "min_ps_ptr"])
def _pick_kernel(
    logits_ptr, row_stride, peaks_ptr, masses_ptr, depths_ptr, picks_ptr, guesses_ptr,
    temperatures_ptr, top_ks_ptr, top_ps_ptr, min_ps_ptr, noise_ptr,
    N: tl.constexpr, F: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    TILE: tl.constexpr, BLOCK_T: tl.constexpr, DRAWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * row_stride
    tiles = tl.arange(0, BLOCK_T)
    peaks = tl.load(peaks_ptr + row * T + tiles, tiles < T, float("-inf"))
    start = tl.argmax(peaks, 0) * TILE
    tokens = start + tl.arange(0, TILE)
    pick = start + tl.argmax(load_logits(logits_ptr, tokens, tokens < V), 0)
    tl.store(guesses_ptr + row, pick)
    if noise_ptr is not None:
        request = row // N
        top_k = tl.load(top_ks_ptr + request)
        if top_k > 1:
            pick = _draw(
                logits_ptr, peaks, tl.load(masses_ptr + row * T + tiles, tiles < T, 0.0),
                noise_ptr + (request * F + tl.load(depths_ptr + row)) * DRAWS,
                tl.load(temperatures_ptr + request), top_k,
                tl.load(top_ps_ptr + request), tl.load(min_ps_ptr + request),
                V, TILE, BLOCK_T, DRAWS,
            )  # fmt: skip
    tl.store(picks_ptr + row, pick)


def pick_tokens(
    logits: torch.Tensor, depths: torch.Tensor, law: Law | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each node's token and its likeliest one, int64 [bs, N], from logits [bs * N, V]."""
    rows, vocab = logits.shape
    assert depths.is_contiguous() and all(field.is_contiguous() for field in law or ())
    tile = _tile_size(vocab)
    peaks, masses = summarize(logits, tile, law.temperatures if law else None)
    tiles = peaks.shape[1]
    picks, guesses = torch.empty_like(depths), torch.empty_like(depths)
    _pick_kernel[(rows,)](
        logits, logits.stride(0), peaks, masses, depths, picks, guesses, *(law or [None] * 5),
        depths.shape[1], law.noise.shape[1] if law else 0, vocab, tiles,
        tile, max(2, triton.next_power_of_2(tiles)), DRAWS,
        num_warps=8, maxnreg=128,
    )  # fmt: skip
    return picks, guesses


def pick_token_torch(logits: torch.Tensor, law: Law | None, request: int, depth: int) -> int:
    """One node's token, from its logits [V]."""
    logits = load_logits_torch(logits)
    if law is None or law.top_ks[request] <= 1:
        return int(logits.cpu().numpy().argmax())
    temperature, top_k, top_p, min_p = (field[request].item() for field in law[:4])
    top = logits.max()
    weights = ((logits - top) / temperature).exp().double()
    allowed_mass = top_p * weights.sum() if top_p < 1 else math.inf

    if min_p > 0:
        weights *= logits >= top + math.log(min_p) * temperature
    peaks = torch.max_pool1d(logits[None], _tile_size(len(logits)), ceil_mode=True)[0]
    if top_k <= len(peaks):
        weights *= logits >= peaks.topk(int(top_k)).values[-1]

    attempt = 0
    while True:
        running = weights.cumsum(0)
        target = law.noise[request, depth, attempt % DRAWS] * running[-1]
        token = int(torch.searchsorted(running, target, right=True))
        above = logits > logits[token]
        weights *= above
        if above.sum() < top_k and weights.sum() <= allowed_mass:
            return token
        attempt += 1
