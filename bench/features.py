"""What each request feature adds to a round, and whether a neighbour in its batch still speculates.

SmolLM2 with the demo drafter. Each feature runs alone, and then beside one free greedy request.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from bench.arms import post, serve_arm
from bench.record import RESULTS, Record, device
from sglang_ddtree.demo import DRAFTER, TARGET, chat_prompts, download_target

_TOKENS, _REPEATS = 96, 3
_FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "top-k and top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.95},
    "seed": {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "sampling_seed": 1},
    "penalties": {"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.02},
    "logit bias": {"logit_bias": {"100": 1.0}},
    "stop string": {"stop": ["never said"]},
    "regex": {"regex": r"[A-Za-z0-9 .,:=+*/$\n-]{2000}"},
    "top 5 logprobs": {},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / f"features-{device()}.json")
    options = parser.parse_args()
    target = download_target()
    (prompt,) = chat_prompts(
        target, ["A box holds 12 eggs. Ana buys 4 boxes and uses 19 eggs. How many are left?"]
    )
    free = {"temperature": 0, "max_new_tokens": _TOKENS, "ignore_eos": True}
    record = Record(options.out, target=TARGET, tokens=_TOKENS, repeats=_REPEATS)
    with serve_arm("ddtree", target, DRAFTER, []) as url:

        def generate(name: str, *neighbours: dict) -> list[dict]:
            logprobs = [5 * ("logprobs" in name), *[0] * len(neighbours)]
            answers = post(
                f"{url}/generate",
                input_ids=[prompt] * len(logprobs),
                sampling_params=[free | _FEATURES[name], *neighbours],
                return_logprob=list(map(bool, logprobs)),
                top_logprobs_num=logprobs,
            )
            return [answer["meta_info"] for answer in answers]

        def ms_per_round(name: str) -> float:
            started = time.perf_counter()
            (info,) = generate(name)
            return (time.perf_counter() - started) * 1e3 / info["spec_verify_ct"]

        for name in _FEATURES:
            _, neighbour = generate(name, free)  # also warms the prefix and the grammar
            ms = statistics.median(ms_per_round(name) for _ in range(_REPEATS))
            tau = (_TOKENS - 1) / neighbour["spec_verify_ct"]
            record.add(feature=name, ms_per_round=round(ms, 1), neighbour_tau=round(tau, 2))


if __name__ == "__main__":
    main()
