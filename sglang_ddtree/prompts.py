"""Prompts as chats, each a list of OpenAI-style messages: built in, public, or from a user's file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_ddtree.errors import UserError

Chat = list[dict[str, Any]]

BUILT_IN = "built-in"
_CODE = "Complete this Python function:\n```python\n{prompt}```"
# By name: the arguments of `datasets.load_dataset`, the split, and how a row is worded.
PUBLIC = {
    "gsm8k": (("openai/gsm8k", "main"), "test", "{question}"),
    "math500": (("HuggingFaceH4/MATH-500",), "test", "{problem}"),
    "humaneval": (("openai/openai_humaneval",), "test", _CODE),
    "mbpp": (("google-research-datasets/mbpp", "sanitized"), "test", "{prompt}"),
    "mt-bench": (("HuggingFaceH4/mt_bench_prompts",), "train", "{prompt[0]}"),
}
_SHAREGPT_ROLES = {
    "human": "user",
    "function_call": "assistant",
    "observation": "tool",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_LAYOUTS = 'Give each record as a string, or as an object with "messages", "conversations" or "prompt"'


def as_chat(question: str) -> Chat:
    return [{"role": "user", "content": question}]


def built_in() -> list[Chat]:
    """Maths, code, writing, explanation and extraction in turn, so that any first few are a mix."""
    return [as_chat(text) for text in json.loads(Path(__file__).with_name("prompts.json").read_bytes())]


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place: the items of a .json list, the lines of a .txt file, else JSON lines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text", "Save it as UTF-8") from error
    if path.suffix.lower() == ".json":
        items = _parse(text, str(path))
        if not isinstance(items, list):
            raise UserError(f"{path} does not hold a JSON list", "Put its records in one, or name it .jsonl")
        yield from ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            yield place, line if path.suffix.lower() == ".txt" else _parse(line, place)


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        remedy = "Name a JSON list .json, one JSON record a line .jsonl, and one plain prompt a line .txt"
        raise UserError(f"{place} is not valid JSON ({error})", remedy) from error


def _message(turn: Any, place: str) -> dict[str, Any]:
    if shared := isinstance(turn, dict) and "from" in turn:
        turn = {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
    if not isinstance(turn, dict) or (role := str(turn.get("role")).strip().lower()) not in _ROLES:
        raise UserError(f"{place} has a message without a role", f"Use one of {', '.join(_ROLES)}")
    content = turn.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{place} has a message that is not text", "Use prompts of text alone")
    if role == "user" and not content and not shared:  # published ShareGPT files have empty turns
        raise UserError(f"{place} has a question without content", "Fill it in, or remove the record")
    return turn | {"role": role, "content": content}


def chat_of(record: Any, place: str) -> Chat:
    """A whole conversation, with the assistant's turns."""
    if isinstance(record, dict):
        record = record["body"] if isinstance(record.get("body"), dict) else record  # an OpenAI batch
        keys = "messages", "conversations", "conversation", "prompt", "question", "text"
        record = next((record[key] for key in keys if key in record), None)
    if isinstance(record, str) and record.strip():
        return as_chat(record)
    if not isinstance(record, list):
        raise UserError(f"{place} holds no prompt", _LAYOUTS)
    return [_message(turn, place) for turn in record]


def _public(name: str) -> list[Chat]:
    from datasets import load_dataset

    source, split, wording = PUBLIC[name]
    try:
        return [as_chat(wording.format(**row)) for row in load_dataset(*source, split=split)]
    except OSError as error:
        raise UserError(f"{source[0]} could not be downloaded ({error})", "Pass a file of prompts") from error


def load(source: str) -> list[Chat]:
    """`source` is a file, BUILT_IN or a public set's name. Each chat ends where the model is to answer."""
    if not (path := Path(source)).is_file():
        if source not in (BUILT_IN, *PUBLIC):
            raise UserError(
                f"there is no file {source}", f"Pass a file, or one of {', '.join([BUILT_IN, *PUBLIC])}"
            )
        return built_in() if source == BUILT_IN else _public(source)
    chats = []
    for place, record in read_records(path):
        chat = chat_of(record, place)
        while chat and chat[-1]["role"] == "assistant":
            chat.pop()
        chats += [chat] if chat else []  # published ShareGPT files have conversations without a question
    if not chats:
        raise UserError(f"{source} holds no prompt", _LAYOUTS)
    return chats


def load_tokenizer(model: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code, revision=revision)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"the tokenizer of {model} cannot be loaded ({reason})", "Check the path or the id"
        ) from error


def encode(tokenizer: Any, chats: list[Chat]) -> list[list[int]]:
    from jinja2 import TemplateError

    if tokenizer.chat_template is None:
        return tokenizer(["\n\n".join(turn["content"] for turn in chat) for chat in chats])["input_ids"]
    try:
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    except TemplateError as error:
        raise UserError(
            f"the model's chat template rejects a prompt ({error})", "Correct its turns"
        ) from error
