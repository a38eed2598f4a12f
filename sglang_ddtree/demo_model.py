"""The small model that the demo, the tests and the benchmarks serve, and its packaged drafter."""

from pathlib import Path

from sglang_ddtree.errors import UserError
from sglang_ddtree.prompts import as_chat, encode, load_tokenizer

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = Path(__file__).with_name("demo_drafter")


def download_target() -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(TARGET, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        raise UserError(f"{TARGET} could not be downloaded ({error})", "Check the connection") from error


def chat_prompts(target: str, questions: list[str]) -> list[list[int]]:
    return encode(load_tokenizer(target), list(map(as_chat, questions)))
