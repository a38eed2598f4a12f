"""What each request feature adds to a round: SmolLM2, the demo drafter, one request at a time."""

import argparse
import time
from pathlib import Path
from typing import Any

from bench.arms import serve_arm
from bench.record import RESULTS, Record, quantiles
from sglang_ddtree.demo_model import DRAFTER, TARGET, chat_prompts, download_target
from sglang_ddtree.server import device

_TOKENS, _REPEATS = 96, 5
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
    with serve_arm("ddtree-15", target, DRAFTER, []) as client:

        def generate(name: str) -> dict:
            logprobs = {"return_logprob": True, "top_logprobs_num": 5} if "logprobs" in name else {}
            sampling = free | _FEATURES[name]
            return client.generate(input_ids=prompt, sampling_params=sampling, **logprobs)["meta_info"]

        def ms_per_round(name: str) -> float:
            started = time.perf_counter()
            info = generate(name)
            return (time.perf_counter() - started) * 1e3 / info["spec_verify_ct"]

        for name in _FEATURES:
            generate(name)  # warms the prefix and the grammar
        # Interleaved, so that the machine's drift falls on every feature alike.
        times = [{name: ms_per_round(name) for name in _FEATURES} for _ in range(_REPEATS)]
        for name in _FEATURES:
            record.add(feature=name, ms_per_round=quantiles([repeat[name] for repeat in times]))


if __name__ == "__main__":
    main()
