"""One A/B test on a tiny hybrid, which also holds the stock algorithms to account on the CPU platform."""

import json
import re
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from sglang_ddtree import cli
from tests.support.serving import SCRIPT, child_env, shortfall

PROMPTS = ["abcdefg" * 20, "k", "hgfedcba"]


@pytest.fixture(scope="module")
def trial(tmp_path_factory, tiny, speculators):
    """Its drafter comes from `prepare`. One arm cannot start, and the last is interrupted."""
    folder, (target, model) = tmp_path_factory.mktemp("ab"), tiny("hybrid")
    cli.main(["prepare", str(speculators), "--target", str(target), "--out", f"{folder}/<i>drafter"])
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in PROMPTS))
    options = "--arms mtp ddtree-600 dflash ngram ddtree-15 plain --mtp-steps 3 --concurrency 1 2 --repeats 2"
    options += " --max-tokens 60 --temperature 1 --prompts prompts.jsonl --out out --drafter <i>drafter"
    usual = f"--model-path {target} --dtype float32 --api-key secret --log-level error --port 1"
    process = subprocess.Popen(
        [SCRIPT, "ab", *options.split(), "--", *usual.split()],
        cwd=folder, env=child_env() | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE, text=True,
    )  # fmt: skip
    while process.poll() is None and not (folder / "out/plain.log").exists():
        time.sleep(0.2)
    time.sleep(1)
    servers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    printed = process.communicate(timeout=60)[0]
    results = json.loads((folder / "out/results.json").read_text())
    return SimpleNamespace(**locals(), arms={arm["name"]: arm for arm in results["arms"]})


@pytest.mark.parametrize("name", ["mtp-3", "dflash", "ngram", "ddtree-15"])
def test_an_arm_speculates_and_gives_the_targets_tokens(trial, name):
    arm = trial.arms[name]
    assert [(run["concurrency"], len(run["requests"])) for run in arm["runs"]] == [(1, 3)] * 2 + [(2, 4)] * 2
    assert arm["margin"] == 0
    prompts = [[2 + "abcdefghijklmn".index(letter) for letter in text] for text in PROMPTS]
    assert all(
        any(shortfall(trial.model, p, answer) == 0 for p in prompts) for answer in arm["greedy_answers"]
    )
    rows = [row for row in trial.results["summary"]["rows"] if row["arm"] == name]
    assert all(row["baseline"] == "mtp-3" and row["low"] <= row["high"] for row in rows)
    assert max(row["tau"] for row in rows) > 1


def test_a_failed_arm_has_its_cause_and_an_interrupt_leaves_results_and_no_server(trial):
    assert "the budget is '600'" in trial.arms["ddtree-600"]["error"]
    assert trial.process.returncode == 130
    assert trial.servers and not any(server.is_running() for server in trial.servers)
    assert trial.results["format"] == 1
    assert trial.results["summary"]["verdict"] in trial.printed
    assert "plain: Not finished." in trial.printed


def test_the_report_stands_alone_and_holds_no_markup_or_key_of_the_users(trial):
    page = (trial.folder / "out/report.html").read_text()
    assert "&lt;i&gt;drafter" in page
    assert not re.search("<i>|secret|src=|href=|url\\(", page + json.dumps(trial.results).replace("<i>", ""))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_every_bar(trial, tmp_path):
    probe = "<script>document.title = [...document.querySelectorAll('rect')]"
    probe += ".filter(bar => bar.getBoundingClientRect().width > 0).length + ' bars'</script>"
    (tmp_path / "page.html").write_text((trial.folder / "out/report.html").read_text() + probe)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update"
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        tmp_path / "page.html",
    ]
    assert "<title>32 bars" in subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
