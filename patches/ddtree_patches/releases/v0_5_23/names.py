"""Modules that have moved since, and the newer ways to reach caches."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    HybridLinearAttnBackend,
    MambaAttnBackendBase,
)
from sglang.srt.managers import schedule_batch
from sglang.srt.mem_cache import allocation_sizing
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.utils.common import get_cuda_graph_max_batch_size

from ddtree_patches.releases.v0_5_23 import add, sampling

_MODULES = {
    "managers.req": schedule_batch,
    "model_executor.forward_mode": forward_batch_info,
    "sampling.host_verify_tree": sampling,
    "sampling.sampling_pipeline": sampling,
    "sampling.verify_accept": sampling,
    "sampling.verify_rows": sampling,
}


class _Layers:
    def __init__(self, pool: Any) -> None:
        self.pool = pool

    def layer(self, _layer_id: int) -> Any:
        return SimpleNamespace(store=self.pool.set_kv_buffer)

    def read(self, layer_id: int) -> Any:
        return SimpleNamespace(kv=functools.partial(self.pool.get_kv_buffer, layer_id))


def _state_slots(backend: Any, bs: int, checkpoints: Any) -> Any:
    linear = backend.linear_attn_backend
    track = None if checkpoints is None else linear._translate_mamba_indices(checkpoints)
    return SimpleNamespace(working=linear.forward_metadata.mamba_cache_indices[:bs], track=track)


def _set_translator(backend: Any, translator: Any) -> None:
    backend.kv_index_translator = translator


def install() -> None:
    sys.modules.update({f"sglang.srt.{name}": module for name, module in _MODULES.items()})
    add(dp_attention, get_cuda_graph_max_batch_size=get_cuda_graph_max_batch_size)
    add(allocation_sizing, get_decode_ahead=allocation_sizing.get_alloc_reserve_per_decode)
    add(ModelRunner, runner_ids=property(lambda runner: runner.kv_index_translator))
    add(KVCache, layer_router=property(_Layers))
    add(
        AttentionBackend,
        kv_layers=property(lambda backend: _Layers(backend.token_to_kv_pool)),
        runner_ids=property(lambda backend: backend.kv_index_translator, _set_translator),
    )
    add(
        MambaAttnBackendBase,
        state_pool=property(lambda backend: backend.req_to_token_pool.mamba_pool),
        state_layer_indices=property(lambda backend: backend.req_to_token_pool.mamba_map),
        state_layer_cache=lambda backend, layer_id: backend.req_to_token_pool.mamba2_layer_cache(layer_id),
    )
    add(HybridLinearAttnBackend, forward_state_slots=_state_slots)
