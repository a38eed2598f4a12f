"""How well a drafter predicts its target's own text under given settings."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from sglang_ddtree.drafters.layouts import Settings
from sglang_ddtree.drafters.model import Drafter
from sglang_ddtree.drafters.transcripts import transcribe
from sglang_ddtree.drafters.weights import OWN_HEAD
from sglang_ddtree.errors import UserError
from sglang_ddtree.prompts import built_in, encode, load_tokenizer

_NEW_TOKENS, _ANCHORS, _GROUP = 96, 32, 5
_FLOOR = 1e-3  # added to a probability, as tokens that no setting predicts are only noise
_PREDICTED = 3  # tokens after each anchor; later ones add more noise than evidence


def load_target(name: str) -> tuple[Any, Any]:
    """The model, on the GPUs if there are any, and its tokenizer."""
    placement = "auto" if torch.cuda.is_available() else None
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, use_safetensors=True, device_map=placement, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"measuring needs the target's weights, and Transformers cannot load them ({error})",
            "Pass the whole model, in bf16 or FP8, as --target",
        ) from error
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise UserError("the target does not fit in free GPU memory", "Stop the server while measuring")
    return model.requires_grad_(False), load_tokenizer(name)


class Likelihood:
    """Runs the target once, and keeps every layer's output; after that only the drafter runs."""

    def __init__(self, model: Any, tokenizer: Any, weights: dict[str, torch.Tensor], eps: float) -> None:
        prompts = encode(tokenizer, built_in())
        texts = transcribe(model, prompts, range(len(model.get_decoder().layers)), _NEW_TOKENS)
        texts = [text for text in texts if len(text.hidden) >= text.prompt_len + _PREDICTED]
        if not texts:
            raise UserError("the target gave only empty answers", "Check that it is a chat model")
        device, self.eps = model.device, eps
        self.weights = {name: tensor.to(device, model.dtype) for name, tensor in weights.items()}
        self.embeddings = model.get_input_embeddings().weight.to(device)
        self.head = self.weights.get(OWN_HEAD, model.get_output_embeddings().weight).to(device)
        self.tokens = pad_sequence([text.tokens for text in texts], batch_first=True)
        self.hidden = pad_sequence([text.hidden for text in texts], batch_first=True)
        spread = [torch.linspace(text.prompt_len, len(text.hidden) - _PREDICTED, _ANCHORS) for text in texts]
        self.anchors = torch.stack(spread).long().to(device)
        ahead = self.anchors[..., None] + torch.arange(1, _PREDICTED + 1, device=device)
        self.truth = self.tokens.gather(1, ahead.flatten(1)).view_as(ahead)
        self.groups = [slice(first, first + _GROUP) for first in range(0, len(texts), _GROUP)]

    def _logits(self, settings: Settings, texts: slice) -> torch.Tensor:
        features = self.hidden[texts, :, list(settings.layer_ids)].flatten(2)
        drafter = Drafter(self.weights, settings, self.eps)
        outputs = drafter(features, self.anchors[texts], self.tokens[texts], self.embeddings)
        return outputs[:, :, :_PREDICTED].contiguous() @ self.head.T

    def __call__(self, settings: Settings, thorough: bool) -> torch.Tensor:
        """The mean log-probability of the next tokens at each anchor, of all texts or of the first few."""
        means = []
        for texts in self.groups if thorough else self.groups[:1]:
            # Text by text, so that fp32 logits stay in a CPU's cache.
            for logits, truth in zip(self._logits(settings, texts), self.truth[texts], strict=True):
                chances = logits.float().softmax(-1).gather(-1, truth[:, : logits.shape[1], None])
                means.append((chances + _FLOOR).log().mean((1, 2)))
        return torch.cat(means).cpu()

    def accuracy(self, settings: Settings) -> float:
        """How often the drafter's first choice is the target's next token."""
        firsts = torch.cat([self._logits(settings, texts)[:, :, 0].argmax(-1) for texts in self.groups])
        return float((firsts == self.truth[..., 0]).float().mean())
