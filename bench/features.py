"""Every request feature through every interface, with short and long prompts and under load.

The dense model is SmolLM2 with the packaged drafter. The hybrid is a tiny random one, whose times are
nearly all overhead. Each start also gives a row with its seconds and memory.
"""

import argparse
import itertools
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench import interfaces, public, tiny_models
from bench.arms import scheduler_mib
from bench.interfaces import Interface, Question
from bench.record import RESULTS, Record
from sglang_ddtree.demo_model import DRAFTER, download_target
from sglang_ddtree.prompts import as_chat, load_tokenizer
from sglang_ddtree.server import device
from sglang_ddtree.server_flags import ARMS

_TOKENS = 64
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
_FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": _SAMPLED,
    "grammar": {"regex": r"[A-Za-z0-9 .,:=+*/$\n-]{2000}"},  # too long to end
    "logprobs": {},
    "seed": _SAMPLED | {"sampling_seed": 1},
    "penalties": {"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.02},
    "bias": {"logit_bias": {"5": 1.0}},
    "stop": {"stop": ["never said"]},
}


class Load(NamedTuple):
    """`size` questions, `at_once` at a time, each after `padding` others; the first `features` run."""

    size: int
    at_once: int
    padding: int
    features: int


_LOADS = {
    "short": Load(3, 1, 0, len(_FEATURES)),
    "long": Load(2, 1, 9, 4),
    "4": Load(4, 4, 0, 1),
    "32": Load(32, 32, 0, 4),
}


def prepare(model: str, prompts: Path, folder: Path) -> tuple[Path, Path, list[str]]:
    """The target, its drafter and questions for it."""
    if model == "dense":
        turns = zip(*public.questions(prompts).values(), strict=False)
        return Path(download_target()), DRAFTER, [text for turn in turns for text in turn]
    tiny_models.save_target(model, folder / "target")
    tiny_models.save_drafter(folder / "drafter", head_dim=64)
    (folder / "target/chat_template.jinja").write_text("{{ messages[0].content }}")
    letters, draw = tiny_models.ALPHABET[2:], random.Random(0)
    return folder / "target", folder / "drafter", ["".join(draw.choices(letters, k=40)) for _ in range(32)]


def measure(interface: Interface, questions: list[Question], at_once: int, feature: str) -> dict[str, float]:
    """Prefill is in `tok_s` and not in `ms_per_round`, which is each request's."""
    logprobs = 5 * (feature == "logprobs")

    def timed(tokens: int, batches: list[list[Question]]) -> tuple[float, list[interfaces.Usage]]:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True} | _FEATURES[feature]
        interface.flush_cache()
        started = time.perf_counter()
        usages = [usage for batch in batches for usage in interface.ask(batch, sampling, logprobs)]
        return time.perf_counter() - started, usages

    batches = [questions[start : start + at_once] for start in range(0, len(questions), at_once)]
    (prefill_s, _), (seconds, usages) = timed(1, batches), timed(_TOKENS, batches)
    decoded = sum(usage.tokens - 1 for usage in usages)
    rounds = sum(usage.rounds for usage in usages) or decoded
    return {
        "tok_s": round(sum(usage.tokens for usage in usages) / seconds, 1),
        "tau": round(decoded / rounds, 2),
        "ms_per_round": round(1e3 * (seconds - prefill_s) * at_once / rounds, 1),
        "first_token_ms": round(1e3 * prefill_s / len(batches), 1),
    }


def run(start: Callable, arm: str, options: argparse.Namespace, flags: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        target, drafter, texts = prepare(options.model, options.prompts, Path(folder))
        template, started = load_tokenizer(str(target)).apply_chat_template, time.perf_counter()

        def question(index: int, padding: int) -> Question:
            message = "\n\n".join(texts[index - back] for back in range(padding, -1, -1))
            return Question(message, template(as_chat(message), tokenize=False, add_generation_prompt=True))

        with start(arm, target, drafter, flags) as running:
            rows = [dict(interface=start.__name__, start_s=round(time.perf_counter() - started, 1))]
            for sampling in _FEATURES.values():  # compiles the grammar, and whatever else a feature needs
                next(iter(running.values())).ask([question(0, 0)], sampling | {"max_new_tokens": 8}, 1)
            for load_name, name in itertools.product(options.loads, running):
                load = _LOADS[load_name]
                questions = [question(index, load.padding) for index in range(load.size)]
                for feature in list(_FEATURES)[: load.features] if name in options.interfaces else ():
                    figures = measure(running[name], questions, load.at_once, feature)
                    rows.append(dict(interface=name, load=load_name, feature=feature, **figures))
            rows[0]["scheduler_mib"] = round(scheduler_mib())
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("prompts", type=Path, help="the folder of public sets; see bench/public.py")
    parser.add_argument("--model", choices=["dense", "hybrid"], default="dense")
    parser.add_argument("--arms", nargs="+", default=["ddtree", "dflash"], help=ARMS)
    every = [*interfaces.ENDPOINTS, "engine"]
    parser.add_argument("--interfaces", nargs="+", default=every, choices=every)
    parser.add_argument("--loads", nargs="+", default=list(_LOADS), choices=_LOADS)
    parser.add_argument("--out", type=Path)
    options, flags = parser.parse_known_args()
    out = options.out or RESULTS / f"features-{options.model}-{device()}.json"
    record = Record(out, model=options.model, tokens=_TOKENS, flags=flags)
    starts = {
        interfaces.engine if name == "engine" else interfaces.endpoints: 0 for name in options.interfaces
    }
    for start, arm in itertools.product(starts, options.arms):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            for row in fresh.submit(run, start, arm, options, flags).result():
                record.add(arm=arm, **row)


if __name__ == "__main__":
    main()
