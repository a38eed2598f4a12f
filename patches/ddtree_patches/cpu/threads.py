"""Ranks share the machine's cores. SGLang would bind each to a NUMA node, with its CPU build."""

from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType

from ddtree_patches.hooks import Hooks


def _share_cores(**_: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    ranks = get_parallel().tp_size * get_parallel().dp_size
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


HOOKS: Hooks = {
    "sglang.srt.distributed.bootstrap._bind_threads_if_cpu": (HookType.REPLACE, _share_cores),
    "sglang.srt.distributed.bootstrap._init_cpu_threads_env": (HookType.REPLACE, lambda **_: None),
}
