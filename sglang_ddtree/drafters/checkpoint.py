"""What a checkpoint's headers and config say. No weight is loaded, and nothing in it is executed."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from sglang_ddtree.errors import UserError

Shapes = dict[str, tuple[int, ...]]

_AGAIN = "Download it again"
_LONGEST_HEADER = 100_000_000  # the safetensors format's own limit
_PICKLE = "is a pickle, which can run code when it is loaded", "Use the drafter's safetensors file"
_OTHER_FORMATS = {
    b"version https://git-lfs": ("is a Git LFS pointer, not the weights", "Run `git lfs pull` beside it"),
    b"GGUF": ("is a GGUF file", "Use the drafter's safetensors file"),
    b"PK\x03\x04": _PICKLE,
    b"\x80": _PICKLE,
}


class Checkpoint(NamedTuple):
    """`files` is empty for one on the hub; `config` is empty if it has none."""

    name: str
    shapes: Shapes
    config: dict[str, Any]
    files: tuple[Path, ...] = ()
    has_weights: bool = True


def plain_name(tensor: str) -> str:
    return tensor.removeprefix("model.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error})", "Correct it") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object", "Correct it")
    return content


def _read_header(path: Path) -> tuple[Shapes, bool]:
    """The shapes, and whether data follows them. The safetensors library opens only whole files."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(32)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > _LONGEST_HEADER:
            known = (answer for magic, answer in _OTHER_FORMATS.items() if start.startswith(magic))
            cause, remedy = next(known, ("is not a safetensors file", _AGAIN))
            raise UserError(f"{path} {cause}", remedy)
        if size < 8 + length:
            raise UserError(f"{path} is truncated within its header", _AGAIN)
        file.seek(8)
        try:
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            shapes = {plain_name(name): tuple(map(int, entry["shape"])) for name, entry in header.items()}
            whole = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path} has a damaged header", _AGAIN) from error
    if size not in (8 + length, whole):
        state = "truncated" if size < whole else "damaged"
        raise UserError(f"{path} is {state}: it has {size:,} bytes, and its header says {whole:,}", _AGAIN)
    return shapes, size == whole


def _weight_files(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").exists():
        files = [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
        if absent := [file for file in files if not file.exists()]:
            raise UserError(f"the shard {absent[0]} is missing", _AGAIN)
        return files
    files = sorted(folder.glob("*.safetensors")) or sorted([*folder.glob("*.bin"), *folder.glob("*.pt")])
    if not files:
        raise UserError(f"{folder} holds no safetensors file", "Pass the drafter's file or folder")
    return files


def _read_local(path: Path, with_config: bool) -> Checkpoint:
    files = _weight_files(path) if path.is_dir() else [path]
    shapes: Shapes = {}
    has_weights = True
    for file in files:
        own, whole = _read_header(file)
        if twice := sorted(own.keys() & shapes.keys()):
            raise UserError(f"two files in {path} hold {twice[0]}", "Pass the one that is the drafter")
        shapes |= own
        has_weights &= whole
    # Beside a file with a name of its own, a config is as likely to be another model's.
    config = (path.parent if path.name == "model.safetensors" else path) / "config.json"
    found = read_json(config) if with_config and config.is_file() else {}
    return Checkpoint(str(path), shapes, found, tuple(files), has_weights)


def _not_found(name: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0]
    return UserError(
        f"{name!r} is not a file or folder, and the hub did not give it ({reason})",
        "Check the path or the id",
    )


def read_config(name: str) -> dict[str, Any]:
    """The config of a model, given as a folder, a JSON file or a hub id; empty if it has none."""
    if (path := Path(name)).exists():
        path = path / "config.json" if path.is_dir() else path
        return read_json(path) if path.is_file() else {}
    from huggingface_hub import errors, hf_hub_download

    try:
        return read_json(Path(hf_hub_download(name, "config.json")))
    except errors.RemoteEntryNotFoundError:
        return {}
    except (OSError, errors.HFValidationError) as error:
        raise _not_found(name, error) from error


def read_checkpoint(name: str, with_config: bool = True) -> Checkpoint:
    """`name` is a file, a folder or a hub id; from the hub only headers are fetched."""
    if Path(name).exists():
        return _read_local(Path(name), with_config)
    import httpx
    from huggingface_hub import errors, get_safetensors_metadata

    config = read_config(name)
    try:
        files = get_safetensors_metadata(name).files_metadata.values()
    except errors.NotASafetensorsRepoError as error:
        raise UserError(f"{name} has no model.safetensors", "Download its file, and pass that") from error
    except (OSError, httpx.HTTPError, errors.SafetensorsParsingError) as error:
        raise _not_found(name, error) from error
    shapes = {plain_name(key): tuple(info.shape) for file in files for key, info in file.tensors.items()}
    return Checkpoint(name, shapes, config if with_config else {})


def local_files(checkpoint: Checkpoint) -> tuple[Path, ...]:
    """The files of its weights, downloaded if they are on the hub."""
    if not checkpoint.has_weights:
        raise UserError(f"{checkpoint.name} holds a header and no weights", "Download the whole file")
    if checkpoint.files:
        return checkpoint.files
    from huggingface_hub import snapshot_download

    folder = snapshot_download(checkpoint.name, allow_patterns=["model*.safetensors*"])
    return tuple(_weight_files(Path(folder)))
