"""The time of a round and of its stages in the real server, at a real model's shapes.

Weights are random, so this gives times and memory but no acceptance lengths, and a commit replays
about one token. For MTP, the draft head's pass over the accepted tokens counts under accept_commit_ms.
"""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.arms import serve_arm
from bench.record import RESULTS, Record, quantiles
from bench.shapes import CONTEXT, MODELS, write_configs
from sglang_ddtree.client import Client
from sglang_ddtree.server_flags import ARMS
from sglang_ddtree.settings import SELF_CHECK

# (batch, context)
_LOADS = [(1, 1024), (4, 1024), (16, 1024), (32, 1024), (1, 16384), (4, 16384), (1, 131072)]
_TOKENS = 64
_MOST_ROWS = 2048  # in a batch; beyond that, logits and saved inputs do not fit beside 27B weights
_FLAGS = (
    f"--load-format dummy --skip-tokenizer-init --context-length {CONTEXT} --disable-radix-cache "
    "--cuda-graph-backend-prefill disabled"
)


def measure(client: Client, log: Path, batch: int, context: int) -> dict:
    prompts = [random.choices(range(4, 500), k=context) for _ in range(batch)]
    sampling = {"temperature": 0, "max_new_tokens": _TOKENS, "ignore_eos": True}
    log.write_text("")
    client.generate(input_ids=prompts, sampling_params=sampling)
    client.flush_cache()
    rounds = [row for line in log.read_text().splitlines() if (row := json.loads(line))["batch"] == batch]
    if not rounds:
        return {"skipped": "the server never ran these requests together"}
    stages = {name: quantiles([row[name] for row in rounds]) for name in rounds[0] if name.endswith("_ms")}
    return {**stages, "rounds": len(rounds), "peak_gib": rounds[-1]["peak_gib"]}


def run_arm(arm: str, model: str, loads: list[tuple[int, int]], extra: list[str]) -> Iterator[dict]:
    name, _, size = arm.partition("-")
    rows = int(size) + 1 if name == "ddtree" and size.isdecimal() else 1
    loads = [(batch, context) for batch, context in loads if batch * rows <= _MOST_ROWS]
    batches = sorted({batch for batch, _ in loads})
    flags = [*_FLAGS.split(), f"--max-running-requests={batches[-1]}", "--cuda-graph-bs-decode"]
    flags += [*map(str, batches), *extra]
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = write_configs(model, Path(folder))
        log = Path(folder) / "rounds.jsonl"
        # The self-check says little about weights that make every logit the same.
        env = os.environ | {"BENCH_ROUNDS": str(log), SELF_CHECK.variable: "off"}
        with serve_arm(arm, target, drafter, flags, env=env, launcher="bench.timed_server") as client:
            room = client.request("/server_info").json()["max_total_num_tokens"]
            for batch, context in loads:
                row = dict(arm=arm, batch=batch, context=context, kv_cache_tokens=room)
                if batch * (context + 2 * rows + 2 * _TOKENS) < room:
                    yield row | measure(client, log, batch, context)
                else:
                    yield row | {"skipped": "the KV cache is too small"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("arms", nargs="+", help=ARMS)
    parser.add_argument("--load", nargs=2, type=int, action="append", metavar=("BATCH", "CONTEXT"))
    parser.add_argument("--out", type=Path)
    options, extra = parser.parse_known_args()
    out = options.out or RESULTS / f"rounds-{options.model}.json"
    record = Record(out, model=options.model, flags=[*_FLAGS.split(), *extra])
    for arm in options.arms:
        for row in run_arm(arm, options.model, options.load or _LOADS, extra):
            record.add(**row)


if __name__ == "__main__":
    main()
