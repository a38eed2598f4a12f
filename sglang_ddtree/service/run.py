"""The unit's main process: it runs the server, and tells systemd whether the server answers."""

import argparse
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time

from sglang_ddtree.client import Client, RequestFailedError
from sglang_ddtree.errors import REFUSAL, UserError
from sglang_ddtree.server import kill_group
from sglang_ddtree.service import ARM_VARIABLE, FLAGS_VARIABLE, FORMAT, FORMAT_VARIABLE

_CHECK_EVERY_S = 10
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}


def _notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)


def _read_flags() -> list[str]:
    arm, remedy = os.environ.get(ARM_VARIABLE, "").strip(), "Correct the service's environment file"
    if os.environ.get(FORMAT_VARIABLE) != FORMAT:
        raise UserError(f"{FORMAT_VARIABLE} is not {FORMAT}", "Write the service again")
    if (own := f"{FLAGS_VARIABLE}_{arm.upper()}") not in os.environ:
        raise UserError(f"{ARM_VARIABLE} is {arm!r}, and there is no {own}", remedy)
    try:
        return shlex.split(f"{os.environ.get(FLAGS_VARIABLE, '')} {os.environ[own]}")
    except ValueError as error:
        raise UserError(f"the flags cannot be split ({error})", remedy) from error


def _own_url(flags: list[str]) -> str:
    """Nothing else may answer there, or it would be taken for this server."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", default="30000")
    options, _ = parser.parse_known_args(flags)
    host = _OWN_ADDRESS.get(options.host, options.host)
    with contextlib.suppress(OSError), socket.create_connection((host, options.port), 1):
        sys.exit(f"Error: another program listens on port {options.port}. Stop it first.")
    return f"http://{f'[{host}]' if ':' in host else host}:{options.port}"


class _Server:
    def __init__(self, flags: list[str]) -> None:
        self.ready = self.refused = self.stopping = False
        self.client = Client(_own_url(flags))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "sglang_ddtree.service.launch", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def relay_log(self) -> None:
        """A refusal in the scheduler's process shows only here, as SGLang then kills all of its own."""
        for line in self.process.stdout or ():
            self.refused |= not self.ready and REFUSAL.encode() in line
            sys.stdout.buffer.write(line)
            sys.stdout.flush()

    def watch(self) -> None:
        """SGLang's /health answers only if the model is producing tokens."""
        while True:
            with contextlib.suppress(RequestFailedError):
                self.client.request("/health")
                _notify(
                    "WATCHDOG=1" if self.ready else f"READY=1\nSTATUS=Serving with {os.environ[ARM_VARIABLE]}"
                )
                self.ready = True
            time.sleep(_CHECK_EVERY_S if self.ready else 0.5)

    def stop(self, *_: object) -> None:
        """SGLang finishes its running requests first."""
        self.stopping = True
        self.process.terminate()


def main() -> int:
    try:
        server = _Server(_read_flags())
    except UserError as error:
        print(error, file=sys.stderr)
        return os.EX_CONFIG
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.stop)
    threading.Thread(target=server.watch, daemon=True).start()
    (relay := threading.Thread(target=server.relay_log, daemon=True)).start()
    status = server.process.wait()
    kill_group(server.process)
    relay.join(5)
    if server.stopping:
        return os.EX_OK
    return os.EX_CONFIG if server.refused or status == os.EX_CONFIG else 1


if __name__ == "__main__":
    sys.exit(main())
