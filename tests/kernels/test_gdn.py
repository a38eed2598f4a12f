import math

import pytest
import torch
import torch.nn.functional as F
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from ddtree_kernels.gdn import PathEnds, Saved, States, Weights
from ddtree_kernels.ops import KERNELS, TWINS
from tests.support.trees import gpu_only, make_trees, path_to

both = pytest.mark.parametrize("ops", [KERNELS, TWINS], ids=["kernel", "twin"])


class Stack:
    """Some layers with random weights and states, and the float64 recurrence to compare with."""

    def __init__(
        self, device, layers=2, heads=(1, 2), dims=(16, 16), dtype=torch.float32,
        state_dtype=torch.float32, log_rate=-1.0, spread=1.0, beta_bias=0.0,
    ):  # fmt: skip
        self.device, self.heads, self.dims, self.dtype = device, heads, dims, dtype
        self.spread, self.beta_bias = spread, beta_bias
        channels = 2 * heads[0] * dims[0] + heads[1] * dims[1]
        self.centre = self.random(channels) * (spread < 1)
        self.weights = [
            Weights(
                (self.random(channels, 4) / 2).to(dtype),
                self.random(heads[1]) / 4 + log_rate,
                self.random(heads[1]).to(dtype),
            )
            for _ in range(layers)
        ]
        self.states = States(
            (self.centre[:, None] + self.random(layers, 6, channels, 3) * spread).to(dtype),
            self.random(layers, 6, heads[1], dims[1], dims[0]).to(state_dtype),
        )

    def random(self, *shape):
        return torch.randn(shape, device=self.device)

    def verify(self, ops, tree, slots):
        """Draws new inputs, as strided views of one projection; returns outputs [L, bs, N, Gv, Dv]."""
        rows, layers, channels = tree.depths.numel(), len(self.weights), len(self.centre)
        fused = self.random(layers, rows, channels + 2 * self.heads[1])
        fused[..., :channels] = self.centre + fused[..., :channels] * self.spread
        fused[..., -self.heads[1] :] += self.beta_bias
        self.inputs = fused.to(self.dtype).split([channels, self.heads[1], self.heads[1]], -1)
        self.saved = Saved(
            torch.full((layers, rows + 5, channels), math.nan, dtype=self.dtype, device=self.device),
            torch.full((layers, rows + 5, self.heads[1], 2), math.nan, device=self.device),
        )
        outputs = [
            ops.gdn_verify(
                *(x[layer] for x in self.inputs), weights, States(*(x[layer] for x in self.states)),
                slots, tree, Saved(*(x[layer] for x in self.saved)),
            )
            for layer, weights in enumerate(self.weights)
        ]  # fmt: skip
        return torch.stack(outputs).unflatten(1, tree.depths.shape)

    def commit(self, ops, tree, ends):
        conv = torch.stack([weights.conv for weights in self.weights])
        ops.gdn_commit(self.saved, conv, self.states, tree, ends)

    def state(self, layer, slot):
        return tuple(x[layer, slot].double() for x in self.states)

    def recur(self, layer, state, rows):
        """The last output and the state after `rows` of the latest inputs, one token at a time."""
        window, matrix = state
        conv, log_rates, biases = (x.double() for x in self.weights[layer])
        (key_heads, value_heads), (key_dim, value_dim) = self.heads, self.dims
        for row in rows:
            token, a, b = (x[layer, row].double() for x in self.inputs)
            taps = torch.cat([window, token[:, None]], 1)
            query, key, value = F.silu((taps * conv).sum(1)).split(
                [key_heads * key_dim] * 2 + [value_heads * value_dim]
            )
            query, key = (
                x.view(key_heads, -1).repeat_interleave(value_heads // key_heads, 0) for x in (query, key)
            )
            query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
            matrix = matrix * (-log_rates.exp() * F.softplus(a + biases)).exp()[:, None, None]
            error = value.view(value_heads, -1) - torch.einsum("hvk,hk->hv", matrix, key)
            matrix = matrix + torch.einsum("h,hv,hk->hvk", b.sigmoid(), error, key)
            window = taps[:, 1:]
        return torch.einsum("hvk,hk->hv", matrix, query) / key_dim**0.5, (window, matrix)


def assert_near(ours, exact, tolerance):
    assert (ours.double() - exact).norm() <= tolerance * exact.norm()


CASES = {
    "plain": ({}, 1e-5),
    "grouped heads of two sizes": (dict(heads=(2, 6), dims=(32, 64), layers=1), 1e-5),
    "near-identical keys": (dict(spread=0.02, beta_bias=4.0, log_rate=-6.0), 1e-5),
    "strong decay": (dict(log_rate=5.0), 1e-5),
    "weak decay": (dict(log_rate=-9.0), 1e-5),
    "fp16 with a bf16 state": (dict(dtype=torch.float16, state_dtype=torch.bfloat16), 8e-3),
}
AT_27B = dict(heads=(16, 48), dims=(128, 128), dtype=torch.bfloat16)
ON_GPU = {
    "27B": (AT_27B, 2e-2),
    "27B, near-identical keys": (AT_27B | dict(spread=0.02, beta_bias=4.0, log_rate=-6.0), 2e-2),
}


@both
@pytest.mark.parametrize(
    ("case", "tolerance"),
    [*CASES.values(), *(pytest.param(*case, marks=gpu_only) for case in ON_GPU.values())],
    ids=[*CASES, *ON_GPU],
)
def test_outputs_and_states_match_the_recurrence(ops, device, case, tolerance):
    nodes, stack = 19, Stack(device, **case)
    tree = make_trees(["random", "chain", "star", "random"], nodes, 16, device)
    slots = torch.tensor([3, 1, 4, -1], dtype=torch.int32, device=device)
    before = States(*(x.clone() for x in stack.states))
    outputs = stack.verify(ops, tree, slots)
    assert all(map(torch.equal, stack.states, before))
    assert outputs.isfinite().all()

    # Request 0 leaves a checkpoint in slot 2 from the middle of its path; request 1 has no slot.
    last = [int(tree.depths[0].argmax()), 18, 0, 5]
    checkpoint = path_to(tree, 0, last[0])[1]
    ends = (last, [2, -1, 5, 5], [checkpoint, 3, -1, 0])
    stack.commit(ops, tree, PathEnds(slots, *(torch.tensor(x, device=device) for x in ends)))

    for layer in range(len(stack.weights)):
        for request, slot in enumerate(slots[:3].tolist()):
            start = tuple(x[layer, slot].double() for x in before)
            for node in range(nodes):
                rows = [request * nodes + step for step in path_to(tree, request, node)]
                output, (window, matrix) = stack.recur(layer, start, rows)
                assert_near(outputs[layer, request, node], output, tolerance)
                stored = [slot] * (node == last[request]) + [2] * ((request, node) == (0, checkpoint))
                for place in stored:
                    assert torch.equal(stack.state(layer, place)[0], window)
                    assert_near(stack.state(layer, place)[1], matrix, tolerance)
    for now, then in zip(stack.states, before, strict=True):
        assert torch.equal(now[:, [0, 5]], then[:, [0, 5]])


@pytest.mark.parametrize(("nodes", "block"), [(2, 2), (16, 8), (17, 24), (512, 16)])
def test_kernel_matches_the_twin_at_every_size(device, nodes, block):
    tree = make_trees(["random"], nodes, block, device)
    slots, results = torch.tensor([1], device=device), []
    for ops in (KERNELS, TWINS):
        torch.manual_seed(1)
        stack = Stack(device, layers=1, heads=(1, 1))
        outputs = stack.verify(ops, tree, slots)
        stack.commit(ops, tree, PathEnds(slots, tree.depths.argmax(1)))
        results.append((outputs, *stack.states))
    torch.testing.assert_close(*results)


@both
def test_no_drift_over_200_rounds(ops, device):
    stack = Stack(device, layers=1, heads=(1, 1), log_rate=-7.0)
    slots, exact = torch.tensor([1], device=device), stack.state(0, 1)
    for _ in range(200):
        tree, last = make_trees(["random"], 4, 4, device), torch.randint(4, (1,), device=device)
        stack.verify(ops, tree, slots)
        stack.commit(ops, tree, PathEnds(slots, last))
        _, exact = stack.recur(0, exact, path_to(tree, 0, int(last)))
    assert_near(stack.state(0, 1)[1], exact[1], 1e-5)


@both
@torch.no_grad()
def test_two_rounds_match_the_transformers_layer(ops, device):
    config = Qwen3_5TextConfig(
        hidden_size=32, linear_num_key_heads=2, linear_num_value_heads=4,
        linear_key_head_dim=16, linear_value_head_dim=32,
    )  # fmt: skip
    layer = Qwen3_5GatedDeltaNet(config, 0)
    layer.A_log.fill_(-2)
    weights = Weights(*(x.to(device) for x in (layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias)))
    states = States(torch.zeros(1, 1, 192, 3, device=device), torch.zeros(1, 1, 4, 32, 16, device=device))
    saved = Saved(torch.empty(1, 12, 192, device=device), torch.empty(1, 12, 4, 2, device=device))
    slots, history = torch.tensor([0], device=device), torch.empty(0, 32)
    for _ in range(2):
        tree, hidden = make_trees(["random"], 12, 6, device), torch.randn(12, 32)
        inputs = [p(hidden).to(device) for p in (layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b)]
        core = ops.gdn_verify(
            *inputs,
            weights,
            States(*(x[0] for x in states)),
            slots,
            tree,
            Saved(*(x[0] for x in saved)),
        )
        gated = layer.norm(core.cpu().view(-1, 32), layer.in_proj_z(hidden).view(-1, 32))
        for node, output in enumerate(layer.out_proj(gated.view(12, -1))):
            sequence = torch.cat([history, hidden[path_to(tree, 0, node)]])
            torch.testing.assert_close(output, layer(sequence[None])[0, -1], atol=1e-4, rtol=1e-4)
        ops.gdn_commit(saved, weights.conv[None], states, tree, PathEnds(slots, slots + 11))
        history = torch.cat([history, hidden[path_to(tree, 0, 11)]])
