"""A DFlash drafter in plain PyTorch, for many blocks of a text at once. Serving uses SGLang's.

A is the number of blocks drafted in each text, and S the length of its context.
"""

from collections.abc import Mapping

import torch
from torch.nn import functional

from sglang_ddtree.drafters.layouts import Settings


class Drafter:
    def __init__(self, weights: Mapping[str, torch.Tensor], settings: Settings, eps: float = 1e-6) -> None:
        """`weights` go by their names in a checkpoint."""
        self.weights, self.settings, self.eps = weights, settings, eps

    def __call__(
        self, features: torch.Tensor, anchors: torch.Tensor, tokens: torch.Tensor, embeddings: torch.Tensor
    ) -> torch.Tensor:
        """What the head turns into each block's logits, [bs, A, F - 1, H].

        features [bs, S, captured * H]; anchors int64 [bs, A], positions in tokens [bs, S + 1];
        embeddings [V, H].
        """
        blocks = anchors.new_full((*anchors.shape, self.settings.block), self.settings.mask_token)
        blocks[..., 0] = tokens.gather(1, anchors)
        x = embeddings[blocks].float()
        context = self.norm("hidden_norm", self.linear("fc", features))
        layer = 0
        while f"layers.{layer}.input_layernorm.weight" in self.weights:
            at = f"layers.{layer}."
            y, kernel = self.open(at + "attention_conv.", self.norm(at + "input_layernorm", x))
            x = x + _convolve(self.attend(layer, y, context, anchors), kernel)
            y, kernel = self.open(at + "mlp_conv.", self.norm(at + "post_attention_layernorm", x))
            y = functional.silu(self.linear(at + "mlp.gate_proj", y)) * self.linear(at + "mlp.up_proj", y)
            x = x + _convolve(self.linear(at + "mlp.down_proj", y), kernel)
            layer += 1
        return self.norm("norm", x[:, :, 1:])

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight = self.weights[name + ".weight"]
        return functional.linear(x.to(weight.dtype), weight, self.weights.get(name + ".bias"))

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight = self.weights[name + ".weight"]
        return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, self.eps)

    def open(self, at: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """DFlash2 convolves a sublayer's input, and its output with the kernel that this returns."""
        if (base := self.weights.get(at + "base_kernel")) is None:
            return x, None
        groups = self.linear(at + "kernel_projection", x).unflatten(-1, (*base.shape[:2], -1))
        kernels = base + groups.repeat_interleave(x.shape[-1] // groups.shape[-1], -1)
        return _convolve(x, kernels[..., 0, :, :]), kernels[..., 1, :, :]

    def attend(
        self, layer: int, x: torch.Tensor, context: torch.Tensor, anchors: torch.Tensor
    ) -> torch.Tensor:
        """Each block of x [bs, A, F, H] sees itself and the context before its anchor."""
        at, (bs, count, block, _) = f"layers.{layer}.self_attn.", x.shape
        dim = len(self.weights[at + "q_norm.weight"])
        rows = torch.arange(count * block, device=x.device)
        starts = anchors.repeat_interleave(block, 1)
        before = torch.arange(context.shape[1], device=x.device).expand(bs, -1)
        own = starts + rows % block
        every = torch.cat([before, own], 1)

        visible = torch.cat(
            [
                before[:, None] < starts[..., None],
                (rows[:, None] // block == rows // block).expand(bs, -1, -1),
            ],
            -1,
        )
        sliding, distances = layer in self.settings.sliding_layers, own[..., None] - every[:, None]
        if sliding:
            visible &= distances.abs() < self.settings.window
        if sliding if self.settings.causal is None else self.settings.causal:
            visible &= distances >= 0

        both = torch.cat([context, x.flatten(1, 2)], 1)
        q, k, v = (
            self.linear(f"{at}{name}_proj", inputs).unflatten(-1, (-1, dim))
            for name, inputs in (("q", x.flatten(1, 2)), ("k", both), ("v", both))
        )
        q, k = self.rotate(self.norm(at + "q_norm", q), own), self.rotate(self.norm(at + "k_norm", k), every)
        q, k, v = q.to(v.dtype).transpose(1, 2), k.to(v.dtype).transpose(1, 2), v.transpose(1, 2)
        outputs = functional.scaled_dot_product_attention(q, k, v, visible[:, None], enable_gqa=True)
        return self.linear(at + "o_proj", outputs.transpose(1, 2).reshape(bs, count, block, -1))

    def rotate(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """RoPE on heads [bs, rows, heads, D] at positions [bs, rows]."""
        first, second = heads.chunk(2, -1)
        steps = torch.arange(first.shape[-1], device=heads.device) / first.shape[-1]
        angles = positions[..., None, None] * self.settings.rope_base**-steps
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _convolve(x: torch.Tensor, kernel: torch.Tensor | None) -> torch.Tensor:
    """A causal filter along each block of x [bs, A, F, H]; kernel [bs, A, F, taps, H]."""
    if kernel is None:
        return x
    delayed = [functional.pad(x, (0, 0, tap, -tap)) for tap in range(kernel.shape[-2])]
    return (torch.stack(delayed, -2) * kernel).sum(-2)
