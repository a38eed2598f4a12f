"""Serves a small model under DDTREE, streams one answer and reports its speed."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from sglang_ddtree.commands.options import positive
from sglang_ddtree.demo_model import DRAFTER, TARGET, chat_prompts, download_target
from sglang_ddtree.server import ServerFailedError, local_session, serve
from sglang_ddtree.settings import BUDGET, read_budget

_QUESTION = "A baker makes 48 rolls. She sells half in the morning and 15 at noon. How many are left?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=_QUESTION, help="what to ask the model")
    parser.add_argument("--budget", help="drafted nodes in each tree (default: auto)")
    parser.add_argument("--max-tokens", type=positive, default=200, help="the longest answer (default: 200)")


def run(options: argparse.Namespace) -> None:
    if options.budget is not None:
        os.environ[BUDGET.variable] = options.budget
    read_budget()  # a bad value is reported before anything slow
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        target = download_target()
    except OSError as error:
        sys.exit(f"{TARGET} could not be downloaded: {error}")
    (prompt,) = chat_prompts(target, [options.prompt])
    flags = ["--model-path", target, "--device", device, "--max-running-requests", "1"]
    flags += ["--speculative-algorithm", "DDTREE", "--speculative-draft-model-path", str(DRAFTER)]
    log = Path(tempfile.mkdtemp(prefix="sglang-ddtree-")) / "server.log"
    print(
        f"Starting {TARGET} on {device}. Log: {log}",
        flush=True,
    )
    with serve(flags, log) as url:
        print(f"\n> {options.prompt}\n", flush=True)
        _stream(url, prompt, options.max_tokens)


def _stream(url: str, prompt: list[int], max_tokens: int) -> None:
    sampling = {"temperature": 0, "max_new_tokens": max_tokens}
    started, shown = time.perf_counter(), 0
    response = local_session().post(
        f"{url}/generate",
        json={"input_ids": prompt, "sampling_params": sampling, "stream": True},
        stream=True,
    )
    if not response.ok:
        raise ServerFailedError(f"the server refused the request ({response.text})", "Shorten it")
    for line in response.iter_lines():
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise ServerFailedError(
                    f"the server refused the request ({event['error']['message']})", "Shorten it"
                )
            print(event["text"][shown:], end="", flush=True)
            shown, info = len(event["text"]), event["meta_info"]
    tokens, rounds = info["completion_tokens"], info.get("spec_verify_ct", 0)
    speed = tokens / (time.perf_counter() - started)
    # The first token comes from prefill, not from a round.
    per_round = f", {(tokens - 1) / rounds:.2f} tokens per round" if rounds else ""
    print(f"\n\n{tokens} tokens in {rounds} rounds{per_round}, {speed:.1f} tok/s")
