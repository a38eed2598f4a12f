"""One arm's measurements. SGLang's own benchmark client returns neither tokens nor a request's rounds."""

import itertools
import time
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from sglang_ddtree.ab.results import Arm, Run
from sglang_ddtree.client import Answer, Client

_CHECKED, _WARM_UP_TOKENS = 8, 48


class Workload(NamedTuple):
    prompts: list[list[int]]
    warm_up: list[int]
    concurrencies: list[int]
    prompts_in_run: int
    repeats: int
    max_tokens: int
    temperature: float

    def prompts_at(self, concurrency: int) -> list[list[int]]:
        count = max(min(self.prompts_in_run, len(self.prompts)), 2 * concurrency)
        return list(itertools.islice(itertools.cycle(self.prompts), count))

    def requests(self) -> int:
        return self.repeats * sum(len(self.prompts_at(concurrency)) for concurrency in self.concurrencies)


def ask_all(
    client: Client, prompts: list[list[int]], concurrency: int, **sampling: float
) -> Iterator[Answer]:
    """A new request starts whenever one ends. These threads do not hold up an interrupt."""
    with ThreadPool(concurrency) as pool:
        yield from pool.imap(lambda prompt: client.answer(prompt, sampling), prompts)


def margin_of(client: Client, prompt: list[int], answer: list[int]) -> float:
    """Rounding makes a greedy answer differ from a prefill's choice only at near ties; a fault does not."""
    info = client.generate(
        input_ids=prompt + answer,
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=len(prompt) - 1,
        top_logprobs_num=1,
    )["meta_info"]
    taken, best = (info[key][-len(answer) :] for key in ("input_token_logprobs", "input_top_logprobs"))
    return max(top[0][0] - own[0] for own, top in zip(taken, best, strict=True))


def measure(client: Client, work: Workload, arm: Arm, advance: Callable[[], None]) -> None:
    """Fills `arm` as it goes, so that an interrupt keeps the finished runs."""
    sampling = {"temperature": work.temperature, "max_new_tokens": work.max_tokens}
    for concurrency in work.concurrencies:
        short = sampling | {"max_new_tokens": min(work.max_tokens, _WARM_UP_TOKENS)}
        list(ask_all(client, [work.warm_up] * concurrency, concurrency, **short))
        for _ in range(work.repeats):
            client.flush_cache()
            started, answers = time.perf_counter(), []
            for answer in ask_all(client, work.prompts_at(concurrency), concurrency, **sampling):
                answers.append(answer)
                advance()
            timings = [
                (len(answer.tokens), answer.rounds, answer.first_s, answer.last_s) for answer in answers
            ]
            arm.runs.append(Run(concurrency, time.perf_counter() - started, timings))

    checked = work.prompts_at(concurrency)[:_CHECKED]
    if work.temperature:
        answers = list(ask_all(client, checked, concurrency, **sampling | {"temperature": 0}))
    arm.greedy_answers = [answer.tokens for answer in answers[:_CHECKED]]
    client.flush_cache()
    arm.in_fp32 = client.request("/server_info").json().get("dtype") in ("float", "float32")
    arm.margin = max(margin_of(client, *pair) for pair in zip(checked, arm.greedy_answers, strict=True))
