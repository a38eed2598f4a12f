"""Our kernels beside SGLang's and FlashInfer's, at Qwen3.6-27B's shapes, timed as graph replays."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from triton.testing import do_bench_cudagraph

from bench.record import RESULTS, Record, quantiles
from ddtree_kernels import attention, gdn
from ddtree_kernels.evidence import Drafts
from ddtree_kernels.ops import KERNELS
from ddtree_kernels.sample import DRAWS, Law
from ddtree_kernels.tree import Growth, Tree
from sglang_ddtree import scorers

BLOCK = 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    vocab: int = 248320
    gdn_layers: int = 48
    gdn_heads: tuple[int, int] = (16, 48)
    attention_layers: int = 16
    rows: tuple[int, ...] = (64, 32, 16, 128, 256)
    batches: tuple[int, ...] = (1, 4, 32)
    contexts: tuple[int, ...] = (1024, 16384, 131072)


@dataclasses.dataclass
class Case:
    """A target, where there is one, is the most that ours may take: in ms, or relative to the peer's."""

    labels: dict[str, Any]
    ours: Callable[[], Any]
    peer: Callable[[], Any] | None = None
    most_ms: float | None = None
    most_share: float | None = None
    most_added_ms: float | None = None


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _logits(rows: int, vocab: int) -> torch.Tensor:
    """Peaked as a language model's are: a Zipf law over a random order of the vocabulary."""
    ranks = torch.rand(rows, vocab, device="cuda").argsort(1) + 1
    return -(1.3 + 2 * torch.rand(rows, 1, device="cuda")) * ranks.log()


class _Round:
    """A batch of drafted trees, with target logits that follow each tree for some nodes."""

    def __init__(self, bs: int, nodes: int, vocab: int) -> None:
        self.roots = torch.zeros(bs, dtype=torch.int64, device="cuda")
        self.draft_logits = _logits(bs * (BLOCK - 1), vocab).bfloat16().view(bs, BLOCK - 1, vocab)
        self.tree = Tree.empty(bs, nodes, BLOCK, "cuda")
        self.growth = Growth.empty(bs, nodes, "cuda")
        self.build()
        requests = torch.arange(bs, device="cuda")[:, None]
        self.logits = self.draft_logits[requests, self.tree.depths.clamp(max=BLOCK - 2)].flatten(0, 1).float()

    def build(self) -> None:
        bs, nodes = self.tree.tokens.shape
        found = KERNELS.top_candidates(self.draft_logits.flatten(0, 1), nodes - 1)
        KERNELS.build_tree(self.roots, *(x.view(bs, BLOCK - 1, -1) for x in found[:2]), self.growth)
        KERNELS.link(self.growth, self.tree)

    def accept(self, top_k: int = 1 << 30, top_p: float = 1.0) -> Callable[[], Any]:
        ones = torch.ones(len(self.roots), device="cuda")
        settings = ones, torch.full_like(ones, top_k, dtype=torch.int32), ones * top_p, ones * 0
        noise = torch.empty(len(ones), BLOCK, DRAWS, device="cuda")
        return lambda: KERNELS.accept(self.tree, self.logits, Law(*settings, noise.uniform_()))


def build_cases(sizes: Sizes) -> Iterator[Case]:
    """uno_tree.py allows only 32 candidates a position at 64 rows; ours ranks 63.

    Its top-k is FlashInfer's, which can take over 10 minutes to compile, so rows with torch's come
    first. Only the later rows count for the target.
    """
    from sglang.kernels.ops.speculative import uno_tree

    nodes = sizes.rows[0]
    top_ks = {
        "torch": lambda logits, k, **_: logits.topk(k),
        "flashinfer": uno_tree._flashinfer_top_k,
    }
    for library, uno_tree._flashinfer_top_k in top_ks.items():
        for bs in sizes.batches:
            trees = _Round(bs, nodes, sizes.vocab)
            peer = functools.partial(
                uno_tree.build_uno_tree_proposal, trees.roots, trees.draft_logits,
                max_nodes=nodes, candidate_top_k=32, temperature=1.0,
            )  # fmt: skip
            labels = dict(batch=bs, rows=nodes, peer_top_k=library)
            yield Case(labels, trees.build, peer, most_share=0.5 if library == "flashinfer" else None)


