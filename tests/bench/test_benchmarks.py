"""The GPU benchmarks must work the first time that they meet a GPU."""

import json
import subprocess
import sys

from bench import gpu
from tests.support.serving import child_env


def test_the_round_benchmark_times_the_stages(tmp_path):
    out = tmp_path / "rounds.json"
    command = [sys.executable, "-m", "bench.rounds", "toy", "ddtree-15", "--out", out]
    subprocess.run([*command, *["--load", "2", "40", "--load", "1", "131072"]], env=child_env(), check=True)
    measured, too_long = json.loads(out.read_text())["rows"]
    stages = [measured[f"{stage}_ms"]["p50"] for stage in ("draft", "verify", "accept_commit")]
    assert measured["rounds"] >= 3
    assert all(0 < stage < measured["round_ms"]["p90"] for stage in stages)
    assert "skipped" in too_long


def test_every_kernel_benchmark_runs_on_the_pretend_gpu():
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.pretend_gpu.kernel_bench"],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert result.stdout.split()[-6:] == ["build", "accept", "overhead", "scoring", "gdn", "attention"]


def test_stages_report_failures_and_overruns(tmp_path):
    log = tmp_path / "log"
    assert gpu.run_stage(["timeit", "-n1", "-r1", "pass"], log, 60) == "passed"
    assert gpu.run_stage(["timeit", "1 / 0"], log, 60) == "failed"
    assert "ZeroDivisionError" in log.read_text()
    assert gpu.run_stage(["timeit", "while True: pass"], log, 1) == "timed out"
    assert gpu.stages(tmp_path, ["--flag"])["qwen3.6-27b-mtp-7"][:4] == [
        "bench.rounds",
        "qwen3.6-27b",
        "mtp-7",
        "--flag",
    ]
