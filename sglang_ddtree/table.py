"""The optional n-gram table of a target's text, and its file."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ddtree_kernels import ngrams
from sglang_ddtree.errors import UserError

FORMAT = "1"
_KIND = "sglang-ddtree n-gram table"
_MOST_BUCKETS = 1 << 22  # 128 MiB; past that, the rarest n-grams give way
_REBUILD = "Build it with `sglang-ddtree table`"


def fingerprint(tokenizer: Any) -> str:
    """Of the base vocabulary, as a server may add special tokens to its own."""
    words = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size)))
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()


def build(texts: Iterable[Sequence[int]]) -> torch.Tensor:
    """The commonest tokens after each context, int64 [buckets, WAYS]."""
    shift, ways, no_tail = (
        ngrams.VALUE_SHIFT.value,
        ngrams.WAYS.value,
        np.zeros(ngrams.HISTORY.value, np.int64),
    )
    parts = [np.zeros(0, np.int64)]
    for tokens in (np.asarray(text, np.int64) for text in texts):
        hashes = ngrams.histories_of(tokens, no_tail)[:-1] @ ngrams.MULTIPLIERS[ngrams.FIRST_TABLE.value :].T
        # A context counts only where the text is as long as it.
        whole = np.arange(len(tokens))[:, None] >= ngrams.TABLE_ORDERS
        parts.append((hashes & -ngrams.TOKENS.value | tokens[:, None])[whole])
    grams, counts = np.unique(np.concatenate(parts), return_counts=True)
    _, contexts = np.unique(grams & -ngrams.TOKENS.value, return_inverse=True)
    logprobs = np.log(counts / (np.bincount(contexts, counts)[contexts] + 1))

    size = min(_MOST_BUCKETS, 1 << int(contexts.max(initial=0)).bit_length())
    buckets = (grams >> shift) % size
    order = np.lexsort((-counts, buckets))
    places = np.arange(len(order)) - np.searchsorted(buckets[order], buckets[order])
    kept = order[places < ways]
    values = ngrams.VALUES.value - 1 + (logprobs[kept] * ngrams.TABLE_SCALE.value).astype(np.int64)
    table = np.zeros((size, ways), np.int64)
    table[buckets[kept], places[places < ways]] = values << shift | grams[kept] & ((1 << shift) - 1)
    return torch.from_numpy(table)


def write(path: Path, table: torch.Tensor, tokenizer: Any) -> None:
    content = save(
        {"entries": table}, {"kind": _KIND, "version": FORMAT, "tokenizer": fingerprint(tokenizer)}
    )
    with path.open("xb") as file:
        file.write(content)


def read(path: str | Path, tokenizer: Any = None) -> torch.Tensor:
    """With a tokenizer, the table must have been built with it."""
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("kind") != _KIND:
                raise UserError(f"{path} is not an n-gram table", _REBUILD)
            if about.get("version") != FORMAT:
                raise UserError(f"the table {path} has format {about.get('version')}, not {FORMAT}", _REBUILD)
            table = file.get_tensor("entries").clone()
    except (OSError, SafetensorError) as error:
        raise UserError(f"the table {path} cannot be read ({error})", _REBUILD) from error
    if tokenizer is not None and about.get("tokenizer") != fingerprint(tokenizer):
        raise UserError(f"the table {path} was built with another tokenizer", _REBUILD)
    if table.dtype != torch.int64 or table.shape[1:] != (ngrams.WAYS.value,) or len(table).bit_count() != 1:
        raise UserError(f"the table {path} is damaged", _REBUILD)
    return table
