"""The `sglang-ddtree` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from sglang_ddtree import demo
from sglang_ddtree.server import ServerFailedError
from sglang_ddtree.settings import RefusedError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="sglang-ddtree", description="Tools for DDTREE on SGLang.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.add_command(commands)
    options = parser.parse_args(arguments)
    # Unwind on these too, so that a server that we started is stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        options.run(options)
    except (RefusedError, ServerFailedError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
