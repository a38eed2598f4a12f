"""Gated DeltaNet layers over trees, with no state per node."""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner

from ddtree_kernels.gdn import PathEnds, Saved, States, Weights
from ddtree_kernels.ops import ops_for
from sglang_ddtree.backends.attention import TreeSource


def gdn_layers(runner: ModelRunner) -> list[RadixLinearAttention]:
    layers = [module for module in runner.model.modules() if isinstance(module, RadixLinearAttention)]
    return sorted(layers, key=lambda layer: layer.layer_id)


def allocate_saved(
    layers: int, rows: int, channels: int, value_heads: int, dtype: torch.dtype, device: str
) -> Saved:
    """All that is kept between verify and commit."""
    return Saved(
        torch.zeros((layers, rows, channels), dtype=dtype, device=device),
        torch.zeros((layers, rows, value_heads, 2), dtype=torch.float32, device=device),
    )


def saved_for(runner: ModelRunner, rows: int, device: str) -> Saved:
    layers = gdn_layers(runner)
    channels, value_heads = len(layers[0].conv_weights), layers[0].num_v_heads
    return allocate_saved(len(layers), rows, channels, value_heads, runner.dtype, device)


class TreeHybridBackend(HybridLinearAttnBackend):
    """SGLang's linear backend still runs prefill and resolves state slots; verify and commit are ours."""

    has_graph_state = False

    def __init__(
        self,
        stock: HybridLinearAttnBackend,
        attention: Any,
        runner: ModelRunner,
        rows: int,
        trees: TreeSource,
    ) -> None:
        super().__init__(attention, stock.linear_attn_backend, stock.full_attn_layers)
        self.trees, self.ops = trees, ops_for(runner.device)
        self.layers = gdn_layers(runner)
        self.saved = saved_for(runner, rows, runner.device)
        assert all(layer.bias is None and layer.activation in ("silu", "swish") for layer in self.layers)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Only for the first width, which has the most requests: its graphs have captured these buffers."""
        if not self.has_graph_state:
            super().init_cuda_graph_state(max_bs, max_num_tokens)
            self.has_graph_state = True

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        self._note_tree(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture=in_capture)
        self._note_tree(forward_batch)

    def _note_tree(self, forward_batch: ForwardBatch) -> None:
        if forward_batch.forward_mode.is_target_verify():
            self.tree = self.trees(forward_batch)

    def _states(self) -> States:
        cache = self.linear_attn_backend.state_pool.mamba_cache
        return States(cache.conv[0], cache.temporal)

    def forward_extend(
        self, layer: Any, forward_batch: ForwardBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if not (isinstance(layer, RadixLinearAttention) and forward_batch.forward_mode.is_target_verify()):
            return super().forward_extend(layer, forward_batch, *args, **kwargs)
        *_, inputs, a, b = args
        index = self.linear_attn_backend.state_layer_indices[layer.layer_id]
        return self.ops.gdn_verify(
            inputs,
            a,
            b,
            Weights(layer.conv_weights, layer.A_log, layer.dt_bias),
            States._make(states[index] for states in self._states()),
            self.linear_attn_backend.forward_metadata.mamba_cache_indices,
            self.tree,
            Saved._make(saved[index] for saved in self.saved),
        )[None]

    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: torch.Tensor,
        mamba_track_indices: torch.Tensor | None,
        mamba_steps_to_track: torch.Tensor | None,
        **_: Any,
    ) -> None:
        """Both kinds of step are node indices [bs]; -1 where no checkpoint is due."""
        bs = len(last_correct_step_indices)
        slots = self.forward_state_slots(bs, mamba_track_indices)
        ends = PathEnds(slots.working, last_correct_step_indices, slots.track, mamba_steps_to_track)
        # Stacked each round, as weights can be replaced while the server runs.
        conv_weights = torch.stack([layer.conv_weights for layer in self.layers])
        self.ops.gdn_commit(self.saved, conv_weights, self._states(), self.tree.first(bs), ends)
