import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddtree_kernels.accept import accept, accept_torch, follow, follow_torch
from ddtree_kernels.sample import DRAWS, Law, pick_token_torch, pick_tokens
from tests.support.laws import assert_fits, exact_law
from tests.support.trees import assert_same, gpu_only, make_trees

SETTINGS = [
    dict(temperature=0.7),
    dict(top_k=5),
    dict(top_k=40, temperature=2.0),
    dict(top_p=0.6),
    dict(min_p=0.2, temperature=1.5),
    dict(temperature=1.3, top_k=12, top_p=0.7, min_p=0.05),
]


def make_law(requests, block, device):
    def column(name, default, dtype=torch.float32):
        return torch.tensor([r.get(name, default) for r in requests], dtype=dtype, device=device)

    return Law(
        column("temperature", 1.0),
        column("top_k", 1 << 30, torch.int32),
        column("top_p", 1.0),
        column("min_p", 0.0),
        torch.rand(len(requests), block, DRAWS, device=device),
    )


def with_distinct_siblings(tree):
    for request, parents in enumerate(tree.parents.tolist()):
        births = [parents[:node].count(parent) for node, parent in enumerate(parents)]
        tree.tokens[request] = torch.tensor(births)
    return tree


@settings(max_examples=25)
@given(nodes=st.integers(2, 70), block=st.integers(2, 17), seed=st.integers(0, 2**31))
def test_the_path_follows_the_picks_as_far_as_it_can(device, nodes, block, seed):
    torch.manual_seed(seed)
    tree = with_distinct_siblings(make_trees(["random", "chain", "star"], nodes, block, device))
    picks = (torch.rand(3, nodes, device=device) ** 4 * 3).long()
    accepted = follow(tree, picks)
    assert_same(accepted, follow_torch(tree, picks))
    for request, length in enumerate(accepted.lens.tolist()):
        path = accepted.nodes[request, :length]
        assert torch.equal(tree.lineage[request, path[-1], :length].long(), path)
        assert torch.equal(accepted.tokens[request, :length], picks[request, path])
        assert torch.equal(tree.tokens[request, path[1:]], picks[request, path[:-1]])
        assert accepted.bonus[request] not in tree.tokens[request, tree.parents[request] == path[-1]]


@pytest.mark.parametrize("vocab", [3, 16, 17, 5000])
@pytest.mark.parametrize("sampled", [False, True])
def test_kernel_accepts_what_the_twin_does(device, vocab, sampled):
    requests = [dict(top_k=1), *SETTINGS]
    tree = with_distinct_siblings(make_trees(["random"] * len(requests), 6, 4, device))
    logits = torch.randn(len(requests) * 6, vocab, device=device)
    logits[:, :2] += math.log(vocab)
    law = make_law(requests, 4, device) if sampled else None
    accepted = accept(tree, logits, law)
    assert_same(accepted, accept_torch(tree, logits, law))
    assert accepted.lens.max() > 1


def test_a_picker_decides_its_own_requests_tokens_only(device):
    tree = with_distinct_siblings(make_trees(["chain"] * 2, 4, 4, device))
    logits, own = torch.randn(2 * 4, 9, device=device), torch.tensor([0, 0, 7, 0], device=device)
    accepted = accept(tree, logits, None, {1: own.__getitem__})
    assert_same(accepted, accept_torch(tree, logits, None, {1: own.__getitem__}))
    assert accepted.tokens.tolist() == [accept(tree, logits, None).tokens[0].tolist(), [0, 0, 7, 0]]
    assert torch.equal(accepted.guesses.flatten(), logits.argmax(1))


@pytest.mark.parametrize("vocab", [300, 248320])
def test_kernel_draws_the_twins_tokens_from_flat_logits(device, vocab):
    """Flat logits force many rejections, and reads of every tile."""
    requests = SETTINGS * (4 if vocab < 1000 else 1)
    logits = torch.randn(len(requests), vocab, device=device) * (1 if vocab < 1000 else 3)
    law = make_law(requests, 1, device)
    depths = torch.zeros(len(requests), 1, dtype=torch.int64, device=device)
    expected = [pick_token_torch(row, law, request, 0) for request, row in enumerate(logits)]
    assert pick_tokens(logits, depths, law)[0][:, 0].tolist() == expected


def test_greedy_takes_the_first_of_equal_logits(device):
    logits = torch.zeros(1, 5000, device=device)
    logits[0, [4100, 77, 78]] = 1
    depths = torch.zeros(1, 1, dtype=torch.int64, device=device)
    assert pick_tokens(logits, depths, None)[0] == 77
    assert pick_tokens(logits, depths, make_law([dict(top_k=1)], 1, device))[0] == 77


def test_forbidden_tokens_are_never_drawn_even_at_the_ends_of_the_noise(device):
    logits = torch.full((2, 600), -math.inf, device=device)
    logits[:, [100, 400]] = 0
    law = make_law([{}, {}], 1, device)
    law.noise[0], law.noise[1] = 0, 1 - 2**-24
    depths = torch.zeros(2, 1, dtype=torch.int64, device=device)
    assert pick_tokens(logits, depths, law)[0][:, 0].tolist() == [100, 400]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_the_twin_draws_from_the_exact_law(setting):
    logits, draws = torch.randn(300) * 2, 4000
    law = make_law([setting], draws, "cpu")
    picks = torch.tensor([pick_token_torch(logits, law, 0, draw) for draw in range(draws)])
    assert_fits(picks.bincount(minlength=300), exact_law(logits, **setting))


@gpu_only
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_the_kernel_draws_from_the_exact_law(setting):
    logits, draws = torch.randn(248320) * 4, 20000
    depths = torch.zeros(draws, 1, dtype=torch.int64, device="cuda")
    picks, _ = pick_tokens(logits.cuda().expand(draws, -1), depths, make_law([setting] * draws, 1, "cuda"))
    assert_fits(picks[:, 0].bincount(minlength=248320).cpu(), exact_law(logits, **setting))
