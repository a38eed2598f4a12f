"""Runs `sglang.launch_server` as a child process on loopback, and stops all of it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import requests

from sglang_ddtree.errors import UserError

_READY = "The server is fired up"


class ServerFailedError(UserError):
    """A server did not start, or did not answer."""


@contextlib.contextmanager
def serve(
    flags: Sequence[str | Path],
    log: Path,
    env: Mapping[str, str] | None = None,
    timeout_s: float = 1800,
    launcher: str = "sglang.launch_server",
) -> Iterator[str]:
    """Yield the server's URL once it has answered its own warm-up request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", launcher, "--host", "127.0.0.1", "--port", str(port)]
    # Left to themselves, torch's process groups listen on every interface.
    rendezvous = tempfile.TemporaryDirectory()
    loopback = {
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{rendezvous.name}/store",
    }
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *flags],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**loopback, **(os.environ if env is None else env)},
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + timeout_s
        while _READY not in log.read_text(errors="replace"):
            if process.poll() is not None or time.monotonic() > deadline:
                what = "stopped" if process.returncode is not None else f"is not ready after {timeout_s} s"
                tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
                raise ServerFailedError(f"the server {what}. The end of its log:\n{tail}\n", f"See {log}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        rendezvous.cleanup()


def local_session() -> requests.Session:
    """An HTTP session that does not send loopback requests to a configured proxy."""
    session = requests.Session()
    session.trust_env = False
    return session
