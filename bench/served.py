"""Tokens per round (tau), tok/s and time to the first token over HTTP, on SmolLM2 and the public sets.

`tau_unlooped` leaves out the answers that fall into a loop, which copying predicts too easily.
"""

import argparse
import statistics
import time
from pathlib import Path

from bench.arms import serve_arm
from bench.public import file_edits, questions
from bench.record import RESULTS, Record
from sglang_ddtree.ab.measure import ask_all
from sglang_ddtree.client import Answer, Client
from sglang_ddtree.demo_model import DRAFTER, TARGET, chat_prompts, download_target
from sglang_ddtree.server import device
from sglang_ddtree.server_flags import ARMS

_NEW_TOKENS, _LOOP = 160, 16
_SETS = ("gsm8k", "humaneval", "mt_bench")


def loops(tokens: list[int]) -> bool:
    """Whether a quarter of the answer continues stretches of _LOOP tokens that it already has."""
    stretches = [tuple(tokens[start : start + _LOOP]) for start in range(len(tokens) - _LOOP + 1)]
    return len(stretches) - len(set(stretches)) > len(tokens) / 4


def _tau(answers: list[Answer]) -> float:
    decoded = sum(len(answer.tokens) - 1 for answer in answers)  # a first token comes from prefill
    return round(decoded / (sum(answer.rounds for answer in answers) or decoded or 1), 3)


def measure(
    client: Client, prompts: list[list[int]], concurrency: int = 1, temperature: float = 0
) -> dict[str, float]:
    client.flush_cache()
    started = time.perf_counter()
    answers = list(ask_all(client, prompts, concurrency, temperature=temperature, max_new_tokens=_NEW_TOKENS))
    seconds, unlooped = (
        time.perf_counter() - started,
        [answer for answer in answers if not loops(answer.tokens)],
    )
    return {
        "tau": _tau(answers),
        "tau_unlooped": _tau(unlooped),
        "looped": len(answers) - len(unlooped),
        "tok_s": round(sum(len(answer.tokens) for answer in answers) / seconds, 1),
        "first_token_ms": round(1e3 * statistics.mean(answer.first_s for answer in answers), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False
    )
    parser.add_argument("prompts", type=Path, help="the folder of public sets; see bench/public.py")
    parser.add_argument("--arms", nargs="+", default=["plain", "ngram", "dflash", "ddtree"], help=ARMS)
    parser.add_argument("--drafter", type=Path, default=DRAFTER)
    parser.add_argument("--sets", nargs="+", default=_SETS, choices=[*_SETS, "edits", "mix"])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth prompt")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1])
    parser.add_argument("--temperature", type=float, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, default=RESULTS / f"served-{device()}.json")
    options, flags = parser.parse_known_args()
    target, texts = download_target(), questions(options.prompts)
    texts |= {"mix": [text for turn in zip(*texts.values(), strict=False) for text in turn]}
    texts |= {"edits": file_edits(options.prompts)}
    sets = {name: chat_prompts(target, texts[name][:: options.every]) for name in options.sets}
    record = Record(
        options.out, target=TARGET, new_tokens=_NEW_TOKENS, prompts={k: len(v) for k, v in sets.items()}
    )
    for arm in options.arms:
        with serve_arm(arm, target, options.drafter, flags) as client:
            measure(client, chat_prompts(target, ["Say a few words about rivers."]))
            for temperature in options.temperature:
                for concurrency in options.concurrency:
                    for name, prompts in sets.items():
                        load = prompts[: 2 * concurrency + 4] if name == "mix" else prompts
                        figures = measure(client, load, concurrency, temperature)
                        record.add(
                            arm=arm, prompts=name, concurrency=concurrency, temperature=temperature, **figures
                        )


if __name__ == "__main__":
    main()
