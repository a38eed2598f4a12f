"""Softmax attention for a pass over trees, on our own kernels."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.kv_indices import create_flashinfer_kv_indices_triton
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner

from ddtree_kernels.attention import Block, Layer, Prefix
from ddtree_kernels.ops import ops_for
from ddtree_kernels.tree import Tree

TreeSource = Callable[[ForwardBatch], Tree]
_COPY_PROGRAMS = 32  # per request, to copy a long prefix's slots in parallel


class TreeAttention(AttentionBackend):
    """Needs no planning, and so no sequence lengths on the host."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: ModelRunner, capacity: int, trees: TreeSource) -> None:
        super().__init__()
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self.trees, self.ops = trees, ops_for(runner.device)
        self.table = runner.req_to_token_pool.req_to_token
        if runner.device != "cpu":
            # The scheduler rewrites its table while a pass runs, so the kernels read a copy.
            self.slots = self.table.new_zeros(capacity * self.table.shape[1])
            self.starts = self.table.shape[1] * torch.arange(
                capacity + 1, dtype=torch.int32, device=runner.device
            )

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        assert max_bs < len(self.starts)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        self.tree = self.trees(forward_batch)
        requests, lens = forward_batch.req_pool_indices, forward_batch.seq_lens
        if self.table.is_cpu:
            self.prefix = Prefix(self.table.flatten(), requests * self.table.shape[1], lens)
            return
        self.prefix = Prefix(self.slots, self.starts, lens.int())
        create_flashinfer_kv_indices_triton[len(lens), _COPY_PROGRAMS](
            self.table, requests, lens, self.starts, None, self.slots, self.table.stride(0),
            TOKEN_BLOCK_PARALLEL=True,
        )  # fmt: skip

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
    ) -> Any:
        """q [bs * N, Hq * D]; k, v [bs * N, Hk, D]. Returns q's shape."""
        if save_kv_cache and k is not None:
            self.kv_layers.layer(layer.layer_id).store(
                layer,
                KVWriteLoc.for_layer(forward_batch, layer),
                k,
                v,
                layer.k_scale,
                layer.v_scale,
            )
        keys, values = self.kv_layers.read(layer.layer_id).kv()
        # SGLang applies the scales only when it converts what it stores.
        converted = keys.dtype != q.dtype
        cache = Layer(
            keys,
            values,
            layer.scaling,
            layer.sliding_window_size,
            layer.logit_cap,
            key_scale=(converted and layer.k_scale_float) or 1.0,
            value_scale=(converted and layer.v_scale_float) or 1.0,
        )
        mask = self.tree.mask
        if layer.attn_type == AttentionType.ENCODER_ONLY:
            mask = torch.ones_like(mask)
        block = Block(forward_batch.out_cache_loc, self.tree.depths, mask)
        queries = q.reshape(len(q), layer.tp_q_head_num, layer.head_dim)
        return self.attend(queries, cache, block).flatten(1)

    def attend(self, queries: torch.Tensor, cache: Layer, block: Block) -> torch.Tensor:
        return self.ops.attend_tree(queries, cache, self.prefix, block)
