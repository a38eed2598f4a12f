"""Tiny random targets and drafters, for the tests and the soak.

With 16 tokens a tree holds most first tokens, so a random drafter has side branches accepted.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from sglang_ddtree.drafters.architecture import Architecture

ALPHABET = ["<eos>", "<mask>", *"abcdefghijklmn"]
EOS, MASK, VOCAB = 0, 1, len(ALPHABET)
CONTEXT = 512

_COMMON: dict[str, Any] = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=4,
    num_attention_heads=4, num_key_value_heads=2, head_dim=64, max_position_embeddings=CONTEXT,
    initializer_range=0.15, eos_token_id=EOS, bos_token_id=None, tie_word_embeddings=False,
)  # fmt: skip
_HYBRID: dict[str, Any] = dict(
    layer_types=["linear_attention", "full_attention"] * 2, full_attention_interval=2,
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=32,
    mtp_num_hidden_layers=1,
)  # fmt: skip
_EXPERTS = dict(
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=32,
)
TARGETS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", dict(rope_parameters=dict(rope_type="default", rope_theta=30.0))),
    "hybrid": ("qwen3_5_text", _HYBRID),
    "moe": ("qwen3_5_moe_text", _HYBRID | _EXPERTS),
}
# Laid out as Qwen3.6 is: a vision tower, and M-RoPE in the text model.
IMAGE_TOKENS = {
    "<|vision_start|>": 12,
    "<|image_pad|>": 13,
    "<|vision_end|>": 14,
    "<|video_pad|>": 15,
}
_VISION: dict[str, Any] = dict(
    text_config=_COMMON | _HYBRID | dict(rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25,
        mrope_interleaved=True, mrope_section=[3, 3, 2],
    )),
    vision_config=dict(
        depth=1, hidden_size=64, intermediate_size=64, num_heads=1, out_hidden_size=64,
        num_position_embeddings=64, deepstack_visual_indexes=[],
    ),
    vision_start_token_id=12, image_token_id=13, vision_end_token_id=14, video_token_id=15,
    tie_word_embeddings=False,
)  # fmt: skip


def save_target(kind: str, folder: Path) -> Any:
    """Returns the Transformers model."""
    torch.manual_seed(0)
    if kind == "vision":
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model("qwen3_5", **_VISION))
    else:
        model_type, settings = TARGETS[kind]
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON, **settings))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(-3)  # a slow decay, so that a wrong state shows for long
        if name.endswith("q_norm.weight"):
            parameter += 2.5  # sharp attention and loud embeddings keep greedy output from looping
        if name.endswith("embed_tokens.weight"):
            parameter *= 25
    model.eval().save_pretrained(folder)
    if kind == "hybrid":
        save_file(_with_mtp_head(model.state_dict()), folder / "model.safetensors", {"format": "pt"})

    special = list(IMAGE_TOKENS) if kind == "vision" else []
    words = ALPHABET[: VOCAB - len(special)] + special
    tokenizer = Tokenizer(models.WordLevel({text: i for i, text in enumerate(words)}, "<mask>"))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    if kind == "vision":
        images = dict(
            size=dict(shortest_edge=1024, longest_edge=65536), patch_size=16, temporal_patch_size=2,
            merge_size=2, image_mean=[0.5] * 3, image_std=[0.5] * 3, processor_class="Qwen3VLProcessor",
        )  # fmt: skip
        for name, class_key in (
            ("preprocessor_config", {"image_processor_type": "Qwen2VLImageProcessor"}),
            ("video_preprocessor_config", {"video_processor_type": "Qwen3VLVideoProcessor"}),
        ):
            (folder / f"{name}.json").write_text(json.dumps(images | class_key))
    return model


def _with_mtp_head(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The head is a copy of the last layer, which mostly passes the hidden state on."""
    head = {
        name.replace("model.layers.3.", "mtp.layers.0."): weight.clone()
        for name, weight in weights.items()
        if name.startswith("model.layers.3.")
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head |= {f"mtp.{name}.weight": torch.zeros(64) for name in norms}
    return weights | head | {"mtp.fc.weight": torch.cat([torch.eye(64), torch.eye(64)], 1)}


def save_drafter(folder: Path, head_dim: int = 16, selector: bool = False, **overrides: Any) -> None:
    """In z-lab's format, with one sliding-window layer and one full one; DFlash2 if it has a selector."""
    torch.manual_seed(1)
    found = Architecture(2, 64, 4, 2, head_dim, 128, 2)
    config: dict[str, Any] = _COMMON | dict(
        architectures=["DFlashDraftModel"], model_type="qwen3", num_hidden_layers=2, head_dim=head_dim,
        layer_types=["sliding_attention", "full_attention"], use_sliding_window=True, sliding_window=8,
        rope_theta=1e4, rms_norm_eps=1e-6, hidden_act="silu", attention_bias=False, dtype="float32",
        block_size=6, num_target_layers=4, dflash_config=dict(mask_token_id=MASK, target_layer_ids=[0, 2]),
    ) | overrides  # fmt: skip
    if selector:
        found = found._replace(conv_taps=2, conv_group=16, selector_rank=8, vocab=VOCAB)
        config["architectures"] = ["DFlash2DraftModel"]
        config["dflash_config"] |= dict(
            conv_kernel_size=2, conv_group_size=16, selector_rank=8, selector_top_k=16
        )
    weights = {
        name: torch.randn(shape) * (1 if "codebook" in name else 0.15) + (len(shape) != 2)
        for name, shape in found.shapes().items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
