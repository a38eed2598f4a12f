"""The platform's description and defaults.

It is out-of-tree, so SGLang takes its plain PyTorch branches rather than its CPU build's kernels.
"""

import functools
import os
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from ddtree_patches import hooks, releases
from ddtree_patches.cpu.linear import pack_weights

BACKEND = "torch_native"
_KV_TOKENS = 32768
_RECURRENT_STATES = 80


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def apply_server_args_defaults(self, server_args: Any) -> None:
        if server_args.attention_backend == "intel_amx":
            server_args.attention_backend = BACKEND
        # SGLang would fill most of the machine's memory with its caches.
        server_args.max_total_tokens = server_args.max_total_tokens or _KV_TOKENS
        server_args.max_mamba_cache_size = server_args.max_mamba_cache_size or _RECURRENT_STATES
        if server_args.dtype in ("float", "float32") and not envs.SGLANG_MAMBA_CONV_DTYPE.is_set():
            envs.SGLANG_MAMBA_CONV_DTYPE.set("float32")
        if server_args.speculative_algorithm and (server_args.speculative_eagle_topk or 1) > 1:
            raise ValueError(
                "The CPU platform drafts only chains for EAGLE and NEXTN. Pass --speculative-eagle-topk 1."
            )

    def init_backend(self) -> None:
        from sglang.srt.arg_groups.choices import add_draft_attention_backend_choices

        add_draft_attention_backend_choices([BACKEND])
        # Nothing overlaps on a CPU, so a first token would only wait for the next round.
        os.environ.setdefault("SGLANG_DISABLE_OVERLAP_AFTER_PREFILL", "1")
        # SGLang compiles small helpers at their first call, which would stall a request on g++.
        torch.compiler.set_stance("force_eager")
        # SGLang calls these two on any device, and torch's need a GPU.
        for method in ("record_stream", "pin_memory"):
            setattr(torch.Tensor, method, lambda tensor, *_: tensor)

    def post_load_model(self, model: torch.nn.Module) -> None:
        _install_hooks()
        pack_weights(model)
        for module in model.modules():
            if hasattr(module, "use_table_qk_norm_rope"):  # a Triton kernel in bf16 drafters
                vars(module)["use_table_qk_norm_rope"] = False

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from ddtree_patches.cpu.pool import TorchKVPool

        return TorchKVPool if kind == "mha" else None

    def get_speculative_cache_locs_fn(self) -> Any:
        from ddtree_patches.cpu.baselines import window_slots

        return window_slots

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False

    def get_default_attention_backend(self) -> str:
        return BACKEND

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return BACKEND

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("DFLASH", "NGRAM", "EAGLE")

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == BACKEND

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True


@functools.cache
def _install_hooks() -> None:
    """Once in the scheduler's process, where an error stops the server."""
    releases.adapt("names")
    releases.adapt("cpu")
    from ddtree_patches.cpu import attention, baselines, gdn, helpers

    attention.register()
    baselines.register()
    hooks.apply({**attention.HOOKS, **baselines.HOOKS, **gdn.HOOKS, **helpers.HOOKS})
