"""Puts the tree backends in place on a model runner, before its graphs are captured."""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.dp_attention import get_cuda_graph_max_batch_size
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner

from ddtree_kernels.tree import Tree
from sglang_ddtree.backends.attention import TreeAttention, TreeSource
from sglang_ddtree.backends.hybrid import TreeHybridBackend


class VerifyApart(HybridAttnBackend):
    """Sends verify passes to one backend and prefill to another."""

    def __init__(self, runner: ModelRunner, prefill: Any, verify: TreeAttention) -> None:
        super().__init__(runner, prefill, verify)
        # The prefill backend then also allocates none of its rows x context graph buffers.
        self.spec_attn_is_decode, self.spec_attn_is_prefill = True, False
        self.needs_cpu_seq_lens = verify.needs_cpu_seq_lens


def batch_capacity(runner: ModelRunner) -> int:
    """The most requests that a pass holds, padding included."""
    return get_cuda_graph_max_batch_size(runner.req_to_token_pool.size)


def serve_trees(runner: ModelRunner, rows: int, trees: TreeSource) -> None:
    """Make the target's verify passes, of at most `rows` rows, follow `trees`."""
    stock = runner.attn_backend
    hybrid = isinstance(stock, HybridLinearAttnBackend)
    prefill = stock.full_attn_backend if hybrid else stock
    backend = VerifyApart(runner, prefill, _tree_attention(runner, prefill, trees))
    if hybrid:
        backend = TreeHybridBackend(stock, backend, runner, rows, trees)
    _replace_backend(runner, backend)


def serve_drafts(runner: ModelRunner, block: int) -> None:
    """Run the drafter on our kernel too: FlashInfer plans sliding windows with host copies."""
    capacity = batch_capacity(runner)
    chains = Tree.chains(capacity, block, runner.device)
    _replace_backend(runner, TreeAttention(runner, capacity, lambda batch: chains.first(batch.batch_size)))


def _tree_attention(runner: ModelRunner, stock: Any, trees: TreeSource) -> TreeAttention:
    name, capacity = runner.decode_attention_backend_str, batch_capacity(runner)
    if name not in ("flashinfer", "fa3"):
        return TreeAttention(runner, capacity, trees)
    from sglang_ddtree.backends import libraries  # its imports need a GPU

    if name == "fa3":
        return libraries.FA3TreeAttention(runner, capacity, trees)
    workspace: torch.Tensor = stock.resolve(ForwardMode.DECODE).workspace_buffer
    return libraries.FlashInferTreeAttention(runner, capacity, trees, workspace)


def _replace_backend(runner: ModelRunner, backend: Any) -> None:
    backend.prefill_attention_backend_str = runner.prefill_attention_backend_str
    backend.decode_attention_backend_str = runner.decode_attention_backend_str
    runner.attn_backend = backend
    runner.runner_ids.bind_and_verify_backends([backend])
