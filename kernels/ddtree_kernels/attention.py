"""Attention of N new rows over a cached prefix and over each other.

Every row sees the prefix, so that part takes no mask and any library can compute it. Only the
N x N block is masked; its kernel also merges in the prefix's result. Both kernels pack the query
heads of one key head into one tile's rows, so each key is loaded once for all of them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))
# The prefix is split until about this many programs run: two for each SM of an H100.
_PROGRAMS = 264
_MAX_PARTS = 32


class Layer(NamedTuple):
    """One layer's cache and scoring rule.

    keys, values  [S, Hk, D], to be multiplied by key_scale and value_scale
    window        how many positions away a row can see; -1 for no limit
    soft_cap      scores become soft_cap * tanh(score / soft_cap); 0 for none
    """

    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int = -1
    soft_cap: float = 0.0
    key_scale: float = 1.0
    value_scale: float = 1.0


class Prefix(NamedTuple):
    """Request b's prefix is in the cache at slots[starts[b] : starts[b] + lens[b]]."""

    slots: torch.Tensor
    starts: torch.Tensor
    lens: torch.Tensor


class Block(NamedTuple):
    """The new rows, already in the cache.

    slots int64 [bs * N]; depths int64 [bs, N], positions past the prefix; mask bool [bs, N, N].
    """

    slots: torch.Tensor
    depths: torch.Tensor
    mask: torch.Tensor


class Partial(NamedTuple):
    """Attention over P parts of the prefix, value_scale not applied.

    outputs [P, bs * N, Hq, D]; log_norms fp32 [P, bs * N, Hq] with any strides, logarithms to `base`.
    """

    outputs: torch.Tensor
    log_norms: torch.Tensor
    base: float = 2.0


