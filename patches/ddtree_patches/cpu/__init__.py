"""A platform that runs the real SGLang server on a machine with no accelerator, in PyTorch.

Retired by: a CPU device in SGLang's main wheel that needs no compiled kernels.
"""

import torch

_PLATFORM = "ddtree_patches.cpu.platform.TorchCpuPlatform"


def activate() -> str | None:
    """The `sglang.srt.platforms` entry point: ours only where SGLang has nothing of its own."""
    from importlib.metadata import entry_points

    from sglang.srt import platforms
    from sglang.srt.environ import envs

    from ddtree_patches import releases

    others = [entry for entry in entry_points(group="sglang.srt.platforms") if entry.name != "ddtree"]
    if (
        not releases.is_supported()
        or (others and envs.SGLANG_PLATFORM.get() != "ddtree")
        or torch.cuda.is_available()
        or torch.accelerator.is_available()
        or platforms._is_cpu_available()
    ):
        return None
    return _PLATFORM


def install() -> None:
    """The hooks that must precede the model runner; the platform installs the rest."""
    if activate():
        from ddtree_patches import hooks
        from ddtree_patches.cpu import threads

        hooks.apply(threads.HOOKS)
