"""Writes a systemd unit and its environment file, which switches between DDTREE and MTP."""

import argparse
import getpass
import os
import shlex
from pathlib import Path

from sglang_ddtree.commands.options import add_server_flags
from sglang_ddtree.errors import UserError
from sglang_ddtree.server_flags import ServerFlags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--drafter", help="the DFlash drafter: a folder or a hub id")
    parser.add_argument("--user", help="the account to run as (default: yours)")
    parser.add_argument("--name", default="sglang-ddtree", help="the unit's name (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default="/etc/sglang-ddtree", metavar="DIR", help="default: %(default)s"
    )
    add_server_flags(parser)


def run(options: argparse.Namespace) -> None:
    from sglang_ddtree.service.files import render

    user = options.user or os.environ.get("SUDO_USER") or getpass.getuser()
    flags = ServerFlags.sort(options.server_flags, drafter=options.drafter)
    unit, environment = files = render(options.name, options.out.absolute(), user, flags)
    if taken := [path for path in files if path.exists()]:
        raise UserError(f"{taken[0]} already exists", "Edit it, remove it, or give another --name")
    unit.parent.mkdir(parents=True, exist_ok=True)
    for path, mode in ((unit, 0o644), (environment, 0o600)):
        path.touch(mode)
        path.write_text(files[path])
    print(f"Wrote {unit} and {environment}. Stop your old service, then run:")
    print(shlex.join(["sudo", "systemctl", "enable", "--now", str(unit)]))
