"""What a verify pass teaches the mixture: its weights, and the target's guesses.

Every node on the accepted path has revealed its true next token, which gives the gradient of the
mixture's log-likelihood there. The weights take a step of AdaGrad with fading memory. Sums have a
fixed order, so tensor-parallel ranks keep equal weights.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from ddtree_kernels.accept import Accepted
from ddtree_kernels.evidence import (
    ITEM_SOURCES,
    ITEMS,
    NO_TOKEN,
    OTHER_TOKENS,
    SITUATIONS,
    SOURCES,
    Evidence,
    Mixture,
    source_of,
)
from ddtree_kernels.ngrams import FIRST_GUESS, FIRST_TABLE, GUESS_BUCKETS, HISTORY, WAYS, insert, insert_torch

_RATE, _MEMORY, _DAMPING = tl.constexpr(0.3), tl.constexpr(0.998), tl.constexpr(4.0)
# Text that one source predicts perfectly would otherwise raise its weights without end.
_LARGEST = tl.constexpr(6.0)
_WEIGHTS = tl.constexpr(SITUATIONS.value * SOURCES.value * 2)


@triton.jit
def _observe_kernel(
    requests_ptr, lens_ptr, ends_ptr, truths_ptr, path_ptr, guesses_ptr, buckets_ptr, multipliers_ptr,
    items_ptr, values_ptr, chances_ptr, histories_ptr, situations_ptr, gradients_ptr,
    N: tl.constexpr, WIDTH: tl.constexpr, F: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    length, items, cells = tl.load(lens_ptr + row), tl.arange(0, ITEMS), tl.arange(0, SITUATIONS * SOURCES)
    if tl.program_id(1) == 0:
        biases, slopes = tl.zeros(cells.shape, tl.float32), tl.zeros(cells.shape, tl.float32)
        for depth in range(length):
            node = row * N + tl.load(path_ptr + row * F + depth)
            tokens, truth = tl.load(items_ptr + node * ITEMS + items), tl.load(truths_ptr + row * F + depth)
            truth = tl.where(tl.max((tokens == truth).to(tl.int32)) > 0, truth, OTHER_TOKENS)
            errors = (tokens == truth).to(tl.float32) - tl.load(chances_ptr + node * ITEMS + items)
            sloped = errors * tl.load(values_ptr + node * ITEMS + items)
            mine = cells[:, None] == (tl.load(situations_ptr + node) * SOURCES + source_of(items))[None, :]
            biases += tl.sum(tl.where(mine, errors[None, :], 0.0), 1)
            slopes += tl.sum(tl.where(mine, sloped[None, :], 0.0), 1)
        tl.store(gradients_ptr + row * _WEIGHTS + 2 * cells, biases)
        tl.store(gradients_ptr + row * _WEIGHTS + 2 * cells + 1, slopes)
    else:
        nodes, levels = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 64)
        path = tl.load(path_ptr + row * F + levels, levels < length, -1)
        rejected = (nodes < WIDTH) & (tl.max((nodes[:, None] == path[None, :]).to(tl.int32), 1) == 0)
        at = (row * N + nodes[:, None]) * HISTORY + tl.arange(0, HISTORY)[None, :]
        own_ptr = buckets_ptr + tl.load(requests_ptr + row).to(tl.int64) * (GUESS_BUCKETS + B) * WAYS
        insert(
            own_ptr, multipliers_ptr, tl.load(histories_ptr + at, rejected[:, None], 0),
            tl.load(guesses_ptr + row * WIDTH + nodes, rejected, 0),
            tl.load(ends_ptr + row).to(tl.int64), rejected, FIRST_GUESS, FIRST_TABLE, GUESS_BUCKETS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["bs"])
def _step_kernel(requests_ptr, sampled_ptr, gradients_ptr, weights_ptr, squares_ptr, bs, BLOCK: tl.constexpr):
    sampled, cells = tl.program_id(0), tl.arange(0, _WEIGHTS)
    gradient, count = tl.zeros((_WEIGHTS,), tl.float32), 0
    for start in range(0, bs, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        mine = tl.load(sampled_ptr + tl.load(requests_ptr + rows, rows < bs, 0), rows < bs, -1) == sampled
        gradient += tl.sum(
            tl.load(gradients_ptr + rows[:, None] * _WEIGHTS + cells[None, :], mine[:, None], 0.0), 0
        )
        count += tl.sum(mine.to(tl.int32))
    if count > 0:
        at = sampled * _WEIGHTS + cells
        squares = _MEMORY * tl.load(squares_ptr + at) + gradient * gradient
        weights = tl.load(weights_ptr + at) + _RATE * gradient / tl.sqrt(squares + _DAMPING)
        tl.store(squares_ptr + at, squares)
        tl.store(weights_ptr + at, tl.clamp(weights, -_LARGEST, _LARGEST))


def calibrate(
    mixture: Mixture, squares: torch.Tensor, evidence: Evidence,
    requests: torch.Tensor, path: Accepted, ends: torch.Tensor,
) -> None:  # fmt: skip
    """squares, shaped as the weights, sum past gradients; ends [bs] date the guesses."""
    (bs, longest), width, texts = path.nodes.shape, path.guesses.shape[1], mixture.texts
    assert longest <= 64 and all(field.is_contiguous() for field in path)
    gradients = squares.new_empty((bs, _WEIGHTS.value))
    _observe_kernel[bs, 1 + triton.cdiv(width, 32)](
        requests, path.lens, ends, path.tokens, path.nodes, path.guesses, texts.buckets, texts.multipliers,
        *evidence[:3], evidence.histories, evidence.situations, gradients,
        evidence.situations.shape[1], width, longest, texts.own_buckets, 32,
    )  # fmt: skip
    _step_kernel[(2,)](requests, mixture.sampled, gradients, mixture.weights, squares, bs, 16)


def calibrate_torch(
    mixture: Mixture, squares: torch.Tensor, evidence: Evidence,
    requests: torch.Tensor, path: Accepted, ends: torch.Tensor,
) -> None:  # fmt: skip
    tokens, values, chances, _, histories, situations = (field.numpy() for field in evidence)
    weights, sums, sampled = mixture.weights.numpy(), squares.numpy(), mixture.sampled.numpy()
    gradients, width = np.zeros_like(weights), path.guesses.shape[1]
    for row, (request, length, end) in enumerate(
        zip(requests.tolist(), path.lens.tolist(), ends.tolist(), strict=True)
    ):
        nodes = path.nodes.numpy()[row, :length]
        named = tokens[row, nodes]
        right = named == path.tokens.numpy()[row, :length, None]
        errors = (
            np.where(right.any(1, keepdims=True), right, named == OTHER_TOKENS.value) - chances[row, nodes]
        )
        cells = (situations[row, nodes, None] * SOURCES.value + ITEM_SOURCES).ravel()
        for kind, terms in enumerate((errors, errors * values[row, nodes])):
            total = np.bincount(cells, terms.ravel(), _WEIGHTS.value // 2)
            gradients[sampled[request], :, :, kind] += total.reshape(SITUATIONS.value, -1)

        guesses = path.guesses.numpy()[row].copy()
        guesses[nodes] = NO_TOKEN.value
        buckets = mixture.texts.buckets.numpy()[request, : GUESS_BUCKETS.value]
        sources = slice(FIRST_GUESS.value, FIRST_TABLE.value)
        insert_torch(buckets, sources, histories[row, :width], guesses, np.full(width, end))
    for law in set(sampled[requests.numpy()].tolist()):
        sums[law] = _MEMORY.value * sums[law] + gradients[law] ** 2
        weights[law] += _RATE.value * gradients[law] / np.sqrt(sums[law] + _DAMPING.value)
    weights.clip(-_LARGEST.value, _LARGEST.value, out=weights)
