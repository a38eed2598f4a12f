"""The small model that the demo, the tests and the benchmarks serve, and its packaged drafter."""

from pathlib import Path

from sglang_ddtree.prompts import as_chat, encode

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = Path(__file__).with_name("demo_drafter")


def download_target() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(TARGET, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def chat_prompts(target: str, questions: list[str]) -> list[list[int]]:
    from transformers import AutoTokenizer

    return encode(AutoTokenizer.from_pretrained(target), list(map(as_chat, questions)))
