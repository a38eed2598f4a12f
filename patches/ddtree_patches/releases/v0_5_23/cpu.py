"""The CPU platform's hooks whose targets differ. Of the algorithms, only DDTREE runs on it here."""

from typing import Any

import torch
from sglang.kernels.ops.attention.fla.layernorm_gated import rms_norm_ref
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_spec

from ddtree_patches import hooks
from ddtree_patches.cpu.gdn import TorchGDN
from sglang_ddtree.errors import UserError
from sglang_ddtree.settings import ALGORITHM


def _gated_norm(norm: Any, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    assert norm.activation in ("swish", "silu")
    return rms_norm_ref(x, norm.weight, norm.bias, z, norm.eps, norm.group_size, norm.norm_before_gate)


def install() -> None:
    if (algorithm := get_spec().speculative_algorithm) not in (None, ALGORITHM):
        raise UserError(f"{algorithm} does not run on a CPU under this SGLang", "Install its newest release")
    hooks.apply({f"{rms_norm_ref.__module__}.RMSNorm.forward": (HookType.REPLACE, _gated_norm)})
    attention = "sglang.srt.layers.attention."
    hooks.INSTEAD["sglang.srt.speculative.eagle_utils._tree_accept"] = {}
    hooks.INSTEAD[attention + "attention_registry._create_linear_attention_backend"] = {
        attention + "linear.gdn_backend.GDNAttnBackend": (HookType.REPLACE, TorchGDN)
    }
