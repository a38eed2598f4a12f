"""Records the target's answers, and a drafter's candidates at every position of them."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from bench.drafter.generate import load_target
from bench.drafter.questions import training_questions
from bench.public import file_edits, questions
from ddtree_kernels.candidates import top_candidates_torch
from sglang_ddtree.demo_model import DRAFTER, chat_prompts, download_target
from sglang_ddtree.drafters.layouts import Settings, read_settings
from sglang_ddtree.drafters.model import Drafter
from sglang_ddtree.drafters.transcripts import Transcript, transcribe

_CANDIDATES, _NEW_TOKENS, _ANCHORS_AT_ONCE = 64, 160, 16


class Recording(NamedTuple):
    """candidates int64 and logprobs fp32 [answer - 1, F - 1, K], drafted at each token of the answer."""

    prompt: list[int]
    answer: list[int]
    candidates: torch.Tensor
    logprobs: torch.Tensor


def load(path: Path) -> list[Recording]:
    return [Recording(*fields) for fields in torch.load(path)]


def draft(drafter: Drafter, target: Any, text: Transcript) -> Recording:
    anchors = torch.arange(text.prompt_len, len(text.hidden), device=text.hidden.device)
    embeddings, head = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    (outputs,) = drafter(text.hidden.flatten(1)[None], anchors[None], text.tokens[None], embeddings)
    found = [
        top_candidates_torch(x.flatten(0, 1) @ head.T, _CANDIDATES) for x in outputs.split(_ANCHORS_AT_ONCE)
    ]
    tokens, logprobs, _ = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
    shape, words = (*outputs.shape[:2], -1), text.tokens.tolist()
    return Recording(
        words[: text.prompt_len], words[text.prompt_len :], tokens.view(shape), logprobs.view(shape)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="the folder of public sets; see bench/public.py")
    parser.add_argument("out", type=Path)
    parser.add_argument("--drafter", type=Path, default=DRAFTER)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    target, config = load_target(), json.loads((options.drafter / "config.json").read_bytes())
    settings = Settings(**dict[str, Any](window=1) | read_settings(config))
    drafter = Drafter(load_file(options.drafter / "model.safetensors", str(target.device)), settings)
    reported = questions(options.prompts)
    workloads = [("tuning", training_questions(options.prompts, 24, seed=1), 0.0)]
    workloads += [(name, texts, 0.0) for name, texts in reported.items()]
    workloads += [("edits", file_edits(options.prompts), 0.0)]
    workloads += [("sampled", [text for texts in reported.values() for text in texts[::2]], 0.7)]
    for name, texts, temperature in workloads:
        if options.only and name not in options.only:
            continue
        prompts = chat_prompts(download_target(), texts)
        answers = transcribe(target, prompts, settings.layer_ids, _NEW_TOKENS, temperature)
        recordings = [draft(drafter, target, text) for text in answers if len(text.hidden) > text.prompt_len]
        torch.save([tuple(recording) for recording in recordings], options.out / f"{name}.pt")


if __name__ == "__main__":
    main()
