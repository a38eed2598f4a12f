"""The widths that a server may verify, and at which batch sizes. A width is N, the root included."""

from collections.abc import Iterable
from typing import NamedTuple

# A CPU pays for every row, so steps are finer there; on a GPU every width needs its own graphs.
_AUTO = {"cpu": (2, 4, 6, 8, 12, 16, 24, 32), "cuda": (4, 8, 16, 32, 64)}
LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Each row holds fp32 logits. Fewer rows than the least are bound by reading the weights.
_ROWS, _LEAST_ROWS = 512, 32


class Widths(NamedTuple):
    """`base` serves every batch size, and is the width that SGLang knows of."""

    every: tuple[int, ...]
    base: int

    @classmethod
    def plan(cls, budget: int | None, device: str, block: int, vocab: int) -> "Widths":
        if budget is not None:
            return cls((budget + 1,), budget + 1)
        every = tuple(width for width in _AUTO[device] if width <= 1 + paths_in_block(block, vocab))
        return cls(every, next((width for width in every if width >= block), every[-1]))

    def rows(self, capacity: int) -> int:
        """The most rows in a pass: those of a full batch at the base width, or a few wide trees."""
        return max(capacity * self.base, min(_ROWS, capacity * self.every[-1]))

    def fitting(self, bs: int, capacity: int) -> list[int]:
        return [width for width in self.every if bs * width <= self.rows(capacity)]

    def graphed(self, width: int, sizes: Iterable[int], capacity: int) -> list[int]:
        """Of the base width's batch sizes, those at which another width gets a graph."""
        sizes = list(sizes)
        steps = [bs for bs in sizes if bs in LADDER or bs == sizes[-1]]
        least = _LEAST_ROWS if width < self.base else 0
        return [bs for bs in steps if least <= bs * width <= self.rows(capacity)]


def paths_in_block(block: int, vocab: int) -> int:
    return sum(vocab**depth for depth in range(1, block))
