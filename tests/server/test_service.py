"""The unit as systemd reads it, and its ExecStart really run."""

import os
import re
import shlex
import shutil
import socket
import subprocess

import psutil
import pytest

from sglang_ddtree import cli
from sglang_ddtree.client import Client
from sglang_ddtree.errors import UserError
from tests.support.serving import child_env, shortfall

KEY = "se cret$HOME`id`\\\"%h'"
MTP = "--speculative-algorithm NEXTN --speculative-num-steps 2"


@pytest.fixture
def service(tmp_path, tiny, drafter):
    """The folder of a service whose paths have spaces and percent signs."""
    folder = tmp_path / "my 100%h folder"
    shutil.copytree(drafter, folder / "the $drafter's %n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--model-path {tiny('dense')[0]} --device cpu --dtype float32 --port {port} {MTP}"
    flags += " --speculative-ddtree-budget 7"
    options = [
        "--user",
        "nobody",
        "--name",
        "llm",
        "--out",
        folder,
        "--drafter",
        folder / "the $drafter's %n",
    ]
    cli.main(["service", *map(str, options), "--", *flags.split(), f"--api-key={KEY}"])
    return folder, port


def start(folder, edit="", **env):
    """A shell reads the environment file's quotes as systemd does."""
    unit = (folder / "llm.service").read_text().replace("%%", "%")
    environment, command = (
        re.search(f"^{key}=(.*)", unit, re.M)[1] for key in ("EnvironmentFile", "ExecStart")
    )
    script = f'set -a; . "$0"; HF_HOME=; {edit}\nexec "$@"'
    env = child_env() | env | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(["sh", "-c", script, environment, *shlex.split(command)], env=env, cwd="/")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(service):
    unit = shutil.copy(service[0] / "llm.service", service[0].parent)
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if "llm" in line and "nobody" not in line] == []


def test_the_key_is_private_and_mtp_is_one_edit_away(service):
    environment = service[0] / "llm.env"
    assert "cret" not in (service[0] / "llm.service").read_text()
    assert environment.stat().st_mode & 0o777 == 0o600
    assert {"SERVE_WITH=ddtree", f'FLAGS_MTP="{MTP}"'} <= set(environment.read_text().splitlines())


def test_it_reports_ready_serves_and_stops_every_process(service, tiny, tmp_path):
    folder, port = service
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path}")
        systemd.settimeout(200)
        process = start(folder, NOTIFY_SOCKET=f"@{tmp_path}")
        try:
            assert systemd.recv(99).startswith(b"READY=1\n")
            sampling = dict(temperature=0, max_new_tokens=20)
            answer = Client(url := f"http://127.0.0.1:{port}", KEY).answer([3, 4], sampling)
            assert answer.rounds and shortfall(tiny("dense")[1], [3, 4], answer.tokens) == 0
            with pytest.raises(UserError, match="wants an API key"):
                Client(url).answer([3, 4], sampling)
            children = psutil.Process(process.pid).children(recursive=True)
            assert not any("cret" in " ".join(child.cmdline()) for child in children)
            assert start(folder).wait(30) == 1  # the port is taken
            assert systemd.recv(99) == b"WATCHDOG=1"
        finally:
            process.terminate()
            status = process.wait(90)
    assert status == 0
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("edit", ["SERVE_WITH=fast", 'FLAGS="$FLAGS --enable-mixed-chunk"'])
def test_a_configuration_error_has_the_status_that_prevents_a_restart(service, edit):
    assert f"RestartPreventExitStatus={os.EX_CONFIG}" in (service[0] / "llm.service").read_text()
    assert start(service[0], edit).wait(120) == os.EX_CONFIG


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--user", "root"], "as root"),
        (["--user", "no one"], "no user"),
        (["--name", "a\nb"], "cannot name a unit"),
        (["--out", 'a"b'], "cannot use a path"),
        (["--drafter", "a\nExecStart=/bin/false"], "line break"),
    ],
)
def test_what_a_unit_cannot_hold_is_refused(tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(
            [
                "service",
                "--user",
                "nobody",
                "--drafter",
                "d",
                "--out",
                str(tmp_path),
                *words,
                "--",
                "--model",
                "m",
            ]
        )
    assert not any(tmp_path.iterdir())
