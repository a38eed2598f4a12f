"""Every GPU test and benchmark, in stages of under 10 minutes, with results as data.

Flags after `--` go to the servers of the round benchmarks.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench.record import RESULTS, Record

_LIMIT_S = 570
_ARMS = ["dflash", "ddtree", *(f"ddtree-{rows - 1}" for rows in (64, 32, 16, 128, 256)), "plain"]


def stages(out: Path, server_flags: list[str]) -> dict[str, list[str]]:
    """By name, the arguments of `python -m`; the most informative first."""

    def tests(name: str, *selection: str) -> tuple[str, list[str]]:
        return name, ["pytest", "-q", f"--junit-xml={out / name}.xml", *selection]

    def bench(name: str, module: str, *arguments: str) -> tuple[str, list[str]]:
        return name, [f"bench.{module}", *arguments, "--out", f"{out / name}.json"]

    cuda_path = "tests/server/test_cuda_path.py"
    return dict(
        [
            tests("test-kernels", "tests/kernels", "--ignore=tests/kernels/test_compile.py"),
            *(
                tests(f"test-{backend}", cuda_path, "-k", backend)
                for backend in ("triton", "flashinfer", "fa3")
            ),
            bench("kernels-gdn", "kernels", "overhead", "gdn"),
            *(
                bench(f"kernels-{suite}", "kernels", suite)
                for suite in ("scoring", "attention", "accept", "build")
            ),
            *(
                bench(f"{model}-{arm}", "rounds", model, arm, *server_flags)
                for model, arms in (
                    ("qwen3.6-27b", [*_ARMS, "mtp-3", "mtp-7"]),
                    ("qwen3-8b", _ARMS),
                )
                for arm in arms
            ),
        ]
    )


def run_stage(arguments: list[str], log: Path, limit_s: float) -> str:
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], stdout=output, stderr=subprocess.STDOUT
        )
    try:
        return "passed" if process.wait(limit_s) == 0 else "failed"
    except subprocess.TimeoutExpired:
        # An interrupt unwinds the stage, which stops the servers that it started.
        process.send_signal(signal.SIGINT)
        try:
            process.wait(15)
        finally:
            process.kill()
        return "timed out"


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="names, or their beginnings (default: all)")
    parser.add_argument("--list", action="store_true", help="print the stages and stop")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu")
    options = parser.parse_args(sys.argv[1:split])
    out = options.out.resolve()
    known = stages(out, sys.argv[split + 1 :])
    if unknown := [wanted for wanted in options.stages if not any(name.startswith(wanted) for name in known)]:
        parser.error(f"no stage begins with {unknown[0]!r}; see --list")
    chosen = {
        name: arguments for name, arguments in known.items() if name.startswith(tuple(options.stages or [""]))
    }
    if options.list:
        print(*chosen, sep="\n")
        return
    if not torch.cuda.is_available():
        parser.error("these stages need an NVIDIA GPU")

    out.mkdir(parents=True, exist_ok=True)
    os.chdir(Path(__file__).parent.parent)
    record = Record(out / f"stages-{time.strftime('%H%M%S')}.json")
    for name, arguments in chosen.items():
        started, log = time.monotonic(), out / f"{name}.log"
        outcome = run_stage(arguments, log, _LIMIT_S)
        print(*log.read_text(errors="replace").splitlines()[-25:], sep="\n")
        record.add(stage=name, outcome=outcome, seconds=round(time.monotonic() - started))
    sys.exit(any(row["outcome"] != "passed" for row in record.rows))


if __name__ == "__main__":
    main()
