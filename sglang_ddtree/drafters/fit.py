"""Whether a drafter's tensors, its settings and its target agree. Configs here are flattened."""

from typing import Any

from sglang_ddtree.drafters.architecture import Architecture
from sglang_ddtree.errors import UserError
from sglang_ddtree.settings import MAX_BLOCK

_CORRECT = "Correct it, or have `prepare` find it with --ignore-config"


def check_config(config: dict[str, Any], found: Architecture) -> None:
    """A config must not contradict the tensors."""
    claims = config | ({"layer_types": len(config["layer_types"])} if "layer_types" in config else {})
    facts = found.config() | {"layer_types": found.layers}
    for name, fact in (facts | ({"vocab_size": found.vocab} if found.vocab else {})).items():
        if claims.get(name, fact) != fact:
            raise UserError(f"the config has {name} {claims[name]}, but the tensors have {fact}", _CORRECT)


def check_target(drafter: dict[str, Any], target: dict[str, Any]) -> None:
    """A drafter reads the target's hidden states, and shares its embeddings and head."""
    for what, own, theirs in (
        ("hidden size", "hidden_size", "hidden_size"),
        ("vocabulary", "vocab_size", "vocab_size"),
        ("number of target layers", "num_target_layers", "num_hidden_layers"),
    ):
        if drafter.get(own, target[theirs]) != target[theirs]:
            raise UserError(
                f"the drafter does not fit the target: its {what} is {drafter[own]}, "
                f"and the target's is {target[theirs]}",
                "Use a drafter that was trained for this target",
            )


def check_settings(settings: dict[str, Any], found: Architecture | None, target: dict[str, Any]) -> None:
    """Whichever fields of `Settings` are given must be possible."""
    ranges = {
        "layer_ids": ("target layer id", 0, target["num_hidden_layers"] - 1),
        "mask_token": ("mask token", 0, target["vocab_size"] - 1),
        "block": ("block size", 2, MAX_BLOCK),
        "rope_base": ("RoPE base", 1, 10**12),
        "window": ("sliding window", 1, 2**31),
    }
    if found:
        ranges["sliding_layers"] = ("sliding layer", 0, found.layers - 1)
    for field, (what, lowest, highest) in ranges.items():
        given = settings.get(field, ())
        for value in given if isinstance(given, tuple) else [given]:
            if not lowest <= value <= highest:
                raise UserError(f"the {what} {value} is out of the range {lowest} to {highest}", _CORRECT)
    if (ids := settings.get("layer_ids")) is None:
        return
    if list(ids) != sorted(set(ids)):
        raise UserError(f"the target layer ids {list(ids)} do not ascend, and SGLang reads them so", _CORRECT)
    if found and len(ids) != found.captured:
        raise UserError(
            f"{len(ids)} target layer ids are given, but fc.weight fuses {found.captured}", _CORRECT
        )
