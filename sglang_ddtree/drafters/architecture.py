"""A drafter's architecture, from its tensors' shapes alone."""

import math
from typing import NamedTuple

from sglang_ddtree.drafters.checkpoint import Checkpoint, Shapes
from sglang_ddtree.errors import UserError

# Some layouts keep these: the target's embeddings, and a head with its maps to the whole vocabulary.
VOCABULARY_TENSORS = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")
_ATTENTION = "layers.0.self_attn."
_WHOLE = "Use a whole, unquantized DFlash checkpoint"


class Architecture(NamedTuple):
    """`captured` is the number of target layers that it reads. The fields after it are 0 if absent."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    captured: int
    attention_bias: bool = False
    conv_taps: int = 0
    conv_group: int = 0
    selector_rank: int = 0
    vocab: int = 0

    def shapes(self) -> Shapes:
        """Every tensor that such a drafter has."""
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: Shapes = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.q_norm.weight": (self.head_dim,),
            "self_attn.k_norm.weight": (self.head_dim,),
            "mlp.gate_proj.weight": (self.intermediate, hidden),
            "mlp.up_proj.weight": (self.intermediate, hidden),
            "mlp.down_proj.weight": (hidden, self.intermediate),
        }
        for name, rows in {"q": queries, "k": keys, "v": keys, "o": hidden}.items():
            layer[f"self_attn.{name}_proj.weight"] = (rows, queries if name == "o" else hidden)
            if self.attention_bias:
                layer[f"self_attn.{name}_proj.bias"] = (rows,)
        for name in ("attention_conv", "mlp_conv") if self.conv_taps else ():
            layer[f"{name}.base_kernel"] = (2, self.conv_taps, hidden)
            layer[f"{name}.kernel_projection.weight"] = (
                2 * self.conv_taps * hidden // self.conv_group,
                hidden,
            )
        shapes = {f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        shapes["fc.weight"] = (hidden, self.captured * hidden)
        shapes["hidden_norm.weight"] = shapes["norm.weight"] = (hidden,)
        if self.selector_rank:
            shapes["candidate_selector.hidden_projection.weight"] = (self.selector_rank, hidden)
            for name in ("predecessor", "successor"):
                shapes[f"candidate_selector.{name}_codebook"] = (self.vocab, self.selector_rank)
        return shapes

    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def config(self) -> dict[str, int]:
        """These fields by their names in a config, at its top or in its `dflash_config`."""
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "intermediate_size": self.intermediate,
            "attention_bias": self.attention_bias,
            "conv_kernel_size": self.conv_taps,
            "conv_group_size": self.conv_group,
            "selector_rank": self.selector_rank,
        }


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _refuse_other_models(checkpoint: Checkpoint) -> None:
    names = checkpoint.shapes
    if "fc.weight" in names and "hidden_norm.weight" in names:
        return
    if "fc.weight" not in names and any(
        name.endswith(("embed_tokens.weight", "wte.weight")) for name in names
    ):
        raise UserError(
            f"{checkpoint.name} is a full model, not a DFlash drafter",
            "A model goes after --target; pass the drafter that was trained for it",
        )
    # EAGLE-3 norms the hidden states inside its layer, and EAGLE-1 has no final norm.
    if any(name.startswith("midlayer.") or name.endswith(".hidden_norm.weight") for name in names) or (
        "fc.weight" in names and "norm.weight" not in names
    ):
        raise UserError(
            f"{checkpoint.name} is an EAGLE head, not a DFlash drafter",
            "Serve it with SGLang's EAGLE or EAGLE3, or pass a DFlash drafter",
        )


def _infer(checkpoint: Checkpoint) -> Architecture:
    shapes = checkpoint.shapes

    def size(name: str, axis: int = 0) -> int:
        if name not in shapes:
            raise UserError(f"{checkpoint.name} lacks the tensor {name}", _WHOLE)
        if len(shapes[name]) <= axis or not shapes[name][axis]:
            raise UserError(f"the tensor {name} has the shape {list(shapes[name])}", _WHOLE)
        return shapes[name][axis]

    hidden, head_dim = size("fc.weight"), size(_ATTENTION + "q_norm.weight")
    found = Architecture(
        layers=len({name.split(".")[1] for name in shapes if name.startswith("layers.")}),
        hidden=hidden,
        heads=size(_ATTENTION + "q_proj.weight") // head_dim,
        kv_heads=size(_ATTENTION + "k_proj.weight") // head_dim,
        head_dim=head_dim,
        intermediate=size("layers.0.mlp.gate_proj.weight"),
        captured=size("fc.weight", 1) // hidden,
        attention_bias=_ATTENTION + "q_proj.bias" in shapes,
        vocab=next((size(name) for name in ("t2d", "embed_tokens.weight") if name in shapes), 0),
    )
    if (kernel := "layers.0.attention_conv.base_kernel") in shapes:
        taps, rows = size(kernel, 1), size("layers.0.attention_conv.kernel_projection.weight")
        found = found._replace(conv_taps=taps, conv_group=max(1, 2 * taps * hidden // rows))
    if (codebook := "candidate_selector.successor_codebook") in shapes:
        found = found._replace(selector_rank=size(codebook, 1), vocab=size(codebook))
    return found


def read_architecture(checkpoint: Checkpoint, allow_extra: bool = False) -> Architecture:
    """Raises `UserError` unless the tensors are exactly those of a DFlash or DFlash2 drafter."""
    _refuse_other_models(checkpoint)
    found, shapes = _infer(checkpoint), checkpoint.shapes
    expected = found.shapes()
    if missing := sorted(expected.keys() - shapes.keys()):
        raise UserError(f"{checkpoint.name} lacks the tensor {_some(missing)}", _WHOLE)
    if (extra := sorted(shapes.keys() - {*expected, *VOCABULARY_TENSORS})) and not allow_extra:
        raise UserError(f"{checkpoint.name} has the tensor {_some(extra)}, which DFlash does not", _WHOLE)
    for name, shape in expected.items():
        if shapes[name] != shape:
            raise UserError(f"the tensor {name} is {list(shapes[name])}, not {list(shape)}", _WHOLE)
    return found
