import functools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddtree_kernels.tree import Tree
from sglang_ddtree.host import DFlashHost
from sglang_ddtree.proposer import Proposer
from sglang_ddtree.scorers import Marginal, Sizes
from tests.support.trees import assert_same

BLOCK = 4


def propose(head, vocab, project, hidden, budget):
    trees = Tree.empty(2, budget + 1, BLOCK, "cpu")
    proposer = Proposer(Marginal(Sizes(2, 2, budget + 1, BLOCK, vocab, 64, "cpu")), head, project)
    proposer(hidden, torch.arange(2 * BLOCK), torch.arange(2))
    proposer.write(trees)
    return trees


@settings(max_examples=25)
@given(sizes=st.lists(st.integers(0, 12), min_size=1, max_size=3), budget=st.integers(1, 30))
def test_ranks_with_vocabulary_shards_build_the_unsharded_tree(sizes, budget):
    sizes = [5, *sizes]
    logits = torch.randn(2 * (BLOCK - 1), sum(sizes)) * 2
    parts, meeting = [None] * len(sizes), Barrier(len(sizes))

    def on_rank(rank):
        def all_gather(part, dim):
            parts[rank] = part
            meeting.wait(10)
            return torch.cat(parts, dim)

        shard = SimpleNamespace(org_vocab_start_index=sum(sizes[:rank]), num_org_elements=sizes[rank])
        head = SimpleNamespace(
            tp_size=len(sizes), tp_group=SimpleNamespace(all_gather=all_gather), shard_indices=shard
        )
        return propose(head, sum(sizes), lambda *_: logits.split(sizes, 1)[rank].clone(), None, budget)

    whole = propose(None, sum(sizes), lambda *_: logits.clone(), None, budget)
    with ThreadPoolExecutor(len(sizes)) as pool:
        for trees in pool.map(on_rank, range(len(sizes))):
            assert_same(trees, whole)


def test_a_quantized_head_is_used_through_its_method_and_its_padding_is_never_drafted():
    weight = torch.randn(16, 8)
    weight[10:] = 100

    class Int8Method:
        def apply(self, layer, hidden, bias):
            return hidden @ weight.T

    def trees(head):
        config = SimpleNamespace(output_multiplier=1, final_logit_softcapping=None)
        drafter = SimpleNamespace(draft_config=config, shift_label=False)
        host = SimpleNamespace(draft_head=head, draft_model=drafter, block_size=BLOCK)
        return propose(head, 10, functools.partial(DFlashHost.draft_logits, host), hidden, 20)

    hidden = torch.rand(2 * BLOCK, 8)
    quantized = trees(SimpleNamespace(weight=torch.zeros(16, 8, dtype=torch.int8), quant_method=Int8Method()))
    assert quantized.tokens.max() < 10
    assert_same(quantized, trees(SimpleNamespace(weight=weight[:10])))
