"""Writes the target's answers and hidden states to a folder, one file a batch. A rerun resumes."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bench.drafter.questions import training_questions
from sglang_ddtree.demo_model import chat_prompts, download_target
from sglang_ddtree.drafters.transcripts import Transcript, transcribe
from sglang_ddtree.server import device

READ_LAYERS = (1, 14, 27)
_BATCH, _LONGEST_PROMPT, _NEW_TOKENS = 128, 180, 160


def _grouped_attention(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """In a decode step a group's heads become rows, which spares a copy of the cache for each head."""
    bs, _, rows, dim = queries.shape
    if rows > 1:
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)
    grouped = queries.reshape(bs, keys.shape[1], -1, dim)
    outputs = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, mask)
    return outputs.reshape(bs, 1, -1, dim), None


def load_target() -> Any:
    AttentionInterface.register("grouped", _grouped_attention)
    AttentionMaskInterface.register("grouped", sdpa_mask)
    model: Any = AutoModelForCausalLM.from_pretrained(
        download_target(), dtype=torch.bfloat16, attn_implementation="grouped"
    )
    return model.requires_grad_(False).to(device())


def load_transcripts(folder: Path) -> list[Transcript]:
    """Their hidden states are those of READ_LAYERS, then of the last layer."""
    batches = (torch.load(path, mmap=True) for path in sorted(folder.glob("*.pt")))
    return [Transcript(*fields) for batch in batches for fields in batch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="the folder of public sets; see bench/public.py")
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=1200, help="questions of each kind")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    prompts = chat_prompts(download_target(), training_questions(options.prompts, options.count))
    prompts = sorted((prompt for prompt in prompts if len(prompt) <= _LONGEST_PROMPT), key=len)
    batches = [prompts[start : start + _BATCH] for start in range(0, len(prompts), _BATCH)]
    random.Random(0).shuffle(batches)
    model = load_target()
    layers = [*READ_LAYERS, model.config.num_hidden_layers - 1]
    for index, batch in enumerate(tqdm(batches, unit="batch")):
        if not (path := options.out / f"{index:04}.pt").exists():
            transcripts = transcribe(model, batch, layers, _NEW_TOKENS)
            torch.save([tuple(transcript) for transcript in transcripts], path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)


if __name__ == "__main__":
    main()