def _stock_sampling(
    trees: _Round, from_logits: bool, top_k: int | None, top_p: float | None
) -> Callable[[], None]:
    from sgl_kernel import top_k_renorm_prob, top_p_renorm_prob
    from sglang.kernels.ops.sampling import softmax
    from sglang.kernels.ops.speculative.verify_sampling import tree_speculative_sampling_target_only

    tree = trees.tree
    bs, nodes = tree.tokens.shape
    ints = lambda *shape: torch.zeros(shape, dtype=torch.int32, device="cuda")  # noqa: E731
    fixed = dict(
        predicts=ints(bs * nodes), accept_index=ints(bs, BLOCK), accept_token_num=ints(bs),
        candidates=tree.tokens, retrive_index=torch.arange(bs * nodes, device="cuda").view(bs, nodes),
        retrive_next_token=tree.first_child, retrive_next_sibling=tree.next_sibling,
        uniform_samples=torch.rand(bs, nodes, device="cuda"),
        uniform_samples_for_final_sampling=torch.rand(bs, device="cuda"),
        threshold_single=1.0, threshold_acc=1.0, deterministic=True,
    )  # fmt: skip
    temperatures = torch.ones(bs, 1, device="cuda")

    def probabilities() -> dict[str, torch.Tensor]:
        probs = softmax(trees.logits, temperatures=temperatures, rows_per_request=nodes)
        if top_k and top_p:
            probs = top_k_renorm_prob(top_p_renorm_prob(probs, top_p), top_k)
        return dict(
            target_probs=probs.view(bs, nodes, -1),
            draft_probs=torch.zeros_like(probs).view(bs, nodes, -1),
        )

    ready = None if from_logits else probabilities()
    return lambda: tree_speculative_sampling_target_only(**fixed, **(ready or probabilities()))


def accept_cases(sizes: Sizes) -> Iterator[Case]:
    """Ours always starts from logits. The peer does too, except in the row that times its kernel alone."""
    nodes = sizes.rows[0]
    for bs in sizes.batches:
        trees, labels = _Round(bs, nodes, sizes.vocab), dict(batch=bs, rows=nodes)
        yield Case(labels | {"law": "greedy"}, lambda: KERNELS.accept(trees.tree, trees.logits, None))
        for law, ours, peer in (
            ("temperature", trees.accept(), (True, None, None)),
            ("temperature, peer's kernel alone", trees.accept(), (False, None, None)),
            ("top-k 20, top-p 0.95", trees.accept(20, 0.95), (True, 20, 0.95)),
        ):
            yield Case(labels | {"law": law}, ours, _stock_sampling(trees, *peer), most_share=0.5)


