"""Our command-line flags. Retired by: server arguments that plugins can add fields to."""

import argparse
import os
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_ddtree import settings

_FLAGS = (
    (
        settings.BUDGET_FLAG,
        settings.BUDGET_VARIABLE,
        "auto|N",
        f"drafted nodes in each tree, 1 to {settings.MAX_BUDGET}",
    ),
    (
        settings.SELF_CHECK_FLAG,
        settings.SELF_CHECK_VARIABLE,
        "on|off",
        "compare a tree with plain decoding at start",
    ),
)


class _SetVariable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        os.environ[self.const] = value


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    for flag, variable, values, meaning in _FLAGS:
        text = f"DDTREE: {meaning}. Default: {variable}, or {values.split('|')[0]}."
        parser.add_argument(flag, action=_SetVariable, const=variable, metavar=values, help=text)


def install() -> None:
    # If this hook fails, the parser rejects our flags, so it needs no check of its own.
    HookRegistry.register("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags, HookType.AFTER)
