"""PyTorch forms of the small Triton kernels that SGLang launches on any device."""

import numpy as np
import torch
from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks


def _assign_slots(
    requests: torch.Tensor,
    table: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    slots: torch.Tensor,
    _bs: int,
) -> None:
    for request, start, own in zip(requests, starts, slots.split((ends - starts).tolist()), strict=True):
        table[request, start : start + len(own)] = own


def _sigmoid_gate(values: torch.Tensor, gates: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    return values * gates.reshape(values.shape).sigmoid()


def _add_shared_expert(
    hidden: torch.Tensor, gate_weight: torch.Tensor, shared: torch.Tensor, routed: torch.Tensor
) -> None:
    routed += (hidden @ gate_weight.flatten()).sigmoid()[:, None] * shared


def _murmur3(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """MurmurHash3 (x86, 32 bits) of the words (seed low, seed high, position, column): [R, V]."""

    def rotate(words: np.ndarray, bits: int) -> np.ndarray:
        return (words << bits) | (words >> (32 - bits))

    wide = seeds.numpy()[:, None]
    state = np.zeros((1, 1), np.uint32)
    for word in (wide, wide >> 32, positions.numpy()[:, None], columns.numpy()):
        state = state ^ rotate(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotate(state, 13) * 5 + 0xE6546B64
    state ^= 16  # the key's length in bytes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * factor
    return torch.from_numpy(state)


HOOKS: Hooks = {
    "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": (
        HookType.REPLACE,
        _add_shared_expert,
    ),
    "sglang.kernels.ops.elementwise.elementwise.fused_sigmoid_mul": (
        HookType.REPLACE,
        _sigmoid_gate,
    ),
    "sglang.srt.mem_cache.allocation.assign_req_to_token_pool_func": (
        HookType.REPLACE,
        _assign_slots,
    ),
    "sglang.kernels.ops.sampling.murmur_hash.murmur_hash32": (HookType.REPLACE, _murmur3),
}
