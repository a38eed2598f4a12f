"""Gated DeltaNet over a tree, with no state per node.

A step is  S <- a (I - beta k k^T) S + beta k v^T,  and a node's output is  q^T S.  Instead of
carrying S down from the root, `verify` carries each node's query up its own lineage:

    c = beta (r . k);   output += c v;   r <- a (r - c k);      at the top,  output += r^T S0.

So the committed state S0 is only read, nodes are independent of each other, and no step enlarges
r: nearly equal keys, which break solvers based on powers of the key Gram matrix, are harmless.
`commit` then replays the accepted path from the inputs that `verify` saved.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ddtree_kernels.gdn_conv import commit_windows, convolve_torch, convolve_tree
from ddtree_kernels.tree import Tree

_NORM_EPSILON = tl.constexpr(1e-6)


class Weights(NamedTuple):
    """One layer's: conv [C, W]; log_rates (A_log) and biases (dt_bias) [Gv]."""

    conv: torch.Tensor
    log_rates: torch.Tensor
    biases: torch.Tensor


class States(NamedTuple):
    """windows [S, C, W - 1] and matrices [S, Gv, Dv, Dk]; for all layers, with a leading L."""

    windows: torch.Tensor
    matrices: torch.Tensor


class Saved(NamedTuple):
    """inputs [rows, C] and gates fp32 [rows, Gv, 2] (decay, beta); for all layers, with a leading L."""

    inputs: torch.Tensor
    gates: torch.Tensor


class PathEnds(NamedTuple):
    """Which nodes' states to store, and where; each [bs].

    The state after node `last` replaces the one in `slots`. The state after `checkpoints`, a node
    on the same path or -1, goes to `checkpoint_slots` for the prefix cache.
    """

    slots: torch.Tensor
    last: torch.Tensor
    checkpoint_slots: torch.Tensor | None = None
    checkpoints: torch.Tensor | None = None


