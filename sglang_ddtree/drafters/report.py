"""What `prepare` prints."""

from typing import Any

from rich.table import Table

from sglang_ddtree.drafters.architecture import Architecture

LABELS = {
    "layer_ids": "Target layer ids",
    "mask_token": "Mask token",
    "block": "Block size",
    "rope_base": "RoPE base",
    "sliding_layers": "Sliding layers",
    "window": "Sliding window",
    "causal": "Causal in a block",
}
_SIZES = {
    "Layers": "num_hidden_layers",
    "Hidden size": "hidden_size",
    "Intermediate size": "intermediate_size",
    "Vocabulary": "vocab_size",
}
_RUNNERS_UP = 3


def shown(value: Any) -> str:
    """As the value's option takes it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else f"{value:.0f}"


def _heads(config: dict[str, Any]) -> str:
    heads = config["num_attention_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    return f"{heads}/{config.get('num_key_value_heads', heads)} of {size}"


def architectures(found: Architecture, drafter: dict[str, Any], target: dict[str, Any]) -> Table:
    table = Table("", "Drafter", "Target", box=None)
    table.add_row("Kind", "DFlash2" if found.selector_rank else "DFlash", str(target.get("model_type", "")))
    for label, name in _SIZES.items():
        table.add_row(label, str(drafter.get(name, "the target's")), str(target.get(name, "")))
    table.add_row("Query/KV heads", _heads(drafter), _heads(target))
    table.add_row("Captured layers", str(found.captured))
    table.add_row("Parameters", f"{found.parameters():,}")
    return table


def settings(values: dict[str, Any], origins: dict[str, str]) -> Table:
    table = Table("Setting", "Value", "From", box=None)
    for field, label in LABELS.items():
        if field == "window" and values.get("sliding_layers") == ():
            continue
        if values.get(field) is not None:
            table.add_row(label, shown(values[field]), origins[field])
        elif field != "causal":
            table.add_row(label, "?", "not determined")
    return table


def measurements(best: dict[str, Any], rivals: dict[str, list]) -> Table:
    table = Table("Measured", "Best", "Runners-up, and the log-likelihood that they lose", box=None)
    for field, others in rivals.items():
        losses = (
            f"{shown(value)}  {lead.gap:.3f} ± {lead.error:.3f}" for value, lead in others[:_RUNNERS_UP]
        )
        table.add_row(LABELS[field], shown(best[field]), "\n".join(losses))
    return table
