"""Trains the demo drafter on the answers that `generate` wrote."""

import argparse
import math
import random
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

from bench.drafter.generate import READ_LAYERS, load_target, load_transcripts
from sglang_ddtree.drafters.architecture import Architecture
from sglang_ddtree.drafters.layouts import Settings, flattened, write_config
from sglang_ddtree.drafters.model import Drafter
from sglang_ddtree.drafters.transcripts import Transcript
from sglang_ddtree.drafters.weights import write_folder

# In bf16 this is just under 13 MB.
ARCHITECTURE = Architecture(
    layers=2, hidden=576, heads=9, kv_heads=3, head_dim=64, intermediate=1024, captured=len(READ_LAYERS)
)
SETTINGS = Settings(READ_LAYERS, mask_token=16, block=8, rope_base=1e5, sliding_layers=(), window=1)
_TEXTS, _ANCHORS = 20, 24  # in a step
_COMMON, _SAMPLED = 2000, 3072  # tokens always in the softmax, and in all
_WARM_UP, _TEACHER_TEMPERATURE, _TEACHER_TOKENS = 30, 0.5, 4


class Objective:
    """Cross-entropy against the target's sharpened predictions, with early positions counting most."""

    def __init__(self, texts: list[Transcript]) -> None:
        target = load_target()
        self.config, self.embeddings = target.config.to_dict(), target.get_input_embeddings().weight
        self.head, self.final_norm = target.get_output_embeddings().weight, target.get_decoder().norm
        self.device = self.head.device
        answers = torch.cat([text.tokens[text.prompt_len :] for text in texts])
        self.common = answers.bincount(minlength=len(self.head)).topk(_COMMON).indices.to(self.device)
        # Late layers are a hundred times larger than early ones, so `fc` learns on scaled inputs.
        sample = torch.cat([text.hidden[text.prompt_len :, :-1].flatten(1) for text in texts[::20]])
        self.scale = sample.float().square().mean(0).rsqrt().bfloat16().to(self.device)
        self.emphasis = torch.exp(-torch.arange(SETTINGS.block - 1, device=self.device) / 4)

    def _vocabulary(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A sampled softmax: the head's rows, and a bias by which random ones stand for all the rest."""
        kept = torch.cat([self.common, tokens.flatten()]).unique()
        rest = torch.ones(len(self.head), device=self.device).index_fill(0, kept, 0)
        drawn = rest.multinomial(max(256, _SAMPLED - len(kept)))
        bias = self.head.new_zeros(len(kept) + len(drawn))
        bias[len(kept) :] = math.log(rest.sum() / len(drawn))
        return self.head[torch.cat([kept, drawn])], bias

    def __call__(self, drafter: Drafter, texts: list[Transcript]) -> torch.Tensor:
        tokens = pad_sequence([text.tokens for text in texts], batch_first=True).to(self.device)
        hidden = pad_sequence([text.hidden for text in texts], batch_first=True).to(self.device)
        anchors = torch.stack([torch.randint(t.prompt_len, len(t.hidden), (_ANCHORS,)) for t in texts])
        anchors, lens = anchors.to(self.device), tokens.new_tensor([len(text.hidden) for text in texts])
        head, bias = self._vocabulary(tokens)

        # The target's row at a position predicts the token after it.
        rows = (anchors[..., None] + torch.arange(SETTINGS.block - 1, device=self.device)).flatten(1)
        real = rows < lens[:, None]
        last = hidden[torch.arange(len(texts))[:, None], rows * real, -1]
        best, choices = (self.final_norm(last) @ head.T).topk(_TEACHER_TOKENS)
        teacher = (best.float() / _TEACHER_TEMPERATURE).softmax(-1)

        with torch.autocast(self.device.type, torch.bfloat16):
            outputs = drafter(hidden[:, :, :-1].flatten(2) * self.scale, anchors, tokens, self.embeddings)
            logits = functional.linear(outputs.flatten(1, 2), head, bias)
        losses = -(logits.log_softmax(-1).gather(-1, choices) * teacher).sum(-1)
        weights = real * self.emphasis.repeat(_ANCHORS)
        return (losses * weights).sum() / weights.sum()


def initial_weights(start: Path | None, scale: torch.Tensor) -> dict[str, torch.Tensor]:
    if start:
        weights = {name: x.float() for name, x in load_file(start / "model.safetensors").items()}
        weights["fc.weight"] /= scale.cpu()
    else:
        weights = {
            name: torch.ones(shape) if len(shape) == 1 else torch.randn(shape) / math.sqrt(3 * shape[1])
            for name, shape in ARCHITECTURE.shapes().items()
        }
    return {name: x.to(scale.device).requires_grad_() for name, x in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="the folder that `generate` wrote")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rate", type=float, default=2.5e-3, help="the peak learning rate")
    parser.add_argument("--start", type=Path, help="a drafter to continue from (default: random weights)")
    options = parser.parse_args()
    torch.manual_seed(0)
    draw = random.Random(0)
    texts = [text for text in load_transcripts(options.texts) if len(text.hidden) > text.prompt_len + 8]
    objective = Objective(texts)
    weights = initial_weights(options.start, objective.scale)
    matrices, vectors = ([x for x in weights.values() if x.dim() == dim] for dim in (2, 1))
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw", ns_steps=4),
        torch.optim.AdamW(vectors, weight_decay=0),
    )
    for step in (bar := trange(options.steps)):
        loss = objective(Drafter(weights, SETTINGS), draw.sample(texts, _TEXTS))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        for optimizer in optimizers:
            share = min((step + 1) / _WARM_UP, 1 - step / options.steps)
            optimizer.param_groups[0]["lr"] = options.rate * share
            optimizer.step()
            optimizer.zero_grad()
        bar.set_postfix(loss=loss.item(), refresh=False)

    weights["fc.weight"] = weights["fc.weight"] * objective.scale
    final = {name: x.detach().bfloat16().cpu() for name, x in weights.items()}
    write_folder(options.out, final, write_config({}, ARCHITECTURE, SETTINGS, flattened(objective.config)))


if __name__ == "__main__":
    main()
