"""What followed the last few tokens, in hash tables whose lookups cost the same for any text.

There are three kinds of source: the request's own text; the target's guesses at its rejected
nodes; and an optional table of the target's text. A context selects one bucket of WAYS entries.
An entry is an int64: a value, the context's fingerprint, then the token. A request's entries have
their position as value and go in by an atomic maximum, so the latest wins in any order of writes,
on every rank alike. A wrong or lost entry costs only speed.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

# Each source is a length of context. Sources are numbered in this order.
OWN_ORDERS, GUESS_ORDERS, TABLE_ORDERS = (1, 2, 3, 6, 16), (1, 2, 3), (1, 2, 3)
FIRST_GUESS = tl.constexpr(len(OWN_ORDERS))
FIRST_TABLE = tl.constexpr(len(OWN_ORDERS + GUESS_ORDERS))
LOOKUPS = tl.constexpr(len(OWN_ORDERS + GUESS_ORDERS + TABLE_ORDERS))
WAYS, HISTORY = tl.constexpr(4), tl.constexpr(16)
# Guesses have buckets of their own, or a long answer's would push out its prompt.
GUESS_BUCKETS = tl.constexpr(1 << 12)
TOKENS, FINGERPRINT = tl.constexpr(1 << 20), tl.constexpr(0xFFFFF00000)
VALUE_SHIFT, VALUES = tl.constexpr(40), tl.constexpr(1 << 23)
TABLE_SCALE = tl.constexpr(1 << 18)  # a table's value is VALUES - 1 + TABLE_SCALE * log-probability

# A context's hash is the sum of (token + 1) * multiplier, newest token first, modulo 2 ** 64. Its
# bits from VALUE_SHIFT up choose the bucket. Stored tables depend on all of this.
_POWERS = [pow(0x9E3779B97F4A7C15, power, 1 << 64) for power in range(1, HISTORY.value + 1)]
MULTIPLIERS = np.array(
    [_POWERS[:n] + [0] * (HISTORY.value - n) for n in OWN_ORDERS + GUESS_ORDERS + TABLE_ORDERS], np.uint64
).view(np.int64)


class Texts(NamedTuple):
    """A row for each of S requests, which no other request reads.

    buckets      int64 [S, GUESS_BUCKETS + B, WAYS], B a power of two; 0 is an empty entry
    tails        int64 [S, HISTORY], the last tokens plus one, newest first; 0 before the text
    multipliers  MULTIPLIERS, on the device
    """

    buckets: torch.Tensor
    tails: torch.Tensor
    multipliers: torch.Tensor

    @classmethod
    def empty(cls, requests: int, buckets: int, device: torch.device | str) -> "Texts":
        shapes = (requests, GUESS_BUCKETS.value + buckets, WAYS.value), (requests, HISTORY.value)
        entries, tails = (torch.zeros(shape, dtype=torch.int64, device=device) for shape in shapes)
        return cls(entries, tails, torch.tensor(MULTIPLIERS, device=device))

    @property
    def own_buckets(self) -> int:
        return self.buckets.shape[1] - GUESS_BUCKETS.value


@triton.jit
def insert(
    buckets_ptr, multipliers_ptr, histories, tokens, values, wanted,
    FIRST: tl.constexpr, LAST: tl.constexpr, B: tl.constexpr,
):  # fmt: skip
    """Note in sources FIRST to LAST that tokens [n] followed histories [n, HISTORY]."""
    wanted &= (tokens >= 0) & (tokens < TOKENS)
    for source in tl.static_range(FIRST, LAST):
        hashes = tl.sum(histories * tl.load(multipliers_ptr + source * HISTORY + tl.arange(0, HISTORY)), 1)
        slots = ((hashes >> VALUE_SHIFT) & (B - 1)) * WAYS + ((tokens + (hashes >> 20)) & (WAYS - 1))
        entries = (values % VALUES << VALUE_SHIFT) | (hashes & FINGERPRINT) | tokens
        tl.atomic_max(buckets_ptr + slots, entries, wanted, sem="relaxed")


def insert_torch(
    buckets: np.ndarray, sources: slice, histories: np.ndarray, tokens: np.ndarray, values: np.ndarray
) -> None:
    wanted = (tokens >= 0) & (tokens < TOKENS.value)
    hashes, tokens = histories[wanted] @ MULTIPLIERS[sources].T, tokens[wanted, None]
    slots = (hashes >> VALUE_SHIFT.value) % len(buckets) * WAYS.value + (tokens + (hashes >> 20)) % WAYS.value
    entries = values[wanted, None] % VALUES.value << VALUE_SHIFT.value | hashes & FINGERPRINT.value | tokens
    np.maximum.at(buckets.reshape(-1), slots.ravel(), entries.ravel())


def histories_of(tokens: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """The history before each of tokens [n] and after the last, [n + 1, HISTORY]."""
    backwards = np.concatenate([tokens[::-1] + 1, tail])
    return np.ndarray((len(tokens) + 1, HISTORY.value), np.int64, backwards, strides=(8, 8))[::-1]


@triton.jit
def _history(tail_ptr, tokens_ptr, at, wanted):
    """The tokens plus one at offsets `at` among the new ones; negative offsets reach into the tail."""
    old = tl.load(tail_ptr - 1 - at, wanted & (at < 0), 0)
    return old + tl.load(tokens_ptr + at, wanted & (at >= 0), -1) + 1


@triton.jit(do_not_specialize=["width"])
def _remember_kernel(
    buckets_ptr, tails_ptr, multipliers_ptr, requests_ptr, tokens_ptr, width, lens_ptr, ends_ptr,
    B: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request, count = tl.load(requests_ptr + row).to(tl.int64), tl.load(lens_ptr + row)
    tokens_ptr += row * width
    tail_ptr = tails_ptr + request * HISTORY
    offsets, back = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, HISTORY)
    real = offsets < count
    insert(
        buckets_ptr + (request * (GUESS_BUCKETS + B) + GUESS_BUCKETS) * WAYS, multipliers_ptr,
        _history(tail_ptr, tokens_ptr, offsets[:, None] - 1 - back[None, :], real[:, None]),
        tl.load(tokens_ptr + offsets, real, 0), tl.load(ends_ptr + row).to(tl.int64) - count + 1 + offsets,
        real, 0, FIRST_GUESS, B,
    )  # fmt: skip
    # BLOCK >= HISTORY, so no other program reads the tail.
    if tl.program_id(1) == 0:
        tail = _history(tail_ptr, tokens_ptr, count - 1 - back, back >= 0)
        tl.debug_barrier()
        tl.store(tail_ptr + back, tail)


def remember(
    texts: Texts, requests: torch.Tensor, tokens: torch.Tensor, lens: torch.Tensor, ends: torch.Tensor
) -> None:
    """Append the first `lens` [bs] of tokens int64 [bs, n] to `requests` [bs], up to positions `ends`."""
    assert tokens.is_contiguous() and tokens.dtype == torch.int64
    bs, width = tokens.shape
    _remember_kernel[bs, triton.cdiv(width, 32)](
        *texts, requests, tokens, width, lens, ends, texts.own_buckets, 32
    )


def remember_torch(
    texts: Texts, requests: torch.Tensor, tokens: torch.Tensor, lens: torch.Tensor, ends: torch.Tensor
) -> None:
    buckets, tails = texts.buckets.numpy()[:, GUESS_BUCKETS.value :], texts.tails.numpy()
    for request, own, count, end in zip(
        requests.tolist(), tokens.numpy(), lens.tolist(), ends.tolist(), strict=True
    ):
        histories, positions = histories_of(own[:count], tails[request]), np.arange(end - count, end) + 1
        insert_torch(buckets[request], slice(FIRST_GUESS.value), histories[:-1], own[:count], positions)
        tails[request] = histories[-1]
