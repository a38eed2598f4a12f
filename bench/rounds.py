"""The time of a round and of its stages in the real server, at a real model's shapes.

Weights are random, so this gives times and memory but no acceptance lengths. For MTP, the draft
head's pass over the accepted tokens counts under accept_commit_ms.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from bench.arms import NAMES, post, serve_arm
from bench.record import RESULTS, Record, quantiles
from bench.shapes import CONTEXT, MODELS, write_configs
from sglang_ddtree.server import local_session

# (batch, context)
_LOADS = [(1, 1024), (4, 1024), (16, 1024), (32, 1024), (1, 16384), (4, 16384), (1, 131072)]
_TOKENS = 64


def measure(url: str, log: Path, batch: int, context: int) -> dict:
    prompts = [random.choices(range(4, 500), k=context) for _ in range(batch)]
    sampling = {"temperature": 0, "max_new_tokens": _TOKENS, "ignore_eos": True}
    log.write_text("")
    post(f"{url}/generate", input_ids=prompts, sampling_params=sampling)
    local_session().post(f"{url}/flush_cache?timeout=60").raise_for_status()
    rounds = [row for line in log.read_text().splitlines() if (row := json.loads(line))["batch"] == batch]
    if not rounds:
        return {"skipped": "the server never ran these requests together"}
    stages = {name: quantiles([row[name] for row in rounds]) for name in rounds[0] if name.endswith("_ms")}
    return {**stages, "rounds": len(rounds), "peak_gib": rounds[-1]["peak_gib"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("arms", nargs="+", help=NAMES)
    parser.add_argument("--load", nargs=2, type=int, action="append", metavar=("BATCH", "CONTEXT"))
    parser.add_argument("--out", type=Path)
    options, extra = parser.parse_known_args()
    loads = options.load or _LOADS
    batches = sorted({batch for batch, _ in loads})
    flags = [
        *f"--load-format dummy --skip-tokenizer-init --context-length {CONTEXT}".split(),
        "--disable-radix-cache",
        *f"--max-running-requests {batches[-1]} --cuda-graph-backend-prefill disabled".split(),
        "--cuda-graph-bs-decode", *map(str, batches), *extra,
    ]  # fmt: skip
    record = Record(options.out or RESULTS / f"rounds-{options.model}.json", model=options.model, flags=flags)
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = write_configs(options.model, Path(folder))
        log = Path(folder) / "rounds.jsonl"
        env = os.environ | {"BENCH_ROUNDS": str(log)}
        for arm in options.arms:
            with serve_arm(arm, target, drafter, flags, env=env, launcher="bench.timed_server") as url:
                room = local_session().get(f"{url}/server_info").json()["max_total_num_tokens"]
                for batch, context in loads:
                    fits = batch * (context + 1024 + _TOKENS) < room
                    result = (
                        measure(url, log, batch, context)
                        if fits
                        else {"skipped": "the KV cache is too small"}
                    )
                    record.add(arm=arm, batch=batch, context=context, kv_cache_tokens=room, **result)


if __name__ == "__main__":
    main()
