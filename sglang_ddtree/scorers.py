"""How a tree's nodes are chosen. Any tree is exact, so a scorer decides only the speed."""

from typing import NamedTuple

import torch
import triton

from ddtree_kernels import evidence, ngrams
from ddtree_kernels.accept import Accepted
from ddtree_kernels.evidence import Drafts, Evidence, Mixture
from ddtree_kernels.ops import ops_for
from ddtree_kernels.tree import Growth

_LONGEST_PATH = 32
_MOST_BUCKETS = 1 << 17  # 4 MiB a request; in a longer text than fills them, old entries give way


class Sizes(NamedTuple):
    """The most requests in a batch and rows in their pool; the most nodes; the longest text."""

    batch: int
    requests: int
    nodes: int
    block: int
    vocab: int
    context: int
    device: str


class Marginal:
    """The paper's tree: a path's score is the sum of the drafter's log-probabilities."""

    uses_pairs = reads_text = False

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.ops = sizes, ops_for(sizes.device)
        # A node of rank r has r better siblings in the tree, so N - 1 candidates are enough.
        self.k = min(sizes.nodes - 1, sizes.vocab)

    def longest_path(self, nodes: int) -> int:
        """The most tokens that a round of this width emits; a multiple of the block."""
        return self.sizes.block

    def grow(self, drafts: Drafts, limits: torch.Tensor, out: Growth) -> None:
        """This runs in the draft graph. It fills at least the first `limits[0]` nodes."""
        self.ops.build_tree(drafts.roots, drafts.candidates, drafts.logprobs, out)

    def admit(self, request: int, text: torch.Tensor, sampled: bool) -> None:
        """A request takes over a row of the pool; text int64 [n] is all of it so far."""

    def learn(self, requests: torch.Tensor, path: Accepted, ends: torch.Tensor) -> None:
        """The target has answered; ends [bs] are the positions of its last tokens."""

    def reset(self) -> None:
        """Forget what was learnt."""


class Mixed(Marginal):
    """The drafter mixed with n-grams, by weights that every round calibrates."""

    uses_pairs = reads_text = True

    def __init__(self, sizes: Sizes, table: torch.Tensor | None = None, longest: int = _LONGEST_PATH) -> None:
        super().__init__(sizes)
        self.longest = min(longest, _LONGEST_PATH)
        self.k = min(evidence.MOST_DRAFTED, sizes.vocab)
        buckets = min(_MOST_BUCKETS, triton.next_power_of_2(2 * sizes.context))
        self.mixture = Mixture(
            ngrams.Texts.empty(sizes.requests, buckets, sizes.device),
            _first_weights().to(sizes.device),
            torch.zeros(sizes.requests, dtype=torch.int64, device=sizes.device),
            None if table is None else table.to(sizes.device),
            sizes.vocab,
        )
        self.squares = torch.zeros_like(self.mixture.weights)
        self.evidence = Evidence.empty(sizes.batch, sizes.nodes, sizes.device)

    def longest_path(self, nodes: int) -> int:
        return self.sizes.block * max(1, min(nodes, self.longest) // self.sizes.block)

    def grow(self, drafts: Drafts, limits: torch.Tensor, out: Growth) -> None:
        self.ops.grow_mixed(drafts, self.mixture, limits, self.evidence, out)

    def admit(self, request: int, text: torch.Tensor, sampled: bool) -> None:
        texts = self.mixture.texts
        texts.buckets[request].zero_()
        texts.tails[request].zero_()
        self.mixture.sampled[request].fill_(sampled)
        rows, lens, ends = (text.new_full((1,), value) for value in (request, len(text), len(text) - 1))
        self.ops.remember(texts, rows, text[None], lens, ends)

    def learn(self, requests: torch.Tensor, path: Accepted, ends: torch.Tensor) -> None:
        self.ops.calibrate(self.mixture, self.squares, self.evidence, requests, path, ends)
        self.ops.remember(self.mixture.texts, requests, path.tokens, path.lens, ends)

    def reset(self) -> None:
        self.mixture.weights.copy_(_first_weights())
        self.squares.zero_()


def _first_weights() -> torch.Tensor:
    """Close to the drafter's own marginals, which is right for a strong one and soon mended for a weak."""
    weights = torch.zeros(2, evidence.SITUATIONS.value, evidence.SOURCES.value, 2, device="cpu")
    biases, slopes = weights.unbind(-1)
    guesses, table, past = ngrams.FIRST_GUESS.value, ngrams.FIRST_TABLE.value, evidence.PAST_BLOCK.value
    biases[..., :guesses], slopes[..., :guesses] = 0.8, 0.2
    biases[..., guesses:table], slopes[..., guesses:table] = 0.6, 0.4
    biases[..., table : ngrams.LOOKUPS.value], slopes[..., table : ngrams.LOOKUPS.value] = 0.9, 0.3
    biases[..., evidence.REPEAT.value] = -1
    for source in (evidence.DRAFTER.value, evidence.OTHER.value):
        slopes[..., source], slopes[:, past, source] = 0.9, 0.1
    biases[:, past, :guesses], biases[:, past, evidence.OTHER.value] = 1.6, 3
    return weights
