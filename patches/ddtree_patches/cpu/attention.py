"""Attention in PyTorch for every algorithm, on the same tree twin that DDTREE uses.

Prefill is SGLang's. A decode step is a tree of one node, so baselines cost what DDTREE's rows cost.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_spec

from ddtree_kernels.tree import Tree
from ddtree_patches.cpu.baselines import tree_of
from ddtree_patches.cpu.platform import BACKEND
from ddtree_patches.hooks import Hooks
from sglang_ddtree.backends.assembly import batch_capacity, serve_drafts, serve_trees
from sglang_ddtree.backends.attention import TreeAttention
from sglang_ddtree.settings import ALGORITHM


class StepAttention(TreeAttention):
    """One new token a request, which sees `seq_lens + offset` earlier ones."""

    def __init__(self, runner: ModelRunner, offset: int) -> None:
        roots = Tree.chains(batch_capacity(runner), 1, "cpu")
        super().__init__(runner, len(roots.tokens), lambda batch: roots.first(batch.batch_size))
        self.offset = offset

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self.prefix = self.prefix._replace(lens=self.prefix.lens + self.offset)

    forward_decode = TreeAttention.forward_extend


class TorchAttention(TorchNativeAttnBackend):
    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.step = StepAttention(runner, offset=-1)  # a decode step's length counts its own token

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        if forward_batch.forward_mode.is_decode():
            self.step.init_forward_metadata(forward_batch)

    def forward_decode(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.use_sliding_window_kv_pool:
            return super().forward_decode(*args, **kwargs)
        return self.step.forward_decode(*args, **kwargs)


class DraftSteps(AttentionBackend):
    """The successive decode steps of an MTP or EAGLE head."""

    def __init__(self, runner: ModelRunner, steps: int) -> None:
        self.attn_backends = [StepAttention(runner, step) for step in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)


def _draft_backend(stock: Any, factory: Any, name: str, backends: dict, *args: Any, **kwargs: Any) -> Any:
    """SGLang looks up a head's backends in tables that plugins cannot add to."""

    def build() -> tuple[str, Any]:
        runner = factory.draft_model_runner
        if kwargs.get("stamps_children"):
            return BACKEND, DraftSteps(runner, factory.speculative_num_steps)
        return BACKEND, TorchAttention(runner)

    return stock(factory, name, {BACKEND: build}, *args, **kwargs)


def _verify_for_baselines(_: None, runner: ModelRunner) -> None:
    algorithm, rows = runner.spec_algorithm, get_spec().speculative_num_draft_tokens
    if algorithm.is_none() or algorithm.name == ALGORITHM:
        return
    if not runner.is_draft_worker:
        serve_trees(
            runner, batch_capacity(runner) * rows, lambda batch: tree_of(batch.spec_info, batch.batch_size)
        )
    elif algorithm.is_dflash():
        serve_drafts(runner, rows)


def register() -> None:
    register_attention_backend(BACKEND)(TorchAttention)


HOOKS: Hooks = {
    "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends": (
        HookType.AFTER,
        _verify_for_baselines,
    ),
    "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend": (
        HookType.AROUND,
        _draft_backend,
    ),
}
