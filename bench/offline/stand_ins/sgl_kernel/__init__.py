"""Stands in for the sglang-kernel wheel, which loads only under the torch that it was built for.

What an unquantized model needs is served by FlashInfer. Any other name imports, and raises if called.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

_IN_FLASHINFER = {
    **{name: name for name in ("rmsnorm", "fused_add_rmsnorm", "gemma_rmsnorm", "gemma_fused_add_rmsnorm")},
    **{name: name for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")},
    **{f"top_{cut}_renorm_prob{s}": f"top_{cut}_renorm_probs" for cut in "kp" for s in ("", "s")},
}


def is_arch_support_pdl() -> bool:
    return torch.cuda.get_device_capability()[0] >= 9


def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A strong reference costs only memory."""
    return tensor


def __getattr__(name: str) -> Callable:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in ("scalar_types", "ScalarType"):  # quantization modules list these as they load
        return mock.Mock()

    def call(*args: Any, **kwargs: Any) -> Any:
        if name not in _IN_FLASHINFER:
            raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")
        return getattr(importlib.import_module("flashinfer"), _IN_FLASHINFER[name])(*args, **kwargs)

    return call


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        ours = name.startswith(f"{__name__}.")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: globals().get(name) or __getattr__(name)


sys.meta_path.append(_Submodules())
