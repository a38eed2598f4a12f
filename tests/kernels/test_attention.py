import math

import pytest
import torch

from ddtree_kernels.attention import (
    Block,
    Layer,
    Partial,
    Prefix,
    attend_block,
    attend_prefix,
    attend_tree,
    attend_tree_torch,
)
from tests.support.trees import gpu_only, make_trees, path_to

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_case(
    device,
    nodes=13,
    heads=(4, 2),
    dim=32,
    lens=(1, 70, 200),
    dtype=torch.float32,
    cache=None,
    **rule,
):
    """Slots are shuffled, and those that no request owns hold NaN."""
    tree = make_trees(["random", "chain", "star"][: len(lens)], nodes, 8, device)
    used = sum(lens) + len(lens) * nodes
    slots = torch.randperm(used + 9, device=device)
    keys, values = torch.randn(2, used + 9, heads[1], dim, device=device)
    keys[slots[used:]] = values[slots[used:]] = math.nan
    lens = torch.tensor(lens, device=device)
    fused = torch.randn(len(lens) * nodes, heads[0] + 3, dim, device=device, dtype=dtype)
    return tree, (
        fused[:, : heads[0]],
        Layer(keys.to(cache or dtype), values.to(cache or dtype), dim**-0.5, **rule),
        Prefix(slots.int(), lens.cumsum(0) - lens, lens),
        Block(slots[lens.sum() : used], tree.depths, tree.mask),
    )


def attend_each_path(tree, queries, layer, prefix, block):
    """Each node as the last token of a plain sequence, in float64."""
    bs, nodes = tree.depths.shape
    outputs = []
    for row, query in enumerate(queries.double()):
        request, node = divmod(row, nodes)
        before = prefix.slots[prefix.starts[request] :][: prefix.lens[request]]
        slots = torch.cat([before, block.slots.view(bs, nodes)[request, path_to(tree, request, node)]])
        slots = slots[-layer.window - 1 :] if layer.window >= 0 else slots
        group = len(query) // layer.keys.shape[1]
        keys, values = (x.double()[slots].repeat_interleave(group, 1) for x in layer[:2])
        scores = torch.einsum("hd,shd->hs", query, keys) * layer.scale * layer.key_scale
        if layer.soft_cap:
            scores = layer.soft_cap * (scores / layer.soft_cap).tanh()
        outputs.append(torch.einsum("hs,shd->hd", scores.softmax(-1), values) * layer.value_scale)
    return torch.stack(outputs)


CASES = {
    "plain": {},
    "one node": dict(nodes=1, soft_cap=2.0),
    "two nodes": dict(nodes=2, heads=(1, 1)),
    "past a tile": dict(nodes=65, lens=(129,)),
    "odd head size": dict(dim=80, lens=(33,)),
    "window": dict(window=40),
    "window inside the tree": dict(window=2),
    "soft cap": dict(soft_cap=1.5),
    "fp16": dict(dtype=torch.float16),
    "27B heads, fp8 cache": dict(
        heads=(24, 4), dim=256, nodes=5, lens=(90,), dtype=torch.float16,
        cache=torch.float8_e4m3fn, key_scale=0.5, value_scale=0.25,
    ),
}  # fmt: skip


@pytest.mark.parametrize("attend", [attend_tree, attend_tree_torch])
@pytest.mark.parametrize(
    "case",
    [
        *CASES.values(),
        pytest.param(
            dict(dtype=torch.bfloat16, heads=(24, 4), dim=256, nodes=64, lens=(9000, 3)),
            marks=gpu_only,
        ),
    ],
    ids=[*CASES, "bf16"],
)
def test_each_node_sees_the_prefix_and_its_lineage(device, attend, case):
    tree, arguments = make_case(device, **case)
    outputs = attend(*arguments)
    expected = attend_each_path(tree, *arguments)
    torch.testing.assert_close(outputs.double(), expected, atol=TOLERANCE[outputs.dtype], rtol=0)


def test_a_drafts_rows_see_each_other_in_both_directions(device):
    _, (queries, layer, prefix, block) = make_case(device, nodes=8, window=5)
    depths = torch.arange(8, device=device).repeat(3, 1)
    block = Block(block.slots, depths, torch.ones_like(block.mask))
    expected = attend_tree_torch(queries, layer, prefix, block)
    torch.testing.assert_close(attend_tree(queries, layer, prefix, block), expected)


def test_a_librarys_prefix_merges_in_its_own_base_and_layout(device):
    _, (queries, layer, prefix, block) = make_case(device)
    outputs, log_norms, _ = attend_prefix(queries, layer, prefix, block.depths)
    natural = log_norms * math.log(2)
    whole = (outputs * natural.softmax(0)[..., None]).sum(0)
    heads_first = natural.logsumexp(0).T.contiguous()
    merged = attend_block(queries, layer, block, Partial(whole[None], heads_first.T[None], math.e))
    torch.testing.assert_close(merged, attend_tree_torch(queries, layer, prefix, block))
