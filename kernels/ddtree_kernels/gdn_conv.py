"""The short convolution of a Gated DeltaNet layer, along each node's ancestors.

A node reads its W - 1 nearest ancestors, and above the root the committed window. A state slot
of -1 marks a padded request, which reads slot 0 and writes no state.
"""

import torch
import triton
import triton.language as tl

from ddtree_kernels.tree import Tree

_BLOCK_C = 256


@triton.jit
def _load_input(inputs_ptr, row_stride, window_ptr, lineage_ptr, depths, channels, wanted, W: tl.constexpr):
    """The inputs at `depths` of lineages; a negative depth reaches into the window."""
    nodes = tl.load(lineage_ptr + depths, depths >= 0, 0).to(tl.int64)
    drafted = tl.load(inputs_ptr + nodes * row_stride + channels, wanted & (depths >= 0), 0.0)
    at = channels * (W - 1) + W - 1 + depths
    committed = tl.load(window_ptr + at, wanted & (depths < 0), 0.0)
    return tl.where(depths >= 0, drafted.to(tl.float32), committed.to(tl.float32))


@triton.jit
def _convolve(
    inputs_ptr, row_stride, window_ptr, weights_ptr, lineage_ptr, depths, channels, wanted,
    C: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    total = tl.zeros(wanted.shape, tl.float32)
    for tap in tl.static_range(W):
        earlier = depths - (W - 1 - tap)
        inputs = _load_input(inputs_ptr, row_stride, window_ptr, lineage_ptr, earlier, channels, wanted, W)
        total += inputs * tl.load(weights_ptr + channels * W + tap, channels < C, 0.0).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit
def _convolve_tree_kernel(
    inputs_ptr, row_stride, weights_ptr, windows_ptr, slot_stride, slots_ptr,
    lineage_ptr, depths_ptr, saved_ptr, outputs_ptr,
    N: tl.constexpr, F: tl.constexpr, C: tl.constexpr, W: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    channels = (tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    nodes = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    request = tl.program_id(2).to(tl.int64)
    wanted = (nodes < N) & (channels < C)
    rows = request * N + tl.minimum(nodes, N - 1)
    slot = tl.maximum(tl.load(slots_ptr + request), 0).to(tl.int64)
    outputs = _convolve(
        inputs_ptr + request * N * row_stride, row_stride, windows_ptr + slot * slot_stride, weights_ptr,
        lineage_ptr + rows * F, tl.load(depths_ptr + rows).to(tl.int32), channels, wanted, C, W,
    )  # fmt: skip
    tl.store(outputs_ptr + rows * C + channels, outputs, wanted)
    tl.store(
        saved_ptr + rows * C + channels,
        tl.load(inputs_ptr + rows * row_stride + channels, wanted),
        wanted,
    )


def convolve_tree(
    inputs: torch.Tensor, weights: torch.Tensor, windows: torch.Tensor, slots: torch.Tensor,
    tree: Tree, saved: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """SiLU of the convolution at every node, [bs * N, C]; the inputs are copied to `saved`.

    inputs, saved [bs * N, C]; weights [C, W]; windows [S, C, W - 1], left as they are; slots [bs].
    """
    bs, nodes, block = tree.lineage.shape
    channels, width = weights.shape
    assert inputs.stride(1) == 1 and weights.is_contiguous() and windows[0].is_contiguous()
    assert saved.is_contiguous()
    outputs = inputs.new_empty(inputs.shape)
    _convolve_tree_kernel[triton.cdiv(channels, _BLOCK_C), triton.cdiv(nodes, 4), bs](
        inputs, inputs.stride(0), weights, windows, windows.stride(0), slots,
        tree.lineage, tree.depths, saved, outputs, nodes, block, channels, width, 4, _BLOCK_C,
    )  # fmt: skip
    return outputs


@triton.jit
def _commit_kernel(
    saved_ptr, saved_layer_stride, weights_ptr, windows_ptr, layer_stride, slot_stride,
    lineage_ptr, depths_ptr, slots_ptr, last_ptr, checkpoint_slots_ptr, checkpoints_ptr, outputs_ptr,
    N: tl.constexpr, F: tl.constexpr, C: tl.constexpr, W: tl.constexpr, SKIP: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    channels = (tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    layer, request = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    slot = tl.load(slots_ptr + request).to(tl.int64)
    if slot < 0:
        return
    last = request * N + tl.load(last_ptr + request)
    length = tl.load(depths_ptr + last).to(tl.int32) + 1
    lineage_ptr += last * F
    saved_ptr += layer * saved_layer_stride + request * N * C
    windows_ptr += layer * layer_stride
    window_ptr = windows_ptr + slot * slot_stride

    outputs_ptr += (layer * tl.num_programs(2) + request) * F * (C - SKIP) - SKIP
    steps = tl.arange(0, BLOCK_W)[:, None]
    for start in range(0, length, BLOCK_W):
        on_path = (start + steps < length) & (channels >= SKIP) & (channels < C)
        outputs = _convolve(
            saved_ptr, C, window_ptr, weights_ptr + layer * C * W, lineage_ptr,
            tl.minimum(start + steps, length - 1), channels, on_path, C, W,
        )  # fmt: skip
        tl.store(outputs_ptr + (start + steps) * (C - SKIP) + channels, outputs, on_path)

    wanted = (steps < W - 1) & (channels < C)
    back = tl.minimum(steps, W - 2) - (W - 1)
    at = channels * (W - 1) + steps
    if checkpoints_ptr is not None:
        checkpoint = tl.load(checkpoints_ptr + request)
        checkpoint_slot = tl.load(checkpoint_slots_ptr + request).to(tl.int64)
        if (checkpoint >= 0) & (checkpoint_slot >= 0):
            end = tl.load(depths_ptr + request * N + checkpoint).to(tl.int32) + 1
            kept = _load_input(saved_ptr, C, window_ptr, lineage_ptr, end + back, channels, wanted, W)
            tl.store(windows_ptr + checkpoint_slot * slot_stride + at, kept, wanted)
    window = _load_input(saved_ptr, C, window_ptr, lineage_ptr, length + back, channels, wanted, W)
    tl.debug_barrier()  # every thread has read the old window
    tl.store(window_ptr + at, window, wanted)


def commit_windows(
    saved: torch.Tensor, weights: torch.Tensor, windows: torch.Tensor, tree: Tree,
    ends: tuple[torch.Tensor | None, ...], skip: int,
) -> torch.Tensor:  # fmt: skip
    """Advance every layer's window along the path; returns the path's outputs [L, bs, F, C - skip].

    saved [L, >= bs * N, C]; weights [L, C, W]; windows [L, S, C, W - 1]; ends as in `PathEnds`.
    The first `skip` channels get no outputs.
    """
    bs, nodes, block = tree.lineage.shape
    layers, channels, width = weights.shape
    assert saved[0].is_contiguous() and weights.is_contiguous() and windows[0, 0].is_contiguous()
    outputs = saved.new_empty((layers, bs, block, channels - skip))
    _commit_kernel[triton.cdiv(channels, _BLOCK_C), layers, bs](
        saved, saved.stride(0), weights, windows, windows.stride(0), windows.stride(1),
        tree.lineage, tree.depths, *ends, outputs,
        nodes, block, channels, width, skip, triton.next_power_of_2(width), _BLOCK_C,
    )  # fmt: skip
    return outputs


def convolve_torch(taps: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """taps [..., C, W], oldest first, and weights that broadcast to them; returns [..., C]."""
    return torch.nn.functional.silu((taps.float() * weights.float()).sum(-1)).to(taps.dtype)
