"""A server for each algorithm that benchmarks compare."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from sglang_ddtree.client import Client
from sglang_ddtree.server import device, serve
from sglang_ddtree.server_flags import ServerFlags, words


def arm_flags(arm: str, target: str | Path, drafter: str | Path, flags: list[str]) -> list[str]:
    given = ServerFlags.sort(["--device", device(), *flags], str(target), str(drafter))
    return words(given.shared | given.own(arm))


@contextlib.contextmanager
def serve_arm(
    arm: str, target: str | Path, drafter: str | Path, flags: list[str], **options: Any
) -> Iterator[Client]:
    log = Path(tempfile.mkdtemp(prefix=f"bench-{arm}-")) / "server.log"
    with serve(arm_flags(arm, target, drafter, flags), log, **options) as url:
        yield Client(url)


def scheduler_mib() -> float:
    children = psutil.Process().children(recursive=True)
    return sum(child.memory_info().rss for child in children if "scheduler" in child.name()) / 2**20