@triton.jit
def _verify_kernel(
    mixed_ptr, a_ptr, a_stride, b_ptr, b_stride, log_rates_ptr, biases_ptr,
    matrices_ptr, slot_stride, slots_ptr, lineage_ptr, depths_ptr, gates_ptr, outputs_ptr,
    N: tl.constexpr, F: tl.constexpr, GK: tl.constexpr, GV: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    nodes = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    head, request = tl.program_id(1), tl.program_id(2).to(tl.int64)
    C: tl.constexpr = 2 * GK * DK + GV * DV
    real = nodes < N
    rows = request * N + tl.minimum(nodes, N - 1)
    key_dims, value_dims = tl.arange(0, DK), tl.arange(0, DV)
    queries_ptr = mixed_ptr + head // (GV // GK) * DK + key_dims[None, :]
    values_ptr = mixed_ptr + 2 * GK * DK + head * DV + value_dims[None, :]
    rate = tl.exp(tl.load(log_rates_ptr + head).to(tl.float32))
    bias = tl.load(biases_ptr + head).to(tl.float32)

    probe = tl.load(queries_ptr + rows[:, None] * C).to(tl.float32)
    probe *= tl.rsqrt((tl.sum(probe * probe, 1) + _NORM_EPSILON) * DK)[:, None]
    output = tl.zeros((BLOCK_N, DV), tl.float32)
    own_decay = tl.zeros((BLOCK_N,), tl.float32)
    own_beta = tl.zeros((BLOCK_N,), tl.float32)
    depths = tl.load(depths_ptr + rows).to(tl.int32)
    for up in tl.range(tl.max(depths) + 1, num_stages=3):
        ancestors = request * N + tl.load(lineage_ptr + rows * F + tl.maximum(depths - up, 0))
        key = tl.load(queries_ptr + GK * DK + ancestors[:, None] * C).to(tl.float32)
        value = tl.load(values_ptr + ancestors[:, None] * C).to(tl.float32)
        step = tl.load(a_ptr + ancestors * a_stride + head).to(tl.float32) + bias
        beta = tl.sigmoid(tl.load(b_ptr + ancestors * b_stride + head).to(tl.float32))
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        decay = tl.where(up <= depths, tl.exp(-rate * softplus), 1.0)
        own_decay, own_beta = tl.where(up == 0, decay, own_decay), tl.where(up == 0, beta, own_beta)

        inverse_norm = tl.rsqrt(tl.sum(key * key, 1) + _NORM_EPSILON)
        share = tl.where(up <= depths, beta * tl.sum(probe * key, 1) * inverse_norm, 0.0)
        output += share[:, None] * value
        probe = decay[:, None] * (probe - (share * inverse_norm)[:, None] * key)

    slot = tl.maximum(tl.load(slots_ptr + request), 0).to(tl.int64)  # a padded request reads slot 0
    at = slot * slot_stride + (head * DV + value_dims[None, :]) * DK + key_dims[:, None]
    output += tl.dot(probe, tl.load(matrices_ptr + at).to(tl.float32), input_precision=PRECISION)
    heads = rows * GV + head
    tl.store(outputs_ptr + heads[:, None] * DV + value_dims[None, :], output, real[:, None])
    tl.store(gates_ptr + heads * 2, own_decay, real)
    tl.store(gates_ptr + heads * 2 + 1, own_beta, real)


def _head_counts(states: States) -> tuple[int, int, int, int]:
    """Gk, Gv, Dk, Dv."""
    value_heads, value_dim, key_dim = states.matrices.shape[-3:]
    key_heads = (states.windows.shape[-2] - value_heads * value_dim) // (2 * key_dim)
    return key_heads, value_heads, key_dim, value_dim


def verify(
    inputs: torch.Tensor, a: torch.Tensor, b: torch.Tensor, weights: Weights,
    states: States, slots: torch.Tensor, tree: Tree, saved: Saved,
) -> torch.Tensor:  # fmt: skip
    """One layer's output at every node, [bs * N, Gv, Dv]. Fills `saved` and leaves `states` alone.

    inputs [bs * N, C], queries, keys and values before the convolution; a, b [bs * N, Gv], the
    projections for decay and beta; slots [bs], -1 for a padded request, whose output is arbitrary.
    """
    bs, nodes, block = tree.lineage.shape
    _, value_heads, _, value_dim = counts = _head_counts(states)
    assert a.stride(1) == b.stride(1) == 1
    assert states.matrices[0].is_contiguous() and saved.gates.is_contiguous()
    mixed = convolve_tree(inputs, weights.conv, states.windows, slots, tree, saved.inputs)
    outputs = inputs.new_empty((bs * nodes, value_heads, value_dim))
    _verify_kernel[triton.cdiv(nodes, 16), value_heads, bs](
        mixed, a, a.stride(0), b, b.stride(0), weights.log_rates, weights.biases,
        states.matrices, states.matrices.stride(0), slots, tree.lineage, tree.depths, saved.gates, outputs,
        nodes, block, *counts, 16,
        # TF32 rounds no more coarsely than a 16-bit output does, and never reaches the state.
        "ieee" if inputs.dtype == torch.float32 else "tf32",
        num_warps=8,
    )  # fmt: skip
    return outputs


@triton.jit
def _commit_kernel(
    mixed_ptr, gates_ptr, gates_layer_stride, matrices_ptr, layer_stride, slot_stride,
    lineage_ptr, depths_ptr, slots_ptr, last_ptr, checkpoint_slots_ptr, checkpoints_ptr,
    N: tl.constexpr, F: tl.constexpr, GK: tl.constexpr, GV: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) // (DV // BLOCK_V)
    values = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)  # among all Gv * Dv
    layer, request = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    WIDTH: tl.constexpr = GK * DK + GV * DV  # keys, then values
    slot = tl.load(slots_ptr + request).to(tl.int64)
    if slot < 0:
        return
    key_dims = tl.arange(0, DK)
    mixed_ptr += (layer * tl.num_programs(2) + request) * F * WIDTH
    gates_ptr += layer * gates_layer_stride + (request * N * GV + head) * 2
    matrices_ptr += layer * layer_stride + values[:, None] * DK + key_dims[None, :]
    last = request * N + tl.load(last_ptr + request)
    if checkpoints_ptr is not None:
        checkpoint_slot = tl.load(checkpoint_slots_ptr + request).to(tl.int64)
        checkpoint = tl.where(checkpoint_slot >= 0, tl.load(checkpoints_ptr + request), -1)

    matrix = tl.load(matrices_ptr + slot * slot_stride).to(tl.float32)
    for depth in range(tl.load(depths_ptr + last).to(tl.int32) + 1):
        node = tl.load(lineage_ptr + last * F + depth)
        key = tl.load(mixed_ptr + depth * WIDTH + head // (GV // GK) * DK + key_dims).to(tl.float32)
        value = tl.load(mixed_ptr + depth * WIDTH + GK * DK + values).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key) + _NORM_EPSILON)
        matrix *= tl.load(gates_ptr + node * GV * 2)
        update = tl.load(gates_ptr + node * GV * 2 + 1) * (value - tl.sum(matrix * key[None, :], 1))
        matrix += update[:, None] * key[None, :]
        if checkpoints_ptr is not None:  # noqa: SIM102 (this test is resolved at compile time)
            if node == checkpoint:
                tl.store(matrices_ptr + checkpoint_slot * slot_stride, matrix)
    tl.store(matrices_ptr + slot * slot_stride, matrix)


