"""The settings under which a drafter predicts best, by changing one value at a time.

A sweep tries every layer in every place of the ids: about 300 passes of the drafter for 5 of 64
layers, where all choices would be 7.6 million. Each choice is screened on a little text, and the best
few are compared on all of it.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sglang_ddtree.drafters.layouts import Settings

FIELDS = ("mask_token", "layer_ids", "rope_base", "sliding_layers", "block")
_ROPE_BASES = (1e4, 1e5, 5e5, 1e6, 5e6, 1e7, 1e8)
_BLOCKS = (4, 8, 12, 16, 24, 32)
_SURE, _LEAST_GAP = 2, 0.005  # standard errors; log-likelihood
_FINALISTS = 4
_MOST_MASKS = 512

Score = Callable[[Settings, bool], torch.Tensor]
Progress = Callable[[Sequence[Settings], str], Iterable[Settings]]


class Lead(NamedTuple):
    """By how much one choice's mean log-likelihood exceeds another's, over the same anchors."""

    gap: float
    error: float

    @property
    def sure(self) -> bool:
        return self.gap > max(_SURE * self.error, _LEAST_GAP)


def mask_candidates(tokenizer: Any, vocab: int) -> list[int]:
    """A mask is a token that text never has: a row past the tokenizer's, or a late special one."""
    return [*range(len(tokenizer), vocab), *sorted(tokenizer.added_tokens_decoder)[::-1]][:_MOST_MASKS] or [0]


def usual_layer_ids(captured: int, layers: int) -> tuple[int, ...]:
    """Evenly spaced, short of both ends if there is room."""
    first, last = (1, layers - 3) if layers - 3 >= captured else (0, layers - 1)
    return tuple(round(first + (last - first) * i / max(1, captured - 1)) for i in range(captured))


def _moves(ids: tuple[int, ...], place: int, layers: int) -> Iterator[tuple[int, ...]]:
    """Each layer in `place`, with the other ids pushed aside as far as they must be to ascend."""
    for layer in range(place, layers - (len(ids) - 1 - place)):
        before = (min(old, layer - (place - i)) for i, old in enumerate(ids[:place]))
        after = (max(old, layer + i) for i, old in enumerate(ids[place + 1 :], 1))
        yield *before, layer, *after


def _places(field: str, settings: Settings) -> range:
    return range(len(settings.layer_ids) if field == "layer_ids" else 1)


class Search:
    def __init__(
        self, score: Score, masks: list[int], layers: int, target_layers: int, progress: Progress
    ) -> None:
        """`score(settings, thorough)` gives each anchor's log-likelihood. The drafter has `layers`."""
        self.score, self.masks, self.layers, self.target_layers = score, masks, layers, target_layers
        self.progress = progress
        self.tried: dict[tuple[Settings, bool], torch.Tensor] = {}

    def scores(self, settings: Settings, thorough: bool = True) -> torch.Tensor:
        if (key := (settings, thorough)) not in self.tried:
            self.tried[key] = self.score(*key).nan_to_num(-1e4).double()
        return self.tried[key]

    def mean(self, settings: Settings, thorough: bool = True) -> float:
        return float(self.scores(settings, thorough).mean())

    def lead(self, settings: Settings, other: Settings) -> Lead:
        gaps = self.scores(settings) - self.scores(other)
        return Lead(float(gaps.mean()), float(gaps.std()) / math.sqrt(len(gaps)))

    def _finalists(self, field: str, now: Settings, place: int) -> list[Settings]:
        sliding = set(now.sliding_layers)
        values: Iterable[Any] = {
            "mask_token": self.masks,
            "layer_ids": _moves(now.layer_ids, place, self.target_layers),
            "rope_base": _ROPE_BASES,
            "sliding_layers": [
                *(tuple(range(count)) for count in range(self.layers + 1)),
                *(tuple(sorted(sliding ^ {layer})) for layer in range(self.layers)),
            ],
            "block": _BLOCKS,
        }[field]
        choices = [now._replace(**{field: value}) for value in values]
        screened = {choice: self.mean(choice, False) for choice in self.progress(choices, field)}
        return heapq.nlargest(_FINALISTS, screened, screened.__getitem__)

    def best(self, start: Settings, fields: Sequence[str]) -> Settings:
        """A value other than the ids leaves its start, the usual one, only on sure evidence."""
        now, visited = start, set()
        while now not in visited:
            visited.add(now)
            for field in fields:
                for place in _places(field, now):
                    rival = max([now, *self._finalists(field, now, place)], key=self.mean)
                    usual = now._replace(**{field: getattr(start, field)})
                    if field != "layer_ids":
                        rival = next(s for s in (usual, now, rival) if not self.lead(rival, s).sure)
                    now = rival
        return now

    def runners_up(self, best: Settings, field: str) -> list[tuple[Any, Lead]]:
        """The next best values of `field`, with the rest as in `best`."""
        rivals = [s for place in _places(field, best) for s in self._finalists(field, best, place)]
        ranked = sorted(dict.fromkeys(rivals), key=self.mean, reverse=True)
        return [(getattr(rival, field), self.lead(best, rival)) for rival in ranked if rival != best]
