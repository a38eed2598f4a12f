"""The target's own answers, with the hidden states that a drafter reads. Runs on Transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence


class Transcript(NamedTuple):
    """tokens int64 [S + 1], the prompt and then the answer; hidden [S, layers, H]."""

    tokens: torch.Tensor
    prompt_len: int
    hidden: torch.Tensor


@torch.no_grad()
def transcribe(
    model: Any, prompts: Sequence[list[int]], layers: Sequence[int], new_tokens: int, temperature: float = 0
) -> list[Transcript]:
    """Answer `prompts` as one batch, keeping the outputs of `layers` from the same passes."""
    inputs = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    padded, visible = (
        pad_sequence(rows, batch_first=True, padding_side="left")
        for rows in (inputs, [torch.ones_like(prompt) for prompt in inputs])
    )
    outputs: dict[Any, list[torch.Tensor]] = {model.get_decoder().layers[layer]: [] for layer in layers}

    def keep(layer: Any, _inputs: Any, output: Any) -> None:
        outputs[layer].append((output[0] if isinstance(output, tuple) else output).to(model.device))

    hooks = [layer.register_forward_hook(keep) for layer in outputs]
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 20} if temperature else {}
    tokens = model.generate(
        padded,
        attention_mask=visible,
        max_new_tokens=new_tokens,
        **{"do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0} | sampling,
    )
    for hook in hooks:
        hook.remove()

    hidden = torch.stack([torch.cat(passes, 1) for passes in outputs.values()], 2)
    width, ends = padded.shape[1], model.generation_config.eos_token_id
    ended = torch.isin(tokens[:, width:], tokens.new_tensor([] if ends is None else ends))
    ended[:, -1] = True
    transcripts = []
    for row, last in enumerate((width + ended.int().argmax(1)).tolist()):
        first = width - len(prompts[row])
        own = tokens[row, first : last + 1].clone(), len(prompts[row]), hidden[row, first:last].clone()
        transcripts.append(Transcript(*own))
    return transcripts
