"""The ways that users reach SGLang, behind one signature: ask these questions at once, and wait."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench.arms import arm_flags, serve_arm
from sglang_ddtree.client import Client
from sglang_ddtree.server import loopback_env


class Question(NamedTuple):
    """A user's message, and the same in the model's chat template."""

    message: str
    text: str


class Usage(NamedTuple):
    """`rounds` is 0 without speculation."""

    tokens: int
    rounds: int


class Interface(NamedTuple):
    """`ask` takes questions, SGLang's sampling parameters and a count of top logprobs."""

    ask: Callable[[list[Question], dict[str, Any], int], list[Usage]]
    flush_cache: Callable[[], Any]


def _native(texts: list[str], sampling: dict[str, Any], logprobs: int) -> dict[str, Any]:
    return dict(text=texts, sampling_params=sampling, return_logprob=logprobs > 0, top_logprobs_num=logprobs)


def _native_usage(answer: dict[str, Any]) -> Usage:
    return Usage(answer["meta_info"]["completion_tokens"], answer["meta_info"].get("spec_verify_ct", 0))


def _openai(client: Client, path: str, sampling: dict[str, Any], **body: Any) -> Usage:
    names = {"max_new_tokens": "max_tokens", "sampling_seed": "seed"}
    body |= {names.get(name, name): value for name, value in sampling.items()}
    answer = client.request(path, body | {"model": "default", "return_spec_tokens_details": True}).json()
    details = (answer.get("sglext") or {}).get("spec_tokens_details") or {}
    return Usage(answer["usage"]["completion_tokens"], details.get("spec_verify_ct", 0))


def _generate(client: Client, question: Question, sampling: dict[str, Any], logprobs: int) -> Usage:
    return _native_usage(client.generate(**_native([question.text], sampling, logprobs))[0])


def _completions(client: Client, question: Question, sampling: dict[str, Any], logprobs: int) -> Usage:
    return _openai(client, "/v1/completions", sampling, prompt=question.text, logprobs=logprobs or None)


def _chat(client: Client, question: Question, sampling: dict[str, Any], logprobs: int) -> Usage:
    messages = [{"role": "user", "content": question.message}]
    wanted = {"logprobs": True, "top_logprobs": logprobs} if logprobs else {}
    return _openai(client, "/v1/chat/completions", sampling, messages=messages, **wanted)


ENDPOINTS = {"generate": _generate, "completions": _completions, "chat": _chat}


@contextlib.contextmanager
def endpoints(arm: str, target: Path, drafter: Path, flags: list[str]) -> Iterator[dict[str, Interface]]:
    """A server's endpoints. Each question is a request of its own."""
    with serve_arm(arm, target, drafter, flags) as client:

        def through(send: Callable[..., Usage]) -> Interface:
            def ask(questions: list[Question], sampling: dict[str, Any], logprobs: int) -> list[Usage]:
                with ThreadPoolExecutor(len(questions)) as pool:
                    return list(pool.map(lambda own: send(client, own, sampling, logprobs), questions))

            return Interface(ask, client.flush_cache)

        yield {name: through(send) for name, send in ENDPOINTS.items()}


@contextlib.contextmanager
def engine(arm: str, target: Path, drafter: Path, flags: list[str]) -> Iterator[dict[str, Interface]]:
    """`sglang.Engine`, in this process, which can hold only one in its life."""
    import sglang
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    with tempfile.TemporaryDirectory() as rendezvous:
        os.environ.update(loopback_env(rendezvous))
        words = arm_flags(arm, target, drafter, [*flags, "--log-level", "error"])
        with sglang.Engine(server_args=prepare_server_args(words)) as running:

            def ask(questions: list[Question], sampling: dict[str, Any], logprobs: int) -> list[Usage]:
                body = _native([question.text for question in questions], sampling, logprobs)
                return list(map(_native_usage, running.generate(body.pop("text"), **body)))

            def flush_cache() -> None:
                while not running.flush_cache().success:  # the scheduler may still be a round ahead
                    time.sleep(0.05)

            yield {"engine": Interface(ask, flush_cache)}
