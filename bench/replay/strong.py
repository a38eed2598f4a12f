"""A synthetic strong drafter for a recorded text. It is made up, as no real one can be run here.

Its block is 16 and its chain accepts about 6.5 tokens. Its probabilities are calibrated, and it is
sure of what can be copied, as a real one is. It loses confidence at each token that is hard: one
that neither a copy nor the recorded drafter predicts. Its wrong candidates are the recorded
drafter's for that very position.
"""

import numpy as np
import torch

from bench.replay.record import Recording

_LEVELS, _CHAIN_TAU = 15, 6.5
_PER_HARD_TOKEN, _PER_LEVEL, _NOISE, _TAIL = 1.6, 0.08, 1.0, 1.7


def _hard(text: Recording) -> np.ndarray:
    """For each token of the answer after its first."""
    tokens, followers, hard = text.prompt + text.answer, dict[tuple, int](), []
    for at in range(2, len(tokens)):
        context, drafted = tuple(tokens[at - 2 : at]), at - len(text.prompt) - 1
        if drafted >= 0:
            hard.append(tokens[at] not in (followers.get(context), int(text.candidates[drafted, 0, 0])))
        followers[context] = tokens[at]
    return np.array(hard)


def _draft(text: Recording, hard: np.ndarray, skill: float, random: np.random.Generator) -> Recording:
    count, _, k = text.candidates.shape
    at = np.minimum(np.arange(count)[:, None] + np.arange(_LEVELS), count - 1)
    odds = skill - _PER_HARD_TOKEN * hard[at].cumsum(1) - _PER_LEVEL * np.arange(_LEVELS)
    top = 0.1 + 0.899 / (1 + np.exp(-odds - _NOISE * random.standard_normal(at.shape)))
    # Ranks past k take some of the tail's mass, and stand for a token that is not a candidate.
    tail = np.arange(2, 4 * k + 1) ** -_TAIL
    chances = np.concatenate([top[..., None], (1 - top[..., None]) * tail / tail.sum()], -1)
    chances = -np.sort(-chances)[..., :k]
    ranks = (chances.cumsum(-1) < random.random((*at.shape, 1))).sum(-1, keepdims=True)

    truths, recorded = np.array(text.answer[1:])[:, None], text.candidates[:, 0].numpy()
    wrong = np.take_along_axis(recorded, np.argsort(recorded == truths, stable=True), 1)[at]
    candidates = np.where(
        np.arange(k) == ranks, truths[at], np.where(np.arange(k) < ranks, wrong, np.roll(wrong, 1, -1))
    )
    return text._replace(
        candidates=torch.from_numpy(candidates[..., :-1].copy()),
        logprobs=torch.from_numpy(np.log(chances[..., :-1])).float(),
    )


def chain_tau(texts: list[Recording]) -> float:
    tokens = rounds = 0
    for text in texts:
        at, chains = 0, text.candidates[..., 0].tolist()
        while at < len(chains):
            pairs = zip(chains[at], text.answer[at + 1 : -1], strict=False)
            misses = [i for i, (drafted, true) in enumerate(pairs) if drafted != true]
            at += 1 + min([*misses, len(chains[at]), len(chains) - at - 1])
            rounds += 1
        tokens += at
    return tokens / rounds


def strengthen(texts: list[Recording]) -> list[Recording]:
    hard, low, high = [_hard(text) for text in texts], -5.0, 25.0
    for _ in range(8):
        skill, random = (low + high) / 2, np.random.default_rng(0)
        strong = [_draft(text, own, skill, random) for text, own in zip(texts, hard, strict=True)]
        low, high = (skill, high) if chain_tau(strong) < _CHAIN_TAU else (low, skill)
    return strong
