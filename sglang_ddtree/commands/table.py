"""Builds an n-gram table of the target's text, from a running server or from saved outputs."""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sglang_ddtree import prompts, settings
from sglang_ddtree.commands.options import positive
from sglang_ddtree.errors import UserError

_TEXT_KEYS = "output", "completion", "response", "text"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT", help="the safetensors file to write")
    parser.add_argument("--target", required=True, help="the model whose tokenizer it is for")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--outputs", type=Path, nargs="+", metavar="FILE", help="saved answers or chats")
    source.add_argument("--url", help="a server to ask")
    asking = parser.add_argument_group("with --url")
    asking.add_argument("--prompts", nargs="+", default=[prompts.BUILT_IN], help="files or names of sets")
    asking.add_argument("--max-tokens", type=positive, default=1024, metavar="N", help="default: 1024")
    asking.add_argument("--concurrency", type=positive, default=16, metavar="N", help="default: 16")


def _answers_in(record: Any, place: str) -> list[str]:
    if isinstance(record, str):
        return [record]
    if isinstance(record, dict):
        if texts := [record[key] for key in _TEXT_KEYS if isinstance(record.get(key), str)]:
            return texts[:1]
        if isinstance(choices := record.get("choices"), list) and all(isinstance(c, dict) for c in choices):
            record = [c.get("message") or {"role": "assistant", "content": c.get("text")} for c in choices]
    turns = [turn for turn in prompts.chat_of(record, place) if turn["role"] == "assistant"]
    return [
        text
        for turn in turns
        for key in ("reasoning_content", "content")
        if isinstance(text := turn.get(key), str)
    ]


def _ask(options: argparse.Namespace, tokenizer: Any) -> Iterator[list[int]]:
    from sglang_ddtree.client import Client
    from sglang_ddtree.terminal import progress_bars

    questions = prompts.encode(tokenizer, [chat for name in options.prompts for chat in prompts.load(name)])
    client, sampling = Client(options.url), {"temperature": 0.7, "max_new_tokens": options.max_tokens}
    pool = ThreadPoolExecutor(options.concurrency)
    try:
        with progress_bars() as bars:
            answers = pool.map(
                lambda ids: client.generate(input_ids=ids, sampling_params=sampling), questions
            )
            yield from (
                answer["output_ids"] for answer in bars.track(answers, len(questions), description="Asking")
            )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run(options: argparse.Namespace) -> None:
    if options.out.exists() or not options.out.parent.is_dir():
        raise UserError(f"{options.out} is not a new file in a folder that exists", "Name another")
    records = (pair for path in options.outputs or () for pair in prompts.read_records(path))
    saved = [text for place, record in records for text in _answers_in(record, place) if text]
    if options.outputs and not saved:
        raise UserError(
            "the files hold no answer", f"Give assistant turns, or one of {', '.join(_TEXT_KEYS)}"
        )
    from sglang_ddtree import table

    tokenizer = prompts.load_tokenizer(options.target)
    texts = (
        tokenizer(saved, add_special_tokens=False)["input_ids"] if saved else list(_ask(options, tokenizer))
    )
    table.write(options.out, entries := table.build(texts), tokenizer)
    print(
        f"Wrote {options.out}: {int(entries.count_nonzero()):,} n-grams "
        f"from {sum(map(len, texts)):,} tokens. Pass it as {settings.TABLE.flag}."
    )
