"""The exact law of a sampled token, and whether counts fit it."""

import numpy as np
import torch
from scipy.stats import chisquare


def exact_law(logits, temperature=1.0, top_k=-1, top_p=1.0, min_p=0.0):
    """Probabilities [V] in float64, by sorting."""
    probs, order = (logits.double() / temperature).softmax(-1).sort(descending=True)
    allowed = (probs.cumsum(0) - probs <= top_p) & (probs >= probs[0] * min_p)
    if top_k > 0:
        allowed[top_k:] = False
    law = torch.zeros_like(probs).scatter(0, order, probs * allowed)
    return law / law.sum()


def assert_fits(counts, law, false_alarms=1e-5):
    """No impossible outcome, and a chi-square test."""
    counts, expected = np.asarray(counts, float), np.asarray(law, float) * float(sum(counts))
    assert counts[expected == 0].sum() == 0
    rare = expected < 5
    observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    used = expected > 0
    assert used.sum() > 1
    assert chisquare(observed[used], expected[used]).pvalue > false_alarms
