"""The `sglang-ddtree` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from sglang_ddtree.commands import ab, demo, prepare, service, table
from sglang_ddtree.errors import UserError

_COMMANDS = (demo, prepare, ab, service, table)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="sglang-ddtree", description="Tools for DDTREE on SGLang.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if arguments is None else arguments)
    chosen = commands.choices.get(words[0]) if words else None
    if chosen and chosen.get_default("server_flags") is not None and "--" in words:
        chosen.set_defaults(server_flags=words[words.index("--") + 1 :])
        words = words[: words.index("--")]
    options = parser.parse_args(words)
    # Unwind on these too, so that a server that we started is stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        options.run(options)
    except UserError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"Error: {error}.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
