"""A drafter's weights as SGLang loads them, and the folder that holds them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from sglang_ddtree.drafters.architecture import VOCABULARY_TENSORS
from sglang_ddtree.drafters.checkpoint import Checkpoint, local_files, plain_name
from sglang_ddtree.errors import UserError

OWN_HEAD = "lm_head.weight"


def load_weights(checkpoint: Checkpoint, vocab: int) -> dict[str, torch.Tensor]:
    """They have OWN_HEAD [V, H] only if the drafter cannot share the target's head."""
    files = local_files(checkpoint)
    stored = {plain_name(name): tensor for file in files for name, tensor in load_file(file).items()}
    weights = {name: tensor for name, tensor in stored.items() if name not in VOCABULARY_TENSORS}
    if (head := stored.get(OWN_HEAD)) is not None and len(head) != vocab:
        weights[OWN_HEAD] = _widen(head, stored.get("d2t"), vocab)
    elif checkpoint.config.get("has_own_lm_head") and head is not None:
        weights[OWN_HEAD] = head
    return weights


def _widen(head: torch.Tensor, offsets: torch.Tensor | None, vocab: int) -> torch.Tensor:
    """A head over a reduced vocabulary, whose row i is token i + offsets[i], as one over all of it.

    The other tokens get the mean row: their logit is the mean logit, so they never come first.
    """
    if offsets is None or offsets.shape != head.shape[:1]:
        raise UserError("the drafter has a reduced vocabulary, but no d2t for it", "Use a whole checkpoint")
    tokens = torch.arange(len(head)) + offsets.long()
    if tokens.min() < 0 or tokens.max() >= vocab:
        raise UserError("the drafter's d2t leads out of the target's vocabulary", "Use the right target")
    wide = head.float().mean(0).to(head.dtype).repeat(vocab, 1)
    wide[tokens] = head
    return wide


def write_folder(folder: Path, weights: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
    """The folder appears whole or not at all, and never replaces one that holds anything."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".prepare-") as scratch:
        (draft := Path(scratch) / "drafter").mkdir()
        own_head = {"has_own_lm_head": True} if OWN_HEAD in weights else {}
        (draft / "config.json").write_text(json.dumps(config | own_head, indent=1, sort_keys=True) + "\n")
        save_file(weights, draft / "model.safetensors", {"format": "pt"})
        # safetensors writes for its owner alone, and a service runs as another user.
        (draft / "model.safetensors").chmod((draft / "config.json").stat().st_mode)
        draft.rename(folder)
