"""Gated DeltaNet prefill and decode in PyTorch. Verify passes use the tree twins."""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.plugins.hook_registry import HookType
from transformers.models.qwen3_5 import modeling_qwen3_5 as reference

from ddtree_kernels.gdn import States, Weights, gates_torch, split_heads_torch
from ddtree_kernels.gdn_conv import convolve_torch
from ddtree_patches.hooks import Hooks


class TorchGDN(MambaAttnBackendBase):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.conv_states_shape = self.state_pool.mamba_cache.conv[0].shape

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        """Cuts each request's tokens into runs: (tokens, state slot, checkpoint slot or -1)."""
        super().init_forward_metadata(forward_batch)
        metadata, bs = self.forward_metadata, forward_batch.batch_size
        starts, tracked = metadata.query_start_loc.tolist(), forward_batch.mamba_track_mask
        decoding = forward_batch.forward_mode.is_decode()
        self.runs = []
        for request, slot in enumerate(metadata.mamba_cache_indices[:bs].tolist()):
            start, stop = starts[request : request + 2]
            if tracked is not None and tracked[request]:
                middle = stop if decoding else start + int(forward_batch.mamba_track_aligned_lens()[request])
                self.runs.append((slice(start, middle), slot, int(metadata.mamba_track_indices[request])))
                start = middle
            self.runs.append((slice(start, stop), slot, -1))

    def forward_extend(
        self, layer: Any, mixed_qkv: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """mixed_qkv [tokens, C]; a, b [tokens, Gv]. Returns [1, tokens, Gv, Dv]."""
        cache = self.state_layer_cache(layer.layer_id)
        states = States(cache.conv[0], cache.temporal)
        weights = Weights(layer.conv_weights, layer.A_log, layer.dt_bias)
        outputs = []
        for tokens, slot, checkpoint in self.runs:
            if tokens.stop > tokens.start:
                outputs.append(_advance(mixed_qkv[tokens], a[tokens], b[tokens], weights, states, slot))
            if checkpoint >= 0:
                for state in states:
                    state[checkpoint] = state[slot]
        return torch.cat(outputs, 1).to(mixed_qkv.dtype)

    forward_decode = forward_extend


def _advance(
    inputs: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    weights: Weights,
    states: States,
    slot: int,
) -> torch.Tensor:
    width = weights.conv.shape[1]
    history = torch.cat([states.windows[slot].T.to(inputs.dtype), inputs])
    heads = split_heads_torch(convolve_torch(history.unfold(0, width, 1), weights.conv), states)
    rule = (
        reference.torch_chunk_gated_delta_rule
        if len(inputs) > 1
        else reference.torch_recurrent_gated_delta_rule
    )
    outputs, matrix = rule(
        *(x[None] for x in (*heads, *gates_torch(a, b, weights))),
        initial_state=states.matrices[slot].mT[None].float(),
        output_final_state=True,
    )
    states.windows[slot], states.matrices[slot] = history[1 - width :].T, matrix[0].mT
    return outputs


def _split_projections(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
) -> tuple[torch.Tensor, ...]:
    inputs, z = qkvz.split([2 * key_heads * key_dim + value_heads * value_dim, value_heads * value_dim], -1)
    return inputs, z.unflatten(-1, (value_heads, value_dim)), *ba.chunk(2, -1)


def _linear_backend(stock: Any, runner: Any, backend_class: type) -> Any:
    return TorchGDN(runner) if backend_class.__name__ == "GDNAttnBackend" else stock(runner, backend_class)


HOOKS: Hooks = {
    "sglang.srt.layers.attention.attention_registry._create_linear_attention_backend": (
        HookType.AROUND,
        _linear_backend,
    ),
    "sglang.srt.models.qwen3_5.fused_qkvzba_split_reshape_cat_contiguous": (
        HookType.REPLACE,
        _split_projections,
    ),
}
