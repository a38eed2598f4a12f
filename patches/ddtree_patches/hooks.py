"""Hooks that are known to have installed.

SGLang logs a hook that fails and carries on. Retired by: a registry that raises.
"""

from collections.abc import Callable, Mapping
from importlib.metadata import version

from packaging.version import Version
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_ddtree.errors import RefusedError

SUPPORTED_SGLANG = "1.0.1"
REINSTALL = f"Install sglang=={SUPPORTED_SGLANG}, or choose another --speculative-algorithm"

Hooks = Mapping[str, tuple[HookType, Callable]]


def sglang_is_supported() -> bool:
    return Version(version("sglang")).base_version == SUPPORTED_SGLANG


def apply(hooks: Hooks) -> None:
    """Install hooks now, by their targets' dotted names."""
    for target, (kind, hook) in hooks.items():
        # The registry patches a target once, so it would drop a hook that comes after that.
        if target in HookRegistry._patched:
            raise RefusedError(f"another plugin has hooked {target}", "Leave it out of SGLANG_PLUGINS")
        HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    for target in hooks:
        if target not in HookRegistry._patched:
            raise RefusedError(f"its hook on {target} did not install", REINSTALL)
