"""The mixed scorer's kernels against their twins, and the twins against what the mixture means."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddtree_kernels import evidence, ngrams, tally
from ddtree_kernels.candidates import top_candidates_torch
from ddtree_kernels.evidence import Drafts
from ddtree_kernels.ops import KERNELS, TWINS
from ddtree_kernels.tree import Growth, Tree
from sglang_ddtree import table
from sglang_ddtree.scorers import Mixed, Sizes
from tests.support.trees import assert_same, build, make_trees, path_to

BLOCK, VOCAB = 4, 40


def make_scorer(nodes, bs=1, ops=TWINS, device="cpu", entries=None, vocab=VOCAB, context=256):
    scorer = Mixed(Sizes(bs, bs + 1, nodes, BLOCK, vocab, context, device), entries)
    scorer.ops = ops
    return scorer


def make_drafts(roots, logits, pairs=None):
    """Request 0 is left unused, so that a row's index is not its request's."""
    found = top_candidates_torch(logits.flatten(0, 1), min(16, logits.shape[2]))
    fields = (x.view(len(roots), BLOCK - 1, -1) for x in found[:2])
    return Drafts(torch.tensor(roots), torch.arange(len(roots), 0, -1), *fields, pairs)


def grow(scorer, drafts, nodes=None):
    (_, _, most, *_, device), bs = scorer.sizes, len(drafts.roots)
    longest = scorer.longest_path(nodes := nodes or most)
    growth, tree = Growth.empty(bs, most, device), Tree.empty(bs, nodes, longest, device)
    limits = torch.tensor([nodes, longest], dtype=torch.int32, device=device)
    scorer.grow(Drafts(*(x if x is None else x.to(device) for x in drafts)), limits, growth)
    scorer.ops.link(growth, tree)
    return tree


def paths(tree, row=0):
    return [tuple(tree.tokens[row, path_to(tree, row, n)[1:]].tolist()) for n in range(tree.tokens.shape[1])]


def on_cpu(fields):
    return fields._make(field.cpu() for field in fields)


@pytest.mark.parametrize(("nodes", "widest", "extras"), [(2, 2, False), (9, 33, True), (34, 34, False)])
def test_kernels_follow_their_twins_over_rounds(device, nodes, widest, extras):
    entries = table.build([torch.randint(12, (300,)).tolist()]) if extras else None
    pair = [make_scorer(widest, 2, ops, at, entries) for ops, at in ((KERNELS, device), (TWINS, "cpu"))]
    # Ids outside the vocabulary stand for an image.
    texts = [[3, 1 << 21, VOCAB, *torch.randint(12, (70,)).tolist()], [5]]
    noise, roots = torch.randn_like(pair[1].mixture.weights) * 0.2, [text[-1] for text in texts]
    for scorer in pair:
        scorer.mixture.weights.add_(noise.to(scorer.sizes.device))
        for request, text in zip((2, 1), texts, strict=True):
            scorer.admit(request, torch.tensor(text, device=scorer.sizes.device), sampled=request == 1)
    for step in range(3):
        logits = torch.randn(2, BLOCK - 1, VOCAB) * 2 + 3 * (torch.arange(VOCAB) < 12)
        drafts = make_drafts(
            roots, logits, torch.randn(2, BLOCK - 1, 16, 16).log_softmax(-1) if extras else None
        )
        ours, twins = (grow(scorer, drafts, nodes) for scorer in pair)
        assert_same(on_cpu(ours), twins)
        picks = torch.randint(12, (2, nodes))
        picks[0] = twins.tokens[0, twins.first_child[0].clamp(min=0)]
        path = TWINS.follow(twins, picks)
        for scorer in pair:
            moved = [x.to(scorer.sizes.device) for x in (drafts.requests, *path, path.lens + 80 + 40 * step)]
            scorer.learn(moved[0], path._make(moved[1:-1]), moved[-1])
        assert_same(on_cpu(pair[0].mixture.texts), pair[1].mixture.texts)
        torch.testing.assert_close(pair[0].mixture.weights.cpu(), pair[1].mixture.weights, atol=1e-4, rtol=0)
        roots = path.bonus.tolist()
    assert pair[1].squares.sum((1, 2, 3)).min() > 0


@settings(max_examples=25)
@given(nodes=st.integers(2, 7), seed=st.integers(0, 2**31))
def test_with_no_other_source_it_is_the_papers_tree(nodes, seed):
    logits = torch.randn(1, BLOCK - 1, 16, generator=torch.Generator().manual_seed(seed)) * 3
    scorer, drafts = make_scorer(nodes), make_drafts([0], logits)
    weights = scorer.mixture.weights.zero_()
    weights[..., [evidence.DRAFTER.value, evidence.OTHER.value], 1] = 1
    assert paths(grow(scorer, drafts)) == paths(build(TWINS, drafts.roots, *drafts[2:4], nodes))


@settings(max_examples=25)
@given(text=st.lists(st.integers(0, 5), min_size=1, max_size=60), nodes=st.integers(2, 40), data=st.data())
def test_a_narrower_tree_is_a_prefix_and_text_may_come_in_pieces(text, nodes, data):
    whole, pieces, cut = make_scorer(nodes), make_scorer(nodes), data.draw(st.integers(1, len(text)))
    whole.admit(1, torch.tensor(text), False)
    pieces.admit(1, torch.tensor(text[:cut]), False)
    rest = torch.tensor([[*text[cut:], 0]]), torch.tensor([len(text) - cut]), torch.tensor([len(text) - 1])
    TWINS.remember(pieces.mixture.texts, torch.tensor([1]), *rest)
    assert_same(whole.mixture.texts, pieces.mixture.texts)

    drafts, fewer = (
        make_drafts(text[-1:], torch.randn(1, BLOCK - 1, VOCAB) * 2),
        data.draw(st.integers(2, nodes)),
    )
    whole.longest = BLOCK
    found = paths(grow(whole, drafts))
    assert len(set(found)) == nodes
    assert paths(grow(whole, drafts, fewer)) == found[:fewer]


def test_a_copy_from_far_back_goes_deeper_than_the_block_and_stays_with_its_request():
    vocab, length = 50000, 262144
    text, scorer = torch.randint(100, vocab, (length,)), make_scorer(32, 2, vocab=vocab, context=length)
    source = length - 20000
    text[-20:] = text[source - 20 : source]
    scorer.admit(2, text, False)
    scorer.admit(1, text, False)
    scorer.admit(1, text[-20:], False)
    tree = grow(scorer, make_drafts([int(text[-1])] * 2, torch.randn(2, BLOCK - 1, VOCAB)))
    assert tuple(text[source : source + 2 * BLOCK].tolist()) in paths(tree, 0)
    assert text[source] not in tree.tokens[1]


def test_the_table_and_the_targets_guesses_add_candidates():
    drafts = make_drafts([7], torch.randn(1, BLOCK - 1, VOCAB))
    scorer = make_scorer(24, entries=table.build([[6, 7, 91, 92]] * 9), vocab=100)
    scorer.admit(1, torch.tensor([6, 7]), False)
    tree = grow(scorer, drafts)
    assert (91, 92) in paths(tree)

    picks = torch.full((1, 24), 95)
    picks[0, 0] = 7
    scorer.learn(
        drafts.requests, TWINS.follow(tree._replace(tokens=tree.tokens + 100), picks), torch.tensor([2])
    )
    rejected = int(tree.tokens[0, 1])
    TWINS.remember(scorer.mixture.texts, drafts.requests, *map(torch.tensor, ([[rejected]], [1], [3])))
    assert (95,) in paths(grow(scorer, drafts._replace(roots=torch.tensor([rejected]))))


def test_a_source_that_misleads_fades():
    """The drafter is always right, and the text never repeats what followed before."""
    scorer, root = make_scorer(8), 0
    scorer.admit(1, torch.randint(VOCAB, (200,)), False)
    before = scorer.mixture.weights[0, evidence.AT_ROOT.value, 0, 0].item()
    for step in range(150):
        logits = torch.randn(1, BLOCK - 1, VOCAB) * 2
        tree = grow(scorer, drafts := make_drafts([root], logits))
        truths = torch.cat([logits[0].softmax(-1).multinomial(1)[:, 0], torch.randint(VOCAB, (8,))])
        path = TWINS.follow(tree, truths[tree.depths])
        scorer.learn(drafts.requests, path, torch.tensor([200 + 8 * step]))
        root = int(path.bonus)
    assert abs(scorer.mixture.weights[0, evidence.AT_ROOT.value, 0, 0]) < before / 2


def test_a_selectors_pairs_choose_the_child_by_its_parent():
    drafts = make_drafts(
        [0], torch.tensor([0, 2.0, 1.9, *[-9] * 13]).expand(1, BLOCK - 1, -1) + torch.zeros(16)
    )
    drafts = drafts._replace(candidates=drafts.candidates + torch.tensor([0, 16, 32])[:, None])
    pairs = drafts.logprobs[:, :, None].repeat(1, 1, 16, 1)
    pairs[0, 1, :2] = -20
    pairs[0, 1, 0, 5] = pairs[0, 1, 1, 9] = 0
    second = drafts.candidates[0, 1].tolist()
    found = paths(grow(make_scorer(6, vocab=48), drafts._replace(pairs=pairs)))
    assert {path for path in found if len(path) == 2} == {(1, second[5]), (2, second[9])}


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_scores_that_are_not_finite_still_give_a_tree(device, poison):
    logits = torch.randn(1, BLOCK - 1, VOCAB)
    logits[..., ::3] = poison
    drafts = make_drafts([3], logits, torch.full((1, BLOCK - 1, 16, 16), math.nan))
    for ops, at in ((KERNELS, device), (TWINS, "cpu")):
        tree = grow(make_scorer(10, ops=ops, device=at), drafts)
        assert len(set(paths(tree))) == 10
        assert 0 <= tree.tokens.min() <= tree.tokens.max() < VOCAB


def test_counts(device):
    tree = make_trees(["chain", "star", "random"], 9, 4)._replace(tokens=torch.arange(9).repeat(3, 1))
    picks = torch.full((3, 9), 99)
    picks[0, :2], picks[1, 0] = torch.tensor([1, 2]), 5
    path = TWINS.follow(tree, picks)
    for ops, at in ((KERNELS, device), (TWINS, "cpu")):
        counts = torch.zeros((tally.ROWS.value, 10), dtype=torch.int64, device=at)
        moved = (fields._make(x.to(at) for x in fields) for fields in (tree, path))
        ops.tally(counts, *moved, torch.tensor([1, 1, 99], device=at))
        assert counts[:, :9].tolist() == [
            [0, 0, 0, 0, 0, 0, 0, 0, 3],
            [3, 1, 1, 0, 0, 1, 0, 0, 0],
            [3, 2, 1, 0, 0, 0, 0, 0, 0],
            [1, 2, 0, 0, 0, 0, 0, 0, 0],
        ]


def test_a_stored_tables_hashes_do_not_change():
    """Another result needs a new `table.FORMAT`, with a migration."""
    assert ngrams.TABLE_ORDERS == (1, 2, 3)
    assert table.build([[5, 6], [5, 6], [5, 7]]).tolist() == [
        [9023585658709475334, 8823799997896065031, 0, 0]
    ]
