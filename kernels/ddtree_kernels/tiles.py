"""One pass over the logits that lets top-k and sampling skip most of the vocabulary."""

import torch
import triton
import triton.language as tl

# Logits are clamped to this magnitude and NaN reads as the lowest, so that no score is NaN and
# every real token ranks above the padding of a tile, which is -inf.
LIMIT = tl.constexpr(1e30)
_LOGITS_PER_PROGRAM = 4096


@triton.jit
def load_logits(row_ptr, tokens, valid):
    logits = tl.load(row_ptr + tokens, valid, 0.0).to(tl.float32)
    logits = tl.where(logits > -LIMIT, tl.minimum(logits, LIMIT), -LIMIT)
    return tl.where(valid, logits, float("-inf"))


def load_logits_torch(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.float32, copy=True).nan_to_num_(-LIMIT.value).clamp_(-LIMIT.value, LIMIT.value)


@triton.jit
def _summarize_kernel(
    logits_ptr, row_stride, temperatures_ptr, peaks_ptr, masses_ptr,
    ROWS_PER_REQUEST: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    TILE: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tiles = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    tokens = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    logits = load_logits(logits_ptr + row * row_stride, tokens, tokens < V)
    peaks = tl.maximum(tl.max(logits, 1), -LIMIT)
    gaps = logits - peaks[:, None]
    if temperatures_ptr is not None:
        gaps *= 1.0 / tl.load(temperatures_ptr + row // ROWS_PER_REQUEST)
    tl.store(peaks_ptr + row * T + tiles, peaks, tiles < T)
    tl.store(masses_ptr + row * T + tiles, tl.sum(tl.exp(gaps), 1), tiles < T)


def summarize(
    logits: torch.Tensor, tile: int, temperatures: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each tile's largest logit, and its sum of exp((logit - largest) / temperature).

    logits [R, V]; temperatures fp32 [bs], each for R / bs rows. Returns two fp32 [R, T].
    """
    assert logits.stride(1) == 1
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, tile)
    peaks = logits.new_empty((rows, tiles), dtype=torch.float32)
    masses = torch.empty_like(peaks)
    block = max(1, min(_LOGITS_PER_PROGRAM // tile, triton.next_power_of_2(tiles)))
    _summarize_kernel[rows, triton.cdiv(tiles, block)](
        logits, logits.stride(0), temperatures, peaks, masses,
        1 if temperatures is None else rows // len(temperatures), vocab, tiles, tile, block,
    )  # fmt: skip
    return peaks, masses
