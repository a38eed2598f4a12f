"""Tokens per round (tau) and tok/s over HTTP: SmolLM2, the demo drafter, one greedy request at a time.

PROMPTS holds the public sets as published: gsm8k/test.jsonl (openai/grade-school-math),
humaneval/HumanEval.jsonl.gz (openai/human-eval) and mt_bench/question.jsonl (lm-sys/FastChat).
"""

import argparse
import time
from pathlib import Path

from bench.arms import NAMES, post, serve_arm
from bench.public import questions
from bench.record import RESULTS, Record, device
from sglang_ddtree.demo_model import DRAFTER, TARGET, chat_prompts, download_target

_NEW_TOKENS = 160


def measure(url: str, prompts: list[list[int]]) -> dict[str, float]:
    sampling = {"temperature": 0, "max_new_tokens": _NEW_TOKENS}
    started = time.perf_counter()
    infos = [post(f"{url}/generate", input_ids=p, sampling_params=sampling)["meta_info"] for p in prompts]
    seconds, tokens = (
        time.perf_counter() - started,
        sum(info["completion_tokens"] for info in infos),
    )
    decoded = tokens - len(infos)  # a first token comes from prefill
    rounds = sum(info.get("spec_verify_ct", 0) for info in infos) or decoded
    return {
        "tau": round(decoded / rounds, 3),
        "tok_s": round(tokens / seconds, 1),
        "tokens": tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, metavar="PROMPTS")
    parser.add_argument(
        "--arms",
        nargs="+",
        default=["plain", "dflash", "ddtree-15", "ddtree-31"],
        help=NAMES,
    )
    parser.add_argument("--out", type=Path, default=RESULTS / f"served-{device()}.json")
    options = parser.parse_args()
    target = download_target()
    sets = {name: chat_prompts(target, texts) for name, texts in questions(options.prompts).items()}
    record = Record(
        options.out,
        target=TARGET,
        new_tokens=_NEW_TOKENS,
        prompts={k: len(v) for k, v in sets.items()},
    )
    for arm in options.arms:
        with serve_arm(arm, target, DRAFTER, []) as url:
            measure(url, chat_prompts(target, ["Say a few words about rivers."]))
            for name, prompts in sets.items():
                record.add(arm=arm, prompts=name, **measure(url, prompts))


if __name__ == "__main__":
    main()
