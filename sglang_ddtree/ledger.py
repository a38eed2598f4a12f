"""What rounds have accepted: counted on the device, and read on the host once it is known to be there."""

import collections
import logging

import numpy as np
import torch

from ddtree_kernels import tally
from ddtree_kernels.accept import Accepted
from ddtree_kernels.ops import ops_for
from ddtree_kernels.tree import Tree

logger = logging.getLogger(__name__)

_ROUNDS_TO_JUDGE, _LEAST_FIRST_CHOICES = 500, 0.15
_IN_FLIGHT = 3  # the overlap scheduler runs one round ahead of the one whose result it reads


class Counts:
    """Counts over some rounds, each once per request; see `ddtree_kernels.tally`."""

    def __init__(self, rows: np.ndarray) -> None:
        self.by_width, self.by_node, self.by_depth, totals = rows
        self.rounds, self.tokens = int(self.by_depth[0]), int(self.by_depth.sum())
        self.off_top, self.first_choices = (
            int(totals[tally.OFF_TOP.value]),
            int(totals[tally.FIRST_CHOICE.value]),
        )


class Ledger:
    def __init__(self, columns: int, device: str, advice: str) -> None:
        """`advice` is logged once if the drafter is nearly always wrong."""
        self.ops, self.advice = ops_for(device), advice
        self.counts = torch.zeros((tally.ROWS.value, columns), dtype=torch.int64, device=device)
        self.copies: collections.deque[torch.Tensor] = collections.deque(maxlen=_IN_FLIGHT)
        self.reset()

    def reset(self) -> None:
        self.counts.zero_()
        self.copies.clear()
        self.read = self.judged = np.zeros(self.counts.shape, np.int64)

    def add(self, tree: Tree, path: Accepted, first_choices: torch.Tensor) -> None:
        self.ops.tally(self.counts, tree, path, first_choices)
        self.copies.append(self.counts.to("cpu", non_blocking=True, copy=True))

    def settle(self) -> Counts:
        """Call it when a round's result has reached the host, as its copy then has too."""
        before, self.read = self.read, self.copies.popleft().numpy()
        recent = Counts(self.read - self.judged)
        if recent.rounds >= _ROUNDS_TO_JUDGE and self.advice:
            self.judged = self.read
            if (share := recent.first_choices / recent.rounds) < _LEAST_FIRST_CHOICES:
                logger.warning(
                    "DDTREE's drafter named the next token in only %.0f%% of %d rounds. "
                    "Output is exact, but slow. %s",
                    100 * share, recent.rounds, self.advice,
                )  # fmt: skip
                self.advice = ""
        return Counts(self.read - before)
