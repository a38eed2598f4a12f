"""Chooses each round's width: the one with the most expected tokens per second."""

import numpy as np

_MEMORY = 0.998  # for each round
_PRIOR_ROUNDS, _FIRST_CHANCE = 8, 0.7
_TRY_WIDER_EVERY = 32


class Sizer:
    """Its inputs are the same on every tensor-parallel rank, and so are its choices."""

    def __init__(self, base: int, widest: int) -> None:
        self.base, self.rounds = base, 0
        self.seconds: dict[int, dict[int, float]] = {}  # of a round, by batch size, then by width
        self.per_token: dict[int, float] = {}  # by width, the seconds that a token of context adds
        self.trials, self.hits = np.zeros((2, widest))

    def observe(self, by_width: np.ndarray, by_node: np.ndarray) -> None:
        """One round's counts. A tree's first n nodes are the best tree of n, so it tells of all narrower."""
        self.trials = _MEMORY * self.trials + by_width[::-1].cumsum()[::-1]
        self.hits = _MEMORY * self.hits + by_node

    def taus(self) -> np.ndarray:
        """Expected tokens in a round, at N - 1. With few trials, doubling N gains what it last gained."""
        chances, first = np.ones_like(self.hits), 1
        while first < len(chances):
            nodes = np.arange(first, min(2 * first, len(chances)))
            prior = chances[nodes // 2] / 2 if first > 1 else _FIRST_CHANCE
            chances[nodes] = (self.hits[nodes] + _PRIOR_ROUNDS * prior) / (self.trials[nodes] + _PRIOR_ROUNDS)
            first *= 2
        return chances.cumsum()

    def best(self, bs: int, context: int = 0) -> int:
        """`context` is the length of all the batch's texts together."""
        if not (seconds := self.seconds.get(bs)):
            return self.base
        taus = self.taus()
        return max(
            seconds,
            key=lambda width: taus[width - 1] / (seconds[width] + context * self.per_token.get(width, 0)),
        )

    def choose(self, bs: int, context: int) -> int:
        self.rounds += 1
        best = self.best(bs, context)
        if self.rounds % _TRY_WIDER_EVERY:
            return best
        return min((width for width in self.seconds.get(bs, ()) if width > best), default=best)
