"""Our command-line flags. Retired by: server arguments that plugins can add fields to."""

import argparse
import os
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_ddtree import settings


class _SetVariable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        os.environ[self.const] = value


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    for setting in settings.SETTINGS:
        text = f"DDTREE: {setting.meaning}. Default: {setting.variable}, or {setting.values[0]}."
        values = "|".join(setting.values)
        parser.add_argument(
            setting.flag, action=_SetVariable, const=setting.variable, metavar=values, help=text
        )


def install() -> None:
    # If this hook fails, the parser rejects our flags, so it needs no check of its own.
    HookRegistry.register("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags, HookType.AFTER)
