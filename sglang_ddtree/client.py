"""Requests to an SGLang server."""

import ipaddress
import json
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests

from sglang_ddtree.errors import UserError

API_KEY_VARIABLE = "SGLANG_API_KEY"
_TIMEOUTS_S = 10, 600  # to connect, and between two parts of an answer


class RequestFailedError(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, "See the server's log")


class Answer(NamedTuple):
    """`rounds` is 0 without speculation; the times count from the sending of the request."""

    tokens: list[int]
    rounds: int
    first_s: float
    last_s: float


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url, self.api_key = url.rstrip("/"), api_key or os.environ.get(API_KEY_VARIABLE)

    def request(self, path: str, body: Any = None, stream: bool = False) -> requests.Response:
        """A POST if there is a body."""
        session = requests.Session()
        session.trust_env = not _is_loopback(urlsplit(self.url).hostname or "")  # no proxy for loopback
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            response = session.request(
                "GET" if body is None else "POST", self.url + path,
                json=body, headers=headers, stream=stream, timeout=_TIMEOUTS_S,
            )  # fmt: skip
        except requests.RequestException as error:
            raise RequestFailedError(f"{self.url} did not answer ({type(error).__name__})") from error
        if response.status_code == requests.codes.unauthorized:
            raise UserError(f"{self.url} wants an API key", f"Put it in {API_KEY_VARIABLE}")
        if not response.ok:
            raise RequestFailedError(
                f"{self.url}{path} answered {response.status_code}: {response.text[:500]}"
            )
        return response

    def generate(self, **body: Any) -> Any:
        return self.request("/generate", body).json()

    def stream(self, **body: Any) -> Iterator[dict[str, Any]]:
        """The events of a streamed answer."""
        try:
            with self.request("/generate", body | {"stream": True}, stream=True) as response:
                for line in response.iter_lines(chunk_size=1 << 16):
                    if line == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                            raise RequestFailedError(
                                f"{self.url} refused a request: {event['error']['message']}"
                            )
                        yield event
        except requests.RequestException as error:
            raise RequestFailedError(f"{self.url} broke off an answer ({type(error).__name__})") from error
        raise RequestFailedError(f"{self.url} broke off an answer")

    def answer(self, prompt: list[int], sampling: dict[str, Any]) -> Answer:
        started, times, tokens = time.perf_counter(), [], list[int]()
        for event in self.stream(input_ids=prompt, sampling_params=sampling):
            times.append(time.perf_counter() - started)
            info, latest = event["meta_info"], event["output_ids"]
            # An event holds all tokens so far, or with incremental streaming only the new ones.
            tokens[info["completion_tokens"] - len(latest) :] = latest
        if not tokens or info["finish_reason"]["type"] == "abort":
            raise RequestFailedError(f"{self.url} aborted a request")
        return Answer(tokens, info.get("spec_verify_ct", 0), times[0], times[-1])

    def flush_cache(self) -> None:
        self.request("/flush_cache?timeout=60", {})