def commit(saved: Saved, conv_weights: torch.Tensor, states: States, tree: Tree, ends: PathEnds) -> None:
    """Advance all L layers' states along the accepted paths; conv_weights [L, C, W]."""
    bs, nodes, block = tree.lineage.shape
    key_heads, value_heads, key_dim, value_dim = counts = _head_counts(states)
    assert states.matrices[0, 0].is_contiguous() and saved.gates[0].is_contiguous()
    assert all(field is None or field.is_contiguous() for field in ends)
    # A state does not depend on the queries.
    mixed = commit_windows(saved.inputs, conv_weights, states.windows, tree, ends, key_heads * key_dim)
    block_v = min(32, value_dim)
    _commit_kernel[value_heads * value_dim // block_v, len(mixed), bs](
        mixed, saved.gates, saved.gates.stride(0), states.matrices, *states.matrices.stride()[:2],
        tree.lineage, tree.depths, *ends, nodes, block, *counts, block_v,
    )  # fmt: skip


def gates_torch(a: torch.Tensor, b: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    """The logarithm of the decay, and beta: fp32, shaped like `a`."""
    steps = torch.nn.functional.softplus(a.float() + weights.biases.float())
    return -weights.log_rates.float().exp() * steps, b.float().sigmoid()


def split_heads_torch(mixed: torch.Tensor, states: States) -> tuple[torch.Tensor, ...]:
    """mixed [..., C] as unit queries and keys [..., Gv, Dk] and values [..., Gv, Dv], in fp32."""
    key_heads, value_heads, key_dim, value_dim = _head_counts(states)
    queries_keys, values = mixed.float().split([2 * key_heads * key_dim, value_heads * value_dim], -1)
    heads = queries_keys.unflatten(-1, (2 * key_heads, key_dim))
    heads = heads * (heads.square().sum(-1, keepdim=True) + _NORM_EPSILON.value).rsqrt()
    queries, keys = heads.repeat_interleave(value_heads // key_heads, -2).chunk(2, -2)
    return queries, keys, values.unflatten(-1, (value_heads, value_dim))


def verify_torch(
    inputs: torch.Tensor, a: torch.Tensor, b: torch.Tensor, weights: Weights,
    states: States, slots: torch.Tensor, tree: Tree, saved: Saved,
) -> torch.Tensor:  # fmt: skip
    bs, nodes = tree.depths.shape
    width = weights.conv.shape[1]
    log_decays, betas = gates_torch(a, b, weights)
    saved.inputs[: bs * nodes] = inputs
    saved.gates[: bs * nodes] = torch.stack([log_decays.exp(), betas], -1)

    requests = torch.arange(bs, device=inputs.device)[:, None]
    history = torch.cat([states.windows[slots].mT.to(inputs.dtype), inputs.unflatten(0, (bs, nodes))], 1)
    depths = tree.depths[..., None] + torch.arange(1 - width, 1, device=inputs.device)
    taps = torch.where(depths < 0, depths, tree.lineage.gather(2, depths.clamp(min=0))) + width - 1
    mixed = convolve_torch(history[requests[..., None], taps].mT, weights.conv)
    probes, keys, values = split_heads_torch(mixed, states)

    probes = probes / keys.shape[-1] ** 0.5
    outputs = torch.zeros_like(values)
    gates = saved.gates[: bs * nodes].unflatten(0, (bs, nodes))
    for depth in range(int(tree.depths.max()), -1, -1):
        at = requests, tree.lineage[:, :, depth]
        reached = (tree.depths >= depth)[..., None, None]
        decay, beta = gates[at].chunk(2, -1)
        share = reached * beta * (probes * keys[at]).sum(-1, keepdim=True)
        outputs += share * values[at]
        probes = torch.where(reached, decay, 1) * (probes - share * keys[at])
    outputs += torch.einsum("bnhk,bhvk->bnhv", probes, states.matrices[slots].float())
    return outputs.flatten(0, 1).to(inputs.dtype)


def commit_torch(
    saved: Saved, conv_weights: torch.Tensor, states: States, tree: Tree, ends: PathEnds
) -> None:
    nodes = tree.depths.shape[1]
    for request, (slot, last) in enumerate(zip(ends.slots.tolist(), ends.last.tolist(), strict=True)):
        if slot < 0:
            continue
        window, matrix = states.windows[:, slot], states.matrices[:, slot].float()
        for node in tree.lineage[request, last, : tree.depths[request, last] + 1].tolist():
            row = request * nodes + node
            taps = torch.cat([window.to(saved.inputs.dtype), saved.inputs[:, row, :, None]], -1)
            _, key, value = split_heads_torch(convolve_torch(taps, conv_weights), states)
            decay, beta = saved.gates[:, row].chunk(2, -1)
            matrix = matrix * decay[..., None]
            update = beta * (value - (matrix @ key[..., None])[..., 0])
            window, matrix = taps[..., 1:], matrix + update[..., None] * key[..., None, :]
            if ends.checkpoints is not None and ends.checkpoints[request] == node:
                assert ends.checkpoint_slots is not None
                if (kept := int(ends.checkpoint_slots[request])) >= 0:
                    states.windows[:, kept], states.matrices[:, kept] = window, matrix
        states.windows[:, slot], states.matrices[:, slot] = window, matrix
