"""Mixed requests under load, with random aborts and a KV cache small enough to force retraction.

It fails if a finished greedy answer differs from its solo run, a request is lost, a slot does not
return, or the scheduler's memory grows. Exact equality needs `--dtype float32`.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.arms import scheduler_mib, serve_arm
from bench.record import RESULTS, Record
from bench.tiny_models import save_drafter, save_target
from sglang_ddtree.client import Client
from sglang_ddtree.server import device

_CONCURRENCY = 16
_MOST_GROWTH_MIB = 32
_KINDS: list[dict[str, Any]] = [
    {},
    {"logit_bias": {}},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"logit_bias": {"3": 2.0}, "min_new_tokens": 20},
    {"regex": "[a-f]{40}"},
    {"stop": ["ab", "e"]},
    {"temperature": 1.0, "top_k": 8, "top_p": 0.9},
    {"temperature": 0.7, "min_p": 0.1},
]


def make_requests(rng: random.Random, count: int) -> list[dict[str, Any]]:
    """Half of them share a prefix. Most have EOS (token 0) banned, so that they grow.

    With `ignore_eos` the scheduler would reserve their whole length, and never retract.
    """
    greedy = {"temperature": 0, "logit_bias": {"0": -100}}
    stems = [rng.choices(range(2, 12), k=80) for _ in range(4)]
    return [
        {
            "input_ids": rng.choice(stems) * (index % 2) + rng.choices(range(2, 12), k=rng.randint(1, 60)),
            "sampling_params": greedy | {"max_new_tokens": rng.randint(25, 140)} | rng.choice(_KINDS),
            "return_logprob": index % 5 == 0,
        }
        for index in range(count)
    ]


def stream(client: Client, request: dict[str, Any], abort_after: int | None) -> dict[str, Any]:
    """The last event of a streamed request, which is aborted after that many events."""
    for count, event in enumerate(client.stream(**request)):
        if count == abort_after:
            client.request("/abort_request", {"rid": event["meta_info"]["id"]})
    return event


def soak(client: Client, total: int) -> dict[str, Any]:
    rng = random.Random(0)
    requests = make_requests(rng, 200)
    solo = {
        index: client.generate(**request)["output_ids"]
        for index, request in enumerate(requests)
        if request["sampling_params"]["temperature"] == 0
    }
    plan = [
        (rng.randrange(len(requests)), rng.randrange(10) if rng.random() < 0.1 else None)
        for _ in range(total)
    ]
    counts = dict.fromkeys(("finished", "aborted", "lost", "compared", "different", "retractions"), 0)
    memory = []
    with ThreadPoolExecutor(_CONCURRENCY) as pool:
        answers = pool.map(lambda step: stream(client, requests[step[0]], step[1]), plan)
        for done, ((index, abort_after), answer) in enumerate(zip(plan, answers, strict=True), 1):
            info = answer.get("meta_info", {})
            ending = (info.get("finish_reason") or {}).get("type")
            aborted = ending == "abort" and abort_after is not None
            finished = ending in ("stop", "length")
            counts["finished" if finished else "aborted" if aborted else "lost"] += 1
            counts["retractions"] += info.get("num_retractions", 0)
            if finished and index in solo:
                counts["compared"] += 1
                counts["different"] += answer["output_ids"] != solo[index]
            if done % (total // 4) == 0:
                memory.append(round(scheduler_mib(), 1))
    # When it falls idle the scheduler counts its KV and state slots, and dies if one is missing.
    time.sleep(2)
    client.generate(**requests[0])
    return counts | {"scheduler_mib_by_quarter": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument(
        "--model", nargs=2, metavar=("TARGET", "DRAFTER"), help="default: a tiny dense and a tiny hybrid one"
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--out", type=Path, default=RESULTS / f"soak-{device()}.json")
    options, extra = parser.parse_known_args()
    flags = "--dtype float32 --max-total-tokens 1280 --schedule-conservativeness 0.1"
    flags += " --chunked-prefill-size 128"
    record = Record(
        options.out,
        requests=options.requests,
        concurrency=_CONCURRENCY,
        flags=[*flags.split(), *extra],
    )
    env = os.environ | {
        "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
        # After a retraction the scheduler admits cautiously; this makes it forget at once.
        "SGLANG_NEW_TOKEN_RATIO_DECAY_STEPS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        models = {options.model[0]: options.model} if options.model else _tiny_models(Path(folder))
        for name, (target, drafter) in models.items():
            with serve_arm("ddtree", target, drafter, [*flags.split(), *extra], env=env) as client:
                result = soak(client, options.requests)
            memory = result["scheduler_mib_by_quarter"]
            faults = result["lost"] or result["different"] or memory[-1] - memory[0] > _MOST_GROWTH_MIB
            record.add(target=name, **result, passed=bool(result["retractions"] and not faults))
    sys.exit(not all(row["passed"] for row in record.rows))


def _tiny_models(folder: Path) -> dict[str, tuple[Path, Path]]:
    save_drafter(folder / "drafter")
    for kind in ("dense", "hybrid"):
        save_target(kind, folder / kind)
    return {kind: (folder / kind, folder / "drafter") for kind in ("dense", "hybrid")}


if __name__ == "__main__":
    main()
