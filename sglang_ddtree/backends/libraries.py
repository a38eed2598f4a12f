"""Tree attention whose unmasked prefix is computed by FlashInfer or FlashAttention 3.

A layer with a sliding window stays on our kernel: the libraries place a window by a row's index,
and a node's window goes by its depth.
"""

import math
from typing import Any

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from sglang.kernels.ops.attention.flash_attention import flash_attn_with_kvcache
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel

from ddtree_kernels.attention import Block, Layer, Partial, attend_block
from sglang_ddtree.backends.attention import TreeAttention, TreeSource


def workspaces_from(floats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Every pass is planned just before it runs, so all sizes can share one buffer for plans."""
    return floats, floats.new_empty(8 << 20, dtype=torch.uint8)


class FlashInferPrefix:
    """FlashInfer's paged attention for one batch size, over one-token pages at any page size."""

    def __init__(
        self,
        workspaces: tuple[torch.Tensor, torch.Tensor],
        slots: torch.Tensor,
        starts: torch.Tensor,
        graphed: bool,
    ) -> None:
        """`plan` writes the requests' offsets in `slots` to starts, int32 [bs + 1]."""
        self.slots, self.starts, self.graphed = slots, starts, graphed
        buffers = dict(
            qo_indptr_buf=torch.zeros_like(starts),
            paged_kv_indptr_buf=starts,
            paged_kv_indices_buf=slots,
            paged_kv_last_page_len_buf=torch.ones_like(starts[1:]),
        )
        self.wrapper = BatchPrefillWithPagedKVCacheWrapper(
            workspaces[0], "NHD", use_cuda_graph=graphed, backend="fa2", **(buffers if graphed else {})
        )
        self.wrapper.reset_workspace_buffer(*workspaces)

    def plan(self, lens_cpu: torch.Tensor, nodes: int, **shapes: Any) -> None:
        """Given its tensors on the host, FlashInfer copies nothing back from the device."""
        bs = len(lens_cpu)
        starts = torch.zeros(bs + 1, dtype=torch.int32, device="cpu")
        starts[1:] = lens_cpu.cumsum(0)
        if not self.graphed:
            self.starts[: bs + 1].copy_(starts, non_blocking=True)
        self.wrapper.plan(
            torch.arange(bs + 1, dtype=torch.int32, device="cpu") * nodes,
            starts,
            self.slots,
            torch.ones_like(starts[1:]),
            page_size=1,
            sm_scale=1.0,
            uniform_q_len=nodes,
            **shapes,
        )

    def attend(self, queries: torch.Tensor, cache: Layer) -> Partial:
        # `run` multiplies the planned scale by k_scale, which lets it differ between layers.
        outputs, log_norms = self.wrapper.run(
            queries, cache[:2], k_scale=cache.scale * cache.key_scale, return_lse=True
        )
        return Partial(outputs[None], log_norms[None])


class FlashInferTreeAttention(TreeAttention):
    # FlashInfer splits the work on the host, and needs exact lengths to do so.
    needs_cpu_seq_lens = True

    def __init__(
        self, runner: ModelRunner, capacity: int, trees: TreeSource, workspace: torch.Tensor
    ) -> None:
        super().__init__(runner, capacity, trees)
        config, ranks = runner.model_config, get_parallel().attn_tp_size
        self.shapes = dict(
            num_qo_heads=config.num_attention_heads // ranks,
            num_kv_heads=config.get_num_kv_heads(ranks),
            head_dim_qk=config.head_dim,
            q_data_type=runner.dtype,
            kv_data_type=runner.kv_cache_dtype,
        )
        self.workspaces = workspaces_from(workspace)
        self.eager = FlashInferPrefix(self.workspaces, self.slots, self.starts, graphed=False)
        self.graphed: dict[tuple[int, int], FlashInferPrefix] = {}

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._plan(self.eager, forward_batch)
        self.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        bs, _ = shape = forward_batch.batch_size, forward_batch.spec_info.draft_token_num
        if shape not in self.graphed:
            self.graphed[shape] = FlashInferPrefix(
                self.workspaces, self.slots, self.starts[: bs + 1], graphed=True
            )
        self._plan(self.graphed[shape], forward_batch)

    def _plan(self, library: FlashInferPrefix, forward_batch: ForwardBatch) -> None:
        self.library = library
        lens_cpu = forward_batch.seq_lens_cpu[: forward_batch.batch_size]
        library.plan(lens_cpu, forward_batch.spec_info.draft_token_num, **self.shapes)

    def attend(self, queries: torch.Tensor, cache: Layer, block: Block) -> torch.Tensor:
        if cache.window >= 0 or cache.soft_cap:  # a cap is part of the plan, which layers share
            return super().attend(queries, cache, block)
        return attend_block(queries, cache, block, self.library.attend(queries, cache))


class FA3TreeAttention(TreeAttention):
    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        bs, nodes = self.tree.depths.shape
        self.query_starts = torch.arange(
            0, (bs + 1) * nodes, nodes, dtype=torch.int32, device=self.slots.device
        )

    def attend(self, queries: torch.Tensor, cache: Layer, block: Block) -> torch.Tensor:
        if cache.window >= 0 or cache.keys.dtype != queries.dtype:  # FA3 would need FP8 queries
            return super().attend(queries, cache, block)
        bs, nodes = block.depths.shape
        outputs, log_norms, *_ = flash_attn_with_kvcache(
            q=queries.contiguous(),
            k_cache=cache.keys[:, None],
            v_cache=cache.values[:, None],
            page_table=self.slots.view(-1, self.table.shape[1])[:bs],
            cache_seqlens=self.prefix.lens,
            cu_seqlens_q=self.query_starts,
            max_seqlen_q=nodes,
            softmax_scale=cache.scale,
            softcap=cache.soft_cap,
            return_softmax_lse=True,
        )
        return attend_block(queries, cache, block, Partial(outputs[None], log_norms.T[None], math.e))