@triton.jit
def _load_queries(
    queries_ptr, row_stride, request, kv_head,
    N: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    packed = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = packed < N * GROUP
    nodes = tl.minimum(packed // GROUP, N - 1)
    heads = kv_head * GROUP + packed % GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    at = ((request * N + nodes) * row_stride + heads * D)[:, None] + dims
    return tl.load(queries_ptr + at, dims < D, 0.0), nodes, heads, real


@triton.jit
def _absorb(
    queries, keys_ptr, values_ptr, offsets, loaded, visible, peak, total, output, scale,
    SOFT_CAP: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One step of the online softmax, in base 2, over the keys at `offsets`."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    wanted = loaded[:, None] & (dims < D)
    keys = tl.load(keys_ptr + offsets[:, None] + dims, wanted, 0.0).to(queries.dtype)
    values = tl.load(values_ptr + offsets[:, None] + dims, wanted, 0.0).to(queries.dtype)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    if SOFT_CAP > 0:
        scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)
    scores = tl.where(visible, scores * _LOG2_E, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    output = tl.dot(weights.to(queries.dtype), values, output * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), output


@triton.jit
def _prefix_kernel(
    queries_ptr, row_stride, keys_ptr, values_ptr, slot_stride, scale,
    slots_ptr, starts_ptr, lens_ptr, depths_ptr, outputs_ptr, log_norms_ptr,
    N: tl.constexpr, HK: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    part, parts = tl.program_id(1), tl.num_programs(1)
    request, kv_head = (tl.program_id(2) // HK).to(tl.int64), tl.program_id(2) % HK
    queries, nodes, heads, real = _load_queries(
        queries_ptr, row_stride, request, kv_head, N, GROUP, D, BLOCK_M, BLOCK_D
    )
    slots_ptr += tl.load(starts_ptr + request)
    length = tl.load(lens_ptr + request).to(tl.int32)
    first = 0
    if WINDOW >= 0:
        first = tl.maximum(length - WINDOW, 0)
        earliest = length + tl.load(depths_ptr + request * N + nodes).to(tl.int32) - WINDOW
    span = tl.cdiv(length - first, parts * BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum(first + (part + 1) * span, length)

    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    output = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(first + part * span, stop, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        loaded = positions < stop
        offsets = tl.load(slots_ptr + positions, loaded, 0).to(tl.int64) * slot_stride + kv_head * D
        visible = loaded[None, :]
        if WINDOW >= 0:
            visible &= positions[None, :] >= earliest[:, None]
        peak, total, output = _absorb(
            queries, keys_ptr, values_ptr, offsets, loaded, visible, peak, total, output, scale,
            SOFT_CAP, D, BLOCK_D,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a part may be empty
    at = ((part * (tl.num_programs(2) // HK) + request) * N + nodes) * (HK * GROUP) + heads
    dims = tl.arange(0, BLOCK_D)[None, :]
    tl.store(outputs_ptr + at[:, None] * D + dims, output / total[:, None], real[:, None] & (dims < D))
    tl.store(log_norms_ptr + at, peak + tl.log2(total), real)


@triton.jit
def _block_kernel(
    queries_ptr, row_stride, keys_ptr, values_ptr, slot_stride, scale, value_scale,
    slots_ptr, depths_ptr, mask_ptr, outputs_ptr,
    partials_ptr, parts, log_norms_ptr, norm_part_stride, norm_row_stride, norm_head_stride, to_base_2,
    N: tl.constexpr, HK: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    request, kv_head = (tl.program_id(1) // HK).to(tl.int64), tl.program_id(1) % HK
    queries, nodes, heads, real = _load_queries(
        queries_ptr, row_stride, request, kv_head, N, GROUP, D, BLOCK_M, BLOCK_D
    )
    rows = request * N + nodes
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    output = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, N, BLOCK_KEYS):
        others = start + tl.arange(0, BLOCK_KEYS)
        loaded = others < N
        offsets = tl.load(slots_ptr + request * N + others, loaded, 0) * slot_stride + kv_head * D
        visible = tl.load(mask_ptr + rows[:, None] * N + others[None, :], loaded[None, :], 0) != 0
        if WINDOW >= 0:
            other_depths = tl.load(depths_ptr + request * N + others, loaded, 0)
            visible &= tl.abs(tl.load(depths_ptr + rows)[:, None] - other_depths[None, :]) <= WINDOW
        peak, total, output = _absorb(
            queries, keys_ptr, values_ptr, offsets, loaded, visible, peak, total, output, scale,
            SOFT_CAP, D, BLOCK_D,
        )  # fmt: skip

    dims = tl.arange(0, BLOCK_D)[None, :]
    at = (rows * (HK * GROUP) + heads)[:, None] * D + dims
    partials_ptr += at
    log_norms_ptr += rows * norm_row_stride + heads * norm_head_stride
    for _ in range(parts):
        log_norm = tl.load(log_norms_ptr) * to_base_2
        new_peak = tl.maximum(peak, log_norm)
        fade, weight = tl.exp2(peak - new_peak), tl.exp2(log_norm - new_peak)
        output = output * fade[:, None] + tl.load(partials_ptr, dims < D, 0.0) * weight[:, None]
        peak, total = new_peak, total * fade + weight
        partials_ptr += tl.num_programs(1) * (N * GROUP * D)
        log_norms_ptr += norm_part_stride
    tl.store(outputs_ptr + at, output * (value_scale / total)[:, None], real[:, None] & (dims < D))


def _arguments(queries: torch.Tensor, layer: Layer, nodes: int) -> tuple[tuple, dict]:
    """The leading arguments and the constants that both kernels take."""
    _, heads, dim = queries.shape
    kv_heads = layer.keys.shape[1]
    assert queries.stride()[1:] == layer.keys.stride()[1:] == (dim, 1)
    assert layer.keys.stride() == layer.values.stride()
    block_d = max(16, triton.next_power_of_2(dim))
    leading = (
        queries, queries.stride(0), layer.keys, layer.values, layer.keys.stride(0),
        layer.scale * layer.key_scale,
    )  # fmt: skip
    return leading, dict(
        N=nodes, HK=kv_heads, GROUP=heads // kv_heads, D=dim,
        WINDOW=layer.window, SOFT_CAP=layer.soft_cap, BLOCK_D=block_d,
        # At D = 256 this fills the 99 KiB of shared memory that consumer GPUs have.
        BLOCK_KEYS=64 // queries.element_size(),
        num_stages=2,
    )  # fmt: skip


def attend_prefix(queries: torch.Tensor, layer: Layer, prefix: Prefix, depths: torch.Tensor) -> Partial:
    """queries [bs * N, Hq, D] over the prefix alone; depths int64 [bs, N]."""
    assert depths.is_contiguous()
    bs, nodes = depths.shape
    leading, constants = _arguments(queries, layer, nodes)
    packed = nodes * constants["GROUP"]
    block_m = max(16, min(128 // queries.element_size(), triton.next_power_of_2(packed)))
    tiles, lanes = triton.cdiv(packed, block_m), bs * constants["HK"]
    parts = max(1, min(_MAX_PARTS, _PROGRAMS // (tiles * lanes)))
    outputs = queries.new_empty((parts, *queries.shape))
    log_norms = queries.new_empty(outputs.shape[:-1], dtype=torch.float32)
    _prefix_kernel[tiles, parts, lanes](
        *leading, *prefix, depths, outputs, log_norms, **constants,
        BLOCK_M=block_m, num_warps=8 if constants["BLOCK_D"] > 128 else 4,
    )  # fmt: skip
    return Partial(outputs, log_norms)


def attend_block(queries: torch.Tensor, layer: Layer, block: Block, partial: Partial) -> torch.Tensor:
    """Attention over the block, merged with that over the prefix: [bs * N, Hq, D]."""
    assert all(field.is_contiguous() for field in block) and partial.outputs.is_contiguous()
    bs, nodes = block.depths.shape
    leading, constants = _arguments(queries, layer, nodes)
    outputs = queries.new_empty(queries.shape)
    _block_kernel[triton.cdiv(nodes * constants["GROUP"], 16), bs * constants["HK"]](
        *leading, layer.value_scale, *block, outputs,
        partial.outputs, len(partial.outputs), partial.log_norms, *partial.log_norms.stride(),
        math.log2(partial.base), **constants, BLOCK_M=16,
    )  # fmt: skip
    return outputs


def attend_tree(queries: torch.Tensor, layer: Layer, prefix: Prefix, block: Block) -> torch.Tensor:
    """Attention of queries [bs * N, Hq, D] over the prefix and the block."""
    return attend_block(queries, layer, block, attend_prefix(queries, layer, prefix, block.depths))


def attend_tree_torch(queries: torch.Tensor, layer: Layer, prefix: Prefix, block: Block) -> torch.Tensor:
    bs, nodes = block.depths.shape
    outputs = []
    for own, start, length, own_slots, depths, mask in zip(
        queries.unflatten(0, (bs, nodes)), prefix.starts.tolist(), prefix.lens.tolist(),
        block.slots.view(bs, nodes), block.depths, block.mask, strict=True,
    ):  # fmt: skip
        seen = length if layer.window < 0 else min(length, layer.window)
        slots = torch.cat([prefix.slots[start + length - seen : start + length], own_slots])
        visible = torch.nn.functional.pad(mask, (seen, 0), value=True)
        if layer.window >= 0:
            positions = torch.cat([torch.arange(-seen, 0, device=depths.device), depths])
            visible = visible & ((depths[:, None] - positions).abs() <= layer.window)
        outputs.append(_attend_torch(own, layer, slots, visible))
    return torch.cat(outputs)


def _attend_torch(
    queries: torch.Tensor, layer: Layer, slots: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    keys, values = (
        cache.index_select(0, slots).to(queries.dtype).transpose(0, 1)[None] for cache in layer[:2]
    )
    (nodes, heads, dim), scale = queries.shape, layer.scale * layer.key_scale
    # A single node is fastest with the query heads of one key head as rows of one matrix.
    rows = queries.transpose(0, 1).reshape(1, keys.shape[1] if nodes == 1 else heads, -1, dim)
    if layer.soft_cap:
        # As an additive mask: the difference between the capped scores and the plain ones.
        scores = rows @ keys.repeat_interleave(rows.shape[1] // keys.shape[1], 1).mT * scale
        capped = layer.soft_cap * (scores / layer.soft_cap).tanh()
        visible = (capped - scores).masked_fill(~visible, -math.inf)
    attend = torch.nn.functional.scaled_dot_product_attention
    output = attend(rows, keys, values, visible, scale=scale, enable_gqa=True)
    output = output.reshape(heads, nodes, dim).transpose(0, 1)
    return output if layer.value_scale == 1 else output * layer.value_scale
