import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddtree_kernels.ops import TWINS
from ddtree_kernels.tree import Tree
from sglang_ddtree.ledger import Ledger
from sglang_ddtree.sizer import Sizer
from sglang_ddtree.widths import Widths


@given(st.sampled_from(["cpu", "cuda"]), st.integers(2, 64), st.integers(1, 300))
def test_auto_serves_every_batch_within_its_rows(device, block, capacity):
    widths = Widths.plan(None, device, block, 1000)
    assert widths.base in widths.fitting(capacity, capacity)
    assert widths.fitting(1, capacity) == list(widths.every)
    assert widths.rows(capacity) <= max(512, capacity * widths.base)
    for width in widths.every:
        assert all(
            bs * width <= widths.rows(capacity)
            for bs in widths.graphed(width, range(1, capacity + 1), capacity)
        )


@pytest.mark.parametrize("decay", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(("bs", "context"), [(1, 0), (4, 0), (32, 0), (1, 250_000)])
def test_the_sizer_settles_near_the_best_width(decay, bs, context):
    """A round costs 20 ms, and a row 0.08 ms plus its attention; a node's chance falls by `decay`."""
    chances, random = (
        np.maximum(decay ** np.arange(64), decay / (1 + np.arange(64))),
        np.random.default_rng(0),
    )
    sizer, tokens, seconds = Sizer(16, 64), 0.0, 0.0
    sizer.seconds[bs] = {width: 20 + 0.08 * bs * width for width in (2, 4, 8, 16, 32, 64)}
    sizer.per_token = {width: 4e-6 * width for width in sizer.seconds[bs]}
    costs = {width: short + context * sizer.per_token[width] for width, short in sizer.seconds[bs].items()}
    for _ in range(1500):
        width = sizer.choose(bs, context)
        sizer.observe(bs * np.eye(64)[width - 1], random.binomial(bs, chances) * (np.arange(64) < width))
        tokens, seconds = tokens + chances[:width].sum(), seconds + costs[width]
    assert tokens / seconds > 0.98 * max(chances[:w].sum() / cost for w, cost in costs.items())


@pytest.mark.parametrize(("right_every", "warnings"), [(3, 0), (20, 1)])
def test_a_drafter_that_is_nearly_always_wrong_is_reported_once(caplog, right_every, warnings):
    ledger, tree = Ledger(4, "cpu", "Run this."), Tree.chains(10, 2, "cpu")
    path = TWINS.follow(tree, torch.ones(10, 2, dtype=torch.int64))
    with caplog.at_level(logging.WARNING):
        for step in range(200):
            ledger.add(tree, path, torch.full((10,), int(step % right_every == 0)))
            assert ledger.settle().rounds == 10
    assert caplog.text.count("Run this.") == warnings
