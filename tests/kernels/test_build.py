import itertools
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ddtree_kernels.candidates import top_candidates, top_candidates_torch
from ddtree_kernels.ops import KERNELS, TWINS
from tests.support.trees import assert_same, build, path_to


def grow(ops, logits, budget):
    """logits [bs, F - 1, V]."""
    bs, levels, vocab = logits.shape
    found = ops.top_candidates(logits.flatten(0, 1), min(budget, vocab))
    roots = torch.arange(bs, device=logits.device)
    return build(ops, roots, *(x.view(bs, levels, -1) for x in found[:2]), budget + 1)


@pytest.mark.parametrize("ops", [KERNELS, TWINS], ids=["kernel", "twin"])
@settings(max_examples=30)
@given(
    vocab=st.integers(2, 6),
    levels=st.integers(1, 4),
    budget=st.integers(1, 40),
    sharpness=st.sampled_from([0.3, 1.0, 4.0]),
    seed=st.integers(0, 2**31),
)
def test_nodes_are_the_best_of_all_paths(ops, device, vocab, levels, budget, sharpness, seed):
    logits = torch.randn(1, levels, vocab, generator=torch.Generator().manual_seed(seed)) * sharpness
    logprobs = logits[0].double().log_softmax(-1).tolist()
    scores = {
        path: sum(logprobs[level][token] for level, token in enumerate(path))
        for depth in range(1, levels + 1)
        for path in itertools.product(range(vocab), repeat=depth)
    }
    ranked = sorted(scores, key=scores.get, reverse=True)
    assume(budget <= len(ranked))
    assume(budget == len(ranked) or scores[ranked[budget - 1]] - scores[ranked[budget]] > 1e-4)

    tree = grow(ops, logits.to(device), budget)
    paths = [tree.tokens[0, path_to(tree, 0, node)[1:]].tolist() for node in range(1, budget + 1)]
    assert sorted(map(tuple, paths)) == sorted(ranked[:budget])


@pytest.mark.parametrize(
    ("budget", "block"), [(1, 2), (1, 16), (14, 16), (15, 8), (16, 5), (63, 16), (64, 3), (511, 16)]
)
@pytest.mark.parametrize("tied", [False, True])
def test_kernel_builds_the_twins_tree(device, budget, block, tied):
    logits = torch.randn(2, block - 1, 600, device=device) * 4
    found = top_candidates_torch((logits.round() if tied else logits).flatten(0, 1), budget)
    logprobs = found.logprobs.round() if tied else found.logprobs
    inputs = [x.view(2, block - 1, -1) for x in (found.tokens, logprobs)]
    roots = torch.tensor([[7, 0], [9, 0]], device=device)[:, 0]
    assert_same(*(build(ops, roots, *inputs, budget + 1) for ops in (KERNELS, TWINS)))


def test_links_follow_from_parents():
    tree = grow(TWINS, torch.randn(1, 5, 50) * 3, 40)
    parents = tree.parents[0].tolist()
    for node in range(41):
        path = path_to(tree, 0, node)
        assert tree.lineage[0, node].tolist() == path + [-1] * (6 - len(path))
        assert tree.mask[0, node].nonzero()[:, 0].tolist() == path
        assert tree.depths[0, node] == len(path) - 1
        children, child = [], int(tree.first_child[0, node])
        while child >= 0:
            children.append(child)
            child = int(tree.next_sibling[0, child])
        assert children == [other for other in range(41) if parents[other] == node]


@pytest.mark.parametrize("ops", [KERNELS, TWINS], ids=["kernel", "twin"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("stride", [1, 3])
def test_scores_that_are_not_finite_still_give_a_tree(ops, device, poison, stride):
    logits = torch.randn(1, 3, 70, device=device)
    logits[..., ::stride] = poison
    tree = grow(ops, logits, 20)
    edges = list(zip(tree.parents[0].tolist(), tree.tokens[0].tolist(), strict=True))
    assert len(set(edges)) == 21
    assert all(0 <= parent < node and 0 <= token < 70 for node, (parent, token) in enumerate(edges) if node)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("vocab", "k"), [(1, 1), (16, 16), (17, 5), (1000, 64), (4097, 33), (49152, 31), (248320, 511)]
)
def test_candidates_match_the_twin(device, dtype, vocab, k):
    padded = (torch.randn(2, vocab + 3, device=device) * 3).to(dtype)
    padded[:, vocab:] = 100
    padded[1, :vocab] = padded[1, :vocab].round() - 20  # all negative, and many ties
    logits = padded[:, :vocab]
    ours, twins = top_candidates(logits, k), top_candidates_torch(logits, k)
    torch.testing.assert_close(ours[1:], twins[1:], atol=1e-4, rtol=0)
    assert torch.equal(ours.tokens, logits.sort(descending=True, stable=True).indices[:, :k])
