"""A server for each algorithm that benchmarks compare."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_ddtree.client import Client
from sglang_ddtree.server import device, serve
from sglang_ddtree.server_flags import ServerFlags, words


@contextlib.contextmanager
def serve_arm(
    arm: str, target: str | Path, drafter: str | Path, flags: list[str], **options: Any
) -> Iterator[Client]:
    log = Path(tempfile.mkdtemp(prefix=f"bench-{arm}-")) / "server.log"
    given = ServerFlags.sort(["--device", device(), *flags], str(target), str(drafter))
    with serve(words(given.shared | given.own(arm)), log, **options) as url:
        yield Client(url)
