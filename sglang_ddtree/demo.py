"""Serves a small model under DDTREE, streams one answer and reports its speed."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sglang_ddtree.server import ServerFailedError, local_session, serve
from sglang_ddtree.settings import BUDGET_VARIABLE, read_budget

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = Path(__file__).with_name("demo_drafter")
_QUESTION = "A baker makes 48 rolls. She sells half in the morning and 15 at noon. How many are left?"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("demo", help=__doc__, description=__doc__)
    parser.add_argument("prompt", nargs="?", default=_QUESTION, help="what to ask the model")
    parser.add_argument("--budget", help="drafted nodes in each tree (default: auto)")
    parser.add_argument("--max-tokens", type=_positive, default=200, help="the longest answer (default: 200)")
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def download_target() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(TARGET, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def chat_prompts(target: str, questions: list[str]) -> list[list[int]]:
    from transformers import AutoTokenizer

    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer: Any = AutoTokenizer.from_pretrained(target)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]


def _run(options: argparse.Namespace) -> None:
    if options.budget is not None:
        os.environ[BUDGET_VARIABLE] = options.budget
    read_budget("cpu")  # a bad value is reported before anything slow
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
        f"Starting {TARGET} on {device} with {read_budget(device)} nodes a tree. Log: {log}",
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
        raise ServerFailedError(f"The server refused the request: {response.text}")
    for line in response.iter_lines():
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise ServerFailedError(f"The server refused the request: {event['error']['message']}")
            print(event["text"][shown:], end="", flush=True)
            shown, info = len(event["text"]), event["meta_info"]
    tokens, rounds = info["completion_tokens"], info.get("spec_verify_ct", 0)
    speed = tokens / (time.perf_counter() - started)
    # The first token comes from prefill, not from a round.
    per_round = f", {(tokens - 1) / rounds:.2f} tokens per round" if rounds else ""
    print(f"\n\n{tokens} tokens in {rounds} rounds{per_round}, {speed:.1f} tok/s")
