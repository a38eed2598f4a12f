"""Replaces SGLang's module of this name, which needs the CUTLASS DSL for a kernel of SM100 only."""

from typing import Any
from unittest import mock

MAX_DUAL_GEMM_DECODE_TOKENS = 0
DualGemmQuantMode = mock.Mock()


def can_use_dual_gemm(*_: Any, **__: Any) -> bool:
    return False
