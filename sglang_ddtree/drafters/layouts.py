"""The settings that shapes cannot tell, and their places in each layout of config."""

from typing import Any, NamedTuple

from sglang_ddtree.drafters.architecture import Architecture
from sglang_ddtree.errors import UserError

_NESTED = ("conv_kernel_size", "conv_group_size", "selector_rank")
_SELECTOR_TOP_K = 16


class Settings(NamedTuple):
    """A layer id names the target layer whose output is read.

    `window` counts the query's own position. If `causal` is None, only sliding layers are causal.
    """

    layer_ids: tuple[int, ...]
    mask_token: int
    block: int
    rope_base: float
    sliding_layers: tuple[int, ...]
    window: int
    causal: bool | None = None


def is_speculators(config: dict[str, Any]) -> bool:
    return "transformer_layer_config" in config


def _listed(value: Any, name: str, kind: type) -> list:
    if not isinstance(value, list) or any(type(item) is not kind for item in value):
        raise UserError(f"the config's {name} is {value!r}, not a list of {kind.__name__}", "Correct it")
    return value


def as_z_lab(config: dict[str, Any]) -> dict[str, Any]:
    """SGLang parses z-lab's layouts, old and new, so only that of speculators is translated."""
    if not is_speculators(config):
        return config
    if config.get("sample_from_anchor"):
        raise UserError("the drafter predicts from its anchor's row, which DFLASH does not", "Use another")
    nested = {name: config[name] for name in ("block_size", "mask_token_id") if config.get(name) is not None}
    if (ids := config.get(name := "aux_hidden_state_layer_ids")) is not None:
        # These name the layer whose input is read.
        nested["target_layer_ids"] = [layer - 1 for layer in _listed(ids, name, int)]
    causal = {"is_causal": False} if config.get("sliding_window_non_causal") else {}
    return config["transformer_layer_config"] | causal | {"model_type": "qwen3", "dflash_config": nested}


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """One level of keys, with the nested ones winning as they do in SGLang; nulls are left out."""
    config = as_z_lab(config)
    levels = [config, *(config.get(name) for name in ("text_config", "rope_parameters", "dflash_config"))]
    return {name: value for level in levels if level for name, value in level.items() if value is not None}


def read_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Settings` that a config gives."""
    flat, settings = flattened(config), dict[str, Any]()
    for field, name, kind in (
        ("mask_token", "mask_token_id", int),
        ("block", "block_size", int),
        ("rope_base", "rope_theta", int | float),
        ("window", "sliding_window", int),
        ("causal", "is_causal", bool),
    ):
        if name in flat:
            if not isinstance(flat[name], kind):
                raise UserError(f"the config's {name} is {flat[name]!r}, of the wrong type", "Correct it")
            settings[field] = flat[name]
    if "target_layer_ids" in flat:
        settings["layer_ids"] = tuple(_listed(flat["target_layer_ids"], "target_layer_ids", int))
    if "num_hidden_layers" in flat:
        types = _listed(flat.get("layer_types", []), "layer_types", str)
        settings["sliding_layers"] = tuple(i for i, kind in enumerate(types) if kind == "sliding_attention")
    return settings


def write_config(
    given: dict[str, Any], found: Architecture, settings: Settings, target: dict[str, Any]
) -> dict[str, Any]:
    """A config in z-lab's layout, keeping whatever else `given` says; `target` is flattened."""
    given, sizes = as_z_lab(given), found.config()
    nested: dict[str, Any] = {name: value for name in _NESTED if (value := sizes.pop(name))}
    if found.selector_rank:
        nested["selector_top_k"] = _SELECTOR_TOP_K
    nested |= (given.get("dflash_config") or {}) | {
        "target_layer_ids": list(settings.layer_ids),
        "mask_token_id": settings.mask_token,
        "block_size": settings.block,
    }
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {"rope_type": "default"}
    types = [
        "sliding_attention" if i in settings.sliding_layers else "full_attention" for i in range(found.layers)
    ]
    defaults = {
        "model_type": "qwen3",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "max_position_embeddings": target.get("max_position_embeddings", 32768),
    }
    # `auto_map` names code beside the checkpoint, which is not copied.
    kept = {
        name: value for name, value in given.items() if name not in ("auto_map", "rope_theta", "rope_scaling")
    }
    config = defaults | kept | sizes | {
        "architectures": ["DFlash2DraftModel" if found.selector_rank else "DFlashDraftModel"],
        "vocab_size": target["vocab_size"],
        "num_target_layers": target["num_hidden_layers"],
        "block_size": settings.block,
        "dflash_config": nested,
        "rope_parameters": rope | {"rope_theta": settings.rope_base},
        "layer_types": types,
        "use_sliding_window": bool(settings.sliding_layers),
        "sliding_window": settings.window if settings.sliding_layers else None,
    }  # fmt: skip
    return config if settings.causal is None else config | {"is_causal": settings.causal}
