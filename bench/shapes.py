"""Configs with the shapes of real models, for `--load-format dummy`. The vision tower is left out."""

import json
from pathlib import Path
from typing import Any

CONTEXT = 132096  # 128K, and room to generate

_COMMON = dict(dtype="bfloat16", hidden_act="silu", rms_norm_eps=1e-6, tie_word_embeddings=False,
               max_position_embeddings=262144, eos_token_id=2)  # fmt: skip


def _transformer(
    layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], vocab: int
) -> dict[str, Any]:
    return _COMMON | dict(
        num_hidden_layers=layers, hidden_size=hidden, intermediate_size=mlp, vocab_size=vocab,
        num_attention_heads=heads[0], num_key_value_heads=heads[1], head_dim=heads[2],
    )  # fmt: skip


def _hybrid(base: dict[str, Any], key_heads: int, value_heads: int) -> dict[str, Any]:
    return base | dict(
        architectures=["Qwen3_5ForCausalLM"], model_type="qwen3_5_text", attn_output_gate=True,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (base["num_hidden_layers"] // 4),
        full_attention_interval=4, linear_conv_kernel_dim=4, mamba_ssm_dtype="float32",
        linear_num_key_heads=key_heads, linear_num_value_heads=value_heads,
        linear_key_head_dim=128, linear_value_head_dim=128, mtp_num_hidden_layers=1,
        rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
    )  # fmt: skip


def _drafter(
    target: dict[str, Any], heads: tuple[int, int, int], layer_ids: list[int], windowed: int
) -> dict[str, Any]:
    base = _transformer(5, target["hidden_size"], target["intermediate_size"], heads, target["vocab_size"])
    return base | dict(
        architectures=["DFlashDraftModel"], model_type="qwen3", block_size=16, rope_theta=1e7,
        layer_types=["sliding_attention"] * windowed + ["full_attention"] * (5 - windowed),
        use_sliding_window=windowed > 0, sliding_window=2048 if windowed else None,
        num_target_layers=target["num_hidden_layers"],
        dflash_config=dict(mask_token_id=3, target_layer_ids=layer_ids),
    )  # fmt: skip


_27B = _hybrid(_transformer(64, 5120, 17408, (24, 4, 256), 248320), 16, 48)
_8B = _transformer(36, 4096, 12288, (32, 8, 128), 151936) | dict(
    architectures=["Qwen3ForCausalLM"], model_type="qwen3"
)
_TOY = _hybrid(_transformer(4, 128, 128, (2, 1, 64), 512), 1, 2)
# Each is a target and its drafter. The toy checks the benchmark itself, on any machine.
MODELS = {
    "qwen3.6-27b": (_27B, _drafter(_27B, (32, 8, 128), [1, 16, 31, 46, 61], windowed=4)),
    "qwen3-8b": (_8B, _drafter(_8B, (32, 8, 128), [1, 9, 17, 25, 33], windowed=0)),
    "toy": (_TOY, _drafter(_TOY, (2, 1, 64), [0, 1], windowed=4)),
}


def write_configs(model: str, folder: Path) -> tuple[Path, Path]:
    folders = folder / "target", folder / "drafter"
    for own, config in zip(folders, MODELS[model], strict=True):
        own.mkdir()
        (own / "config.json").write_text(json.dumps(config))
    return folders
