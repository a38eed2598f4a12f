"""Our command-line flags. Retired by: server arguments that plugins can add fields to."""

import argparse
import os
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_ddtree.settings import BUDGET_FLAG, BUDGET_VARIABLE, MAX_BUDGET


class _SetVariable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        os.environ[self.const] = value


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        BUDGET_FLAG,
        action=_SetVariable,
        const=BUDGET_VARIABLE,
        metavar="N|auto",
        help=f"DDTREE: drafted nodes in each tree, 1 to {MAX_BUDGET}. Default: {BUDGET_VARIABLE}, or auto.",
    )


def install() -> None:
    # If this hook fails, the parser rejects our flags, so it needs no check of its own.
    HookRegistry.register("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags, HookType.AFTER)
