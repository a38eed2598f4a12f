"""The server's check of its drafter, before any weight is loaded."""

import shlex
from pathlib import Path
from typing import Any

from sglang_ddtree.drafters import fit, layouts
from sglang_ddtree.drafters.architecture import read_architecture
from sglang_ddtree.drafters.checkpoint import read_checkpoint, read_json
from sglang_ddtree.errors import RefusedError, UserError

_PLAIN_ARCHITECTURES = (["DFlashDraftModel"], ["DFlash2DraftModel"])


def prepare_command(drafter: str, target: str, *flags: str) -> str:
    return shlex.join(["sglang-ddtree", "prepare", drafter, "--target", target, *flags])


def refusal(cause: str, drafter: str, target: str) -> RefusedError:
    return RefusedError(cause, f"Run `{prepare_command(drafter, target, '--out', 'DIR')}`, and serve DIR")


def require_config(drafter: str, target: str) -> None:
    """Refuse a drafter on disk that SGLang cannot load as it stands."""
    if not (path := Path(drafter)).exists():
        return
    if not (path / "config.json").is_file():
        raise refusal(f"the drafter {drafter} is not a folder with a config.json", drafter, target)
    try:
        config = read_json(path / "config.json")
    except UserError as error:
        raise RefusedError(error.cause, error.remedy) from error
    if layouts.is_speculators(config):
        raise refusal("the drafter's config has the layout of speculators", drafter, target)


def check_fit(drafter: str, config: dict[str, Any], target: str, target_config: dict[str, Any]) -> None:
    """SGLang would fail late on these faults, or leave tensors random. The configs are those it parsed."""
    flat, target_flat, found = layouts.flattened(config), layouts.flattened(target_config), None
    # Other and quantized drafters have tensors of their own, which are SGLang's to judge.
    plain = flat.get("architectures") in _PLAIN_ARCHITECTURES and "quantization_config" not in flat
    try:
        settings = layouts.read_settings(config)
        if plain and not flat.get("use_hc") and any(Path(drafter).glob("*.safetensors")):
            found = read_architecture(read_checkpoint(drafter, with_config=False), allow_extra=True)
            fit.check_config(flat, found)
        fit.check_target(flat, target_flat)
        settings.pop("block", None)  # a flag can override it
        fit.check_settings(settings, found, target_flat)
    except UserError as error:
        raise refusal(error.cause, drafter, target) from error
