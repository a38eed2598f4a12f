"""What scores a child, as `mixture` grows a tree and `calibration` learns from it.

A node gathers ITEMS pieces of evidence about its next token: the drafter's candidates for its
depth, what followed its last tokens in each n-gram source, and its own token. An item names a
token, and adds  bias + slope * value  of its source to that token's logit. One more item stands
for all other tokens. The softmax of the logits is the chance of each child.

With slope 1 for the drafter and for the other tokens, and no other source, these are the drafter's
marginals. Past the draft block its last position serves again, so a sure copy can go deeper.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ddtree_kernels.ngrams import HISTORY, LOOKUPS, WAYS, Texts

# Each source has WAYS items, and the drafter has all from FIRST_DRAFTED on.
ITEMS, FIRST_DRAFTED, SOURCES = tl.constexpr(64), tl.constexpr(48), tl.constexpr(16)
MOST_DRAFTED = ITEMS.value - FIRST_DRAFTED.value
OTHER, REPEAT, DRAFTER = (tl.constexpr(LOOKUPS.value + i) for i in range(3))
OTHER_ITEM = tl.constexpr(LOOKUPS.value * WAYS.value)
OTHER_TOKENS, NO_TOKEN = tl.constexpr(-1), tl.constexpr(-2)
# A node's situation chooses its weights. A fork is any step off the drafter's first choice.
AT_ROOT, ON_TOP, FORKED, PAST_BLOCK, SITUATIONS = (tl.constexpr(i) for i in range(5))


class Drafts(NamedTuple):
    """roots and requests (their rows in `Texts`) [bs]; candidates int64 and logprobs fp32 [bs, F - 1, K].

    pairs, fp32 [bs, F - 1, K, K] or None, are log-probabilities given the rank of the token before.
    """

    roots: torch.Tensor
    requests: torch.Tensor
    candidates: torch.Tensor
    logprobs: torch.Tensor
    pairs: torch.Tensor | None = None


class Mixture(NamedTuple):
    """What scores a child.

    weights  fp32 [2, SITUATIONS, SOURCES, 2], for greedy and sampled requests: bias, then slope
    sampled  int64 [S], which of the two each request takes
    table    int64 [buckets, WAYS] or None
    """

    texts: Texts
    weights: torch.Tensor
    sampled: torch.Tensor
    table: torch.Tensor | None
    vocab: int


class Evidence(NamedTuple):
    """What each node saw, kept until the target has answered.

    tokens      int32 [bs, N, ITEMS]
    values      fp32 [bs, N, ITEMS]
    chances     fp32 [bs, N, ITEMS], of each item's token
    offers      fp32 [bs, N, ITEMS], the chance of each path that may still be added, else -1
    histories   int64 [bs, N, HISTORY]
    situations  int32 [bs, N]
    """

    tokens: torch.Tensor
    values: torch.Tensor
    chances: torch.Tensor
    offers: torch.Tensor
    histories: torch.Tensor
    situations: torch.Tensor

    @classmethod
    def empty(cls, bs: int, nodes: int, device: torch.device | str) -> "Evidence":
        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros((bs, nodes, *shape), dtype=dtype, device=device)

        reals = (zeros(torch.float32, ITEMS.value) for _ in range(3))
        return cls._make(
            [zeros(torch.int32, ITEMS.value), *reals, zeros(torch.int64, HISTORY.value), zeros(torch.int32)]
        )


@triton.jit
def source_of(items):
    return tl.where(items >= FIRST_DRAFTED, DRAFTER, tl.where(items > OTHER_ITEM, REPEAT, items // WAYS))


ITEM_SOURCES = np.array(
    [*np.arange(OTHER_ITEM.value + 1) // WAYS.value]
    + [REPEAT.value] * (FIRST_DRAFTED.value - OTHER_ITEM.value - 1)
    + [DRAFTER.value] * MOST_DRAFTED
)
