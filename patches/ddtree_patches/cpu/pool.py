"""The KV cache, written and moved by whole rows. PyTorch's indexing goes by the element."""

import functools

import numpy as np
import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool


class TorchKVPool(MHATokenToKVPool):
    def _init_kv_copy_and_warmup(self) -> None:
        """The stock method launches a Triton kernel."""

    @functools.cached_property
    def _as_bytes(self) -> list[np.ndarray]:
        return [cache.view(torch.uint8).numpy() for cache in (*self.k_buffer, *self.v_buffer)]

    def _store_kv_layer(
        self, layer_idx: int, loc: torch.Tensor, cache_k: torch.Tensor, cache_v: torch.Tensor
    ) -> None:
        self.k_buffer[layer_idx].index_copy_(0, loc.long(), cache_k)
        self.v_buffer[layer_idx].index_copy_(0, loc.long(), cache_v)

    def _move_kv_cache_impl(self, tgt_loc: torch.Tensor, src_loc: torch.Tensor) -> None:
        moved = tgt_loc != src_loc  # most of a path is in place already
        targets, sources = tgt_loc[moved].numpy(), src_loc[moved].numpy()
        for cache in self._as_bytes if len(targets) else ():
            cache[targets] = cache[sources]
