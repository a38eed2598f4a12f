"""Scratch memory at Qwen3.6-27B's shapes, counted on meta tensors."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from ddtree_kernels import attention, gdn
from ddtree_kernels.tree import Tree
from sglang_ddtree.backends.hybrid import allocate_saved
from tests.support.ahead_of_time import blank

NODES, BLOCK, MIB = 64, 32, 2**20


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.total += 0 if op.is_view else result.nbytes
        return result


def allocated_by(function, *args):
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *a, **k: None),
        Allocations() as seen,
    ):
        function(*args)
    return seen.total


@pytest.mark.parametrize("bs", [1, 32])
@pytest.mark.parametrize("context", [1024, 262144])
def test_a_request_needs_under_100_mib_whatever_its_context(bs, context):
    rows, tree, lens = (
        bs * NODES,
        Tree.empty(bs, NODES, BLOCK, "meta"),
        blank(bs, dtype=torch.int32),
    )
    saved = allocate_saved(48, rows, 10240, 48, torch.bfloat16, "meta")
    states = gdn.States(blank(48, bs, 10240, 3), blank(48, bs, 48, 128, 128, dtype=torch.float32))
    slots, keys = blank(bs * context, dtype=torch.int32), blank(bs * context, 4, 256)
    kept = sum(x.nbytes for x in (*saved, *tree, slots))

    attend = allocated_by(
        attention.attend_tree, blank(rows, 24, 256), attention.Layer(keys, keys, 1.0),
        attention.Prefix(slots, lens, lens), attention.Block(tree.tokens.flatten(), tree.depths, tree.mask),
    )  # fmt: skip
    verify = allocated_by(
        gdn.verify, blank(rows, 10240), blank(rows, 48), blank(rows, 48),
        gdn.Weights(blank(10240, 4), lens, lens),
        gdn.States(*(x[0] for x in states)), lens, tree, gdn.Saved(*(x[0] for x in saved)),
    )  # fmt: skip
    conv_weights = blank(48, 10240, 4)
    commit = (
        allocated_by(gdn.commit, saved, conv_weights, states, tree, gdn.PathEnds(lens, lens))
        + conv_weights.nbytes
    )
    # Layers reuse each other's temporaries inside the graph; the commit's lie outside it.
    assert 60 * MIB < (kept + max(attend, verify) + commit) / bs <= 100 * MIB