def overhead_cases(sizes: Sizes) -> Iterator[Case]:
    """Build, sampled acceptance and the KV move together."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    nodes = sizes.rows[0]
    pool = MHATokenToKVPool(
        max(sizes.batches) * nodes, 1, torch.bfloat16, 4, 256, sizes.attention_layers, "cuda", False,
        enable_kv_cache_copy=True,
    )  # fmt: skip
    for bs in sizes.batches:
        trees, slots = (
            _Round(bs, nodes, sizes.vocab),
            torch.arange(bs * nodes, device="cuda").view(bs, nodes),
        )
        accept = trees.accept(20, 0.95)

        def ours() -> None:
            trees.build()
            pool.move_kv_cache(slots[:, :BLOCK].flatten(), slots.gather(1, accept().nodes).flatten())

        yield Case(dict(batch=bs, rows=nodes), ours, most_ms=0.3 if bs == 1 else None)


def scoring_cases(sizes: Sizes) -> Iterator[Case]:
    """The mixed scorer's growing and learning, beside the marginal tree's building, by length of text."""
    nodes = sizes.rows[0]
    for bs, context in [*((bs, sizes.contexts[0]) for bs in sizes.batches), (1, 2 * sizes.contexts[-1])]:
        trees, requests = _Round(bs, nodes, sizes.vocab), torch.arange(bs, device="cuda")
        table = torch.randint(1 << 62, (1 << 20, 4), device="cuda")
        scorer = scorers.Mixed(scorers.Sizes(bs, bs, nodes, BLOCK, sizes.vocab, context, "cuda"), table)
        for request in range(bs):
            scorer.admit(request, torch.randint(sizes.vocab, (context,), device="cuda"), sampled=False)
        path, limits = trees.accept()(), torch.tensor([nodes, BLOCK], dtype=torch.int32, device="cuda")

        def ours() -> None:
            found = KERNELS.top_candidates(trees.draft_logits.flatten(0, 1), scorer.k)
            drafts = Drafts(trees.roots, requests, *(x.view(bs, BLOCK - 1, -1) for x in found[:2]))
            scorer.grow(drafts, limits, trees.growth)
            KERNELS.link(trees.growth, trees.tree)
            scorer.learn(requests, path, requests)

        yield Case(dict(batch=bs, rows=nodes, context=context), ours, trees.build, most_added_ms=0.2)


class _GdnLayers:
    """Verify in every layer, then commit each tree's deepest node."""

    def __init__(self, sizes: Sizes, bs: int, nodes: int) -> None:
        (self.key_heads, heads), layers, rows = sizes.gdn_heads, sizes.gdn_layers, bs * nodes
        channels = (2 * self.key_heads + heads) * 128
        self.tree = _Round(bs, nodes, 1024).tree
        self.inputs = _random(rows, channels), _random(rows, heads), _random(rows, heads)
        self.weights = gdn.Weights(_random(channels, 4), _random(heads, dtype=torch.float32), _random(heads))
        self.states = gdn.States(
            _random(layers, bs, channels, 3),
            _random(layers, bs, heads, 128, 128, dtype=torch.float32),
        )
        self.saved = gdn.Saved(
            _random(layers, rows, channels), _random(layers, rows, heads, 2, dtype=torch.float32)
        )
        self.slots, self.last = (
            torch.arange(bs, dtype=torch.int32, device="cuda"),
            self.tree.depths.argmax(1),
        )

    def ours(self) -> None:
        for windows, matrices, *saved in zip(*self.states, *self.saved, strict=True):
            KERNELS.gdn_verify(
                *self.inputs,
                self.weights,
                gdn.States(windows, matrices),
                self.slots,
                self.tree,
                gdn.Saved(*saved),
            )
        conv = torch.stack([self.weights.conv] * len(self.saved.inputs))
        KERNELS.gdn_commit(self.saved, conv, self.states, self.tree, gdn.PathEnds(self.slots, self.last))

    def stock(self) -> Callable[[], None]:
        from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter
        from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
        from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

        (bs, nodes), (inputs, a, b), slots = self.tree.tokens.shape, self.inputs, self.slots
        per_node = [x.new_zeros((len(x), bs, nodes, *x.shape[2:])) for x in self.states]
        parents, kernel = torch.empty_like(self.tree.parents), TritonGDNKernel()
        starts = torch.arange(bs + 1, dtype=torch.int32, device="cuda") * nodes

        def run() -> None:
            for windows, matrices, node_windows, node_matrices in zip(*self.states, *per_node, strict=True):
                mixed = causal_conv1d_update(
                    inputs.view(bs, nodes, -1).mT, windows, self.weights.conv, None, "silu",
                    conv_state_indices=slots, intermediate_conv_window=node_windows,
                    intermediate_state_indices=slots,
                    retrieve_next_token=self.tree.first_child, retrieve_next_sibling=self.tree.next_sibling,
                    retrieve_parent_token=parents,
                ).mT.view(1, bs * nodes, -1, 128)  # fmt: skip
                kernel.target_verify(
                    *self.weights[1:], *mixed.split([self.key_heads, self.key_heads, a.shape[1]], 2), a, b,
                    ssm_states=matrices, cache_indices=slots, query_start_loc=starts, cache_steps=nodes,
                    intermediate_states_buffer=node_matrices, intermediate_state_indices=slots,
                    retrieve_parent_token=parents,
                )  # fmt: skip
            scatter.fused_conv_window_scatter_with_mask(self.states.windows, per_node[0], slots, self.last)
            scatter.fused_mamba_state_scatter_with_mask(self.states.matrices, per_node[1], slots, self.last)

        return run


