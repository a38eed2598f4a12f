"""Runs `sglang.launch_server` as a child process on loopback, and stops all of it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from sglang_ddtree.errors import REFUSAL, UserError

_READY = "The server is fired up"
_CAUSE = re.compile(rf"^[\w.]*(?:Error|Exception): +(.+)|error: (.+)|^({REFUSAL}.+)", re.MULTILINE)
_RELEASE_S = 60


class ServerFailedError(UserError):
    """A server did not start."""


def cause_in(log: Path) -> str:
    """The last error in a server's log, else its last line."""
    text = log.read_text(errors="replace").strip()
    errors = ["".join(groups) for groups in _CAUSE.findall(text)]
    return (errors[-1] if errors else text.rpartition("\n")[2]).rstrip(". ")


def kill_group(process: subprocess.Popen) -> None:
    """Returns once they have all ended, and so have given back their GPU memory."""
    members = []
    with contextlib.suppress(psutil.NoSuchProcess):
        members = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    deadline = time.monotonic() + _RELEASE_S
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)


def loopback_env(empty_folder: str) -> dict[str, str]:
    """Left to themselves, torch's process groups listen on every interface."""
    return {
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{empty_folder}/store",
    }


@contextlib.contextmanager
def serve(
    flags: Sequence[str | Path],
    log: Path,
    env: Mapping[str, str] | None = None,
    timeout_s: float = 3600,
    launcher: str = "sglang.launch_server",
) -> Iterator[str]:
    """Yield the server's URL once it has answered its own warm-up request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ours = ["--host", "127.0.0.1", "--port", str(port), "--log-level", "info"]
    rendezvous = tempfile.TemporaryDirectory()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", launcher, *flags, *ours],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**loopback_env(rendezvous.name), **(os.environ if env is None else env)},
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + timeout_s
        while _READY not in log.read_text(errors="replace"):
            if process.poll() is not None or time.monotonic() > deadline:
                what = "stopped" if process.returncode is not None else f"is not ready after {timeout_s} s"
                raise ServerFailedError(f"the server {what}: {cause_in(log)}", f"See {log}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_group(process)
        rendezvous.cleanup()


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
