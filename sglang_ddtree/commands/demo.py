"""Serves a small model under DDTREE, streams one answer and reports its speed."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from sglang_ddtree import prompts, settings
from sglang_ddtree.commands import traced_server
from sglang_ddtree.commands.options import positive
from sglang_ddtree.demo_model import DRAFTER, TARGET, download_target
from sglang_ddtree.errors import UserError

_QUESTION = "A baker makes 48 rolls. She sells half in the morning and 15 at noon. How many are left?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=_QUESTION, help="what to ask the model")
    parser.add_argument("--budget", help="drafted nodes in each tree (default: auto)")
    parser.add_argument("--max-tokens", type=positive, default=200, help="the longest answer (default: 200)")
    parser.add_argument(
        "--draw", type=Path, metavar="FILE.svg", help="draw a round's tree and its accepted path"
    )


def run(options: argparse.Namespace) -> None:
    if options.budget is not None:
        os.environ[settings.BUDGET.variable] = options.budget
    settings.check_all()  # bad values are reported before anything slow
    if options.draw and (options.draw.is_dir() or not options.draw.parent.is_dir()):
        raise UserError(f"{options.draw} cannot be written", "Name a file in a folder that exists")
    from sglang_ddtree.client import Client
    from sglang_ddtree.server import device, serve

    tokenizer = prompts.load_tokenizer(target := download_target())
    (prompt,) = prompts.encode(tokenizer, [prompts.as_chat(options.prompt)])
    flags = ["--model-path", target, "--device", device(), "--max-running-requests", "1"]
    flags += ["--speculative-algorithm", "DDTREE", "--speculative-draft-model-path", str(DRAFTER)]
    folder = Path(tempfile.mkdtemp(prefix="sglang-ddtree-"))
    log, trace = folder / "server.log", folder / "rounds.jsonl"
    print(f"Starting {TARGET} on {device()}. Log: {log}", flush=True)
    launcher = traced_server.__name__ if options.draw else "sglang.launch_server"
    with serve(flags, log, os.environ | {traced_server.TRACE: str(trace)}, launcher=launcher) as url:
        trace.write_text("")
        print(f"\n> {options.prompt}\n", flush=True)
        sampling = {"temperature": 0, "max_new_tokens": options.max_tokens}
        rounds = _show_answer(Client(url).stream(input_ids=prompt, sampling_params=sampling))
    if options.draw:
        _draw(options.draw, [json.loads(line) for line in trace.read_text().splitlines()[:rounds]], tokenizer)


def _show_answer(events: Any) -> int:
    """Returns the number of rounds."""
    started, shown = time.perf_counter(), 0
    for event in events:
        print(event["text"][shown:], end="", flush=True)
        shown, info = len(event["text"]), event["meta_info"]
    tokens, rounds = info["completion_tokens"], info.get("spec_verify_ct", 0)
    speed = tokens / (time.perf_counter() - started)
    # The first token comes from prefill, not from a round.
    per_round = f", {(tokens - 1) / rounds:.2f} tokens per round" if rounds else ""
    print(f"\n\n{tokens} tokens in {rounds} rounds{per_round}, {speed:.1f} tok/s")
    return rounds


def _draw(path: Path, rounds: list[dict[str, Any]], tokenizer: Any) -> None:
    from sglang_ddtree.picture import draw

    if not rounds:
        raise UserError("the answer took no round, so there is no tree to draw", "Raise --max-tokens")

    def won_by_branching(seen: dict[str, Any]) -> int:
        forks = [
            i
            for i, node in enumerate(seen["path"])
            if i and seen["parents"].index(seen["parents"][node]) != node
        ]
        return len(seen["path"]) - forks[0] if forks else 0

    path.write_text(draw(max(rounds, key=won_by_branching), tokenizer.decode), encoding="utf-8")
    print(f"Drew the round that gained most from its branches in {path}.")