def gdn_cases(sizes: Sizes) -> Iterator[Case]:
    for nodes in sizes.rows:
        for bs in sizes.batches:
            layers = _GdnLayers(sizes, bs, nodes)
            # The peer's states per node take 36 GiB at batch 4 and 64 rows.
            peer = layers.stock() if nodes == sizes.rows[0] and bs <= 4 else None
            most_ms = 0.8 if (bs, nodes) == (1, 32) else None
            yield Case(dict(batch=bs, rows=nodes), layers.ours, peer, most_ms, 0.2 if peer else None)


def attention_cases(sizes: Sizes) -> Iterator[Case]:
    """One layer at batch 1. The peer is FlashInfer's causal attention over the same rows and keys."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    from sglang_ddtree.backends.libraries import FlashInferPrefix, workspaces_from

    nodes = sizes.rows[0]
    tree, queries = _Round(1, nodes, 1024).tree, _random(nodes, 24, 256)
    workspace = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for context in sizes.contexts:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            keys, values = _random(2, context + nodes, 4, 256).to(dtype)
            cache = attention.Layer(keys, values, 1 / 16)
            slots = torch.arange(context + nodes, dtype=torch.int32, device="cuda")
            prefix = attention.Prefix(slots, slots[:1], slots[context : context + 1])
            block = attention.Block(slots[context:].long(), tree.depths, tree.mask)
            shapes = dict(
                num_qo_heads=24,
                num_kv_heads=4,
                head_dim_qk=256,
                q_data_type=queries.dtype,
                kv_data_type=dtype,
            )
            library = FlashInferPrefix(
                workspaces_from(workspace), slots, torch.zeros_like(slots[:2]), graphed=True
            )
            library.plan(torch.tensor([context]), nodes, **shapes)
            causal = BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
            query_starts, key_starts, ones = (
                torch.tensor(x).int() for x in ([0, nodes], [0, len(slots)], [1])
            )
            causal.plan(query_starts, key_starts, slots, ones, page_size=1, causal=True, **shapes)
            for backend, ours in {
                "flashinfer": lambda: attention.attend_block(
                    queries, cache, block, library.attend(queries, cache)
                ),
                "triton": lambda: attention.attend_tree(queries, cache, prefix, block),
            }.items():
                labels = dict(backend=backend, context=context, cache=str(dtype), rows=nodes)
                most_share = 1.2 if context == 131072 else None
                yield Case(labels, ours, lambda: causal.run(queries, cache[:2]), most_share=most_share)


SUITES = {
    "build": build_cases,
    "accept": accept_cases,
    "overhead": overhead_cases,
    "scoring": scoring_cases,
    "gdn": gdn_cases,
    "attention": attention_cases,
}


def _time(run: Callable[[], Any]) -> dict[str, float]:
    return quantiles(do_bench_cudagraph(run, rep=20, return_mode="all"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--out", type=Path, default=RESULTS / "kernels.json")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    record = Record(options.out, block=BLOCK, **dataclasses.asdict(Sizes()))
    for suite in options.suites:
        for case in SUITES[suite](Sizes()):
            ours, peer = _time(case.ours), _time(case.peer) if case.peer else None
            limit = case.most_ms or (peer and case.most_share and peer["p50"] * case.most_share)
            limit = limit or (peer and case.most_added_ms and peer["p50"] + case.most_added_ms)
            target = {"target_ms": round(limit, 4), "met": ours["p50"] <= limit} if limit else {}
            record.add(suite=suite, **case.labels, ours_ms=ours, peer_ms=peer, **target)


if __name__ == "__main__":
    main()
