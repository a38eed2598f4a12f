"""Hooks that are known to have installed.

SGLang logs a hook that fails and carries on. Retired by: a registry that raises.
"""

from collections.abc import Callable, Mapping

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ddtree_patches.releases import REINSTALL
from sglang_ddtree.errors import RefusedError

Hooks = Mapping[str, tuple[HookType, Callable]]
# What an older release's adapter installs in place of the hook on a target.
INSTEAD: dict[str, Hooks] = {}


def apply(hooks: Hooks) -> None:
    """Install hooks now, by their targets' dotted names."""
    hooks = {
        new: hook for target in hooks for new, hook in INSTEAD.get(target, {target: hooks[target]}).items()
    }
    for target, (kind, hook) in hooks.items():
        # The registry patches a target once, so it would drop a hook that comes after that.
        if target in HookRegistry._patched:
            raise RefusedError(f"another plugin has hooked {target}", "Leave it out of SGLANG_PLUGINS")
        HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    for target in hooks:
        if target not in HookRegistry._patched:
            raise RefusedError(f"its hook on {target} did not install", REINSTALL)
