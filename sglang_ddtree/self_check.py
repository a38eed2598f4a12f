"""At start, compare a branching round with the same tokens run as a plain sequence.

A fault in tree verification gives fluent, wrong text, and often on one backend or GPU only. So
the loaded model runs one path three ways: by SGLang's prefill, as a chain in a verify pass, and
as the last branch of a full tree. The first two differ only by rounding, which sets the
tolerance for this dtype, quantization and hardware.
"""

import copy
import logging
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from ddtree_kernels.ops import ops_for
from ddtree_kernels.tree import Tree
from sglang_ddtree.backends.hybrid import gdn_layers
from sglang_ddtree.errors import RefusedError
from sglang_ddtree.rehearsal import ordinary_tokens, prefilled
from sglang_ddtree.settings import SELF_CHECK

logger = logging.getLogger(__name__)

_PROMPT_LEN = 8  # short, so that a wrongly visible node gets a real share of attention
_DEPTH = 4
_MARGIN = 3  # how many times the rounding error a real fault must be
_MOST_ROUNDING = 0.8  # 4-bit activations give about 0.4, and unrelated logits about 1.4


def _distances(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Per row of [R, V], the error relative to the spread of the expected logits."""
    logits, expected = (x.float() - x.float().mean(1, keepdim=True) for x in (logits, expected))
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf)


class _Trial:
    def __init__(self, scheduler: Any, nodes: int) -> None:
        self.scheduler, self.worker = scheduler, scheduler.draft_worker
        self.worker.use_width(nodes)
        self.nodes, self.block = nodes, self.worker.scorer.longest_path(nodes)
        self.depth = min(_DEPTH, self.block - 1, max(1, (self.nodes - 1) // 2))
        vocab = self.worker.model_runner.model_config.vocab_size
        self.words, self.random = ordinary_tokens(vocab), random.Random(0)
        self.prompt = self.draw(_PROMPT_LEN)
        self.path, self.sequel = self.draw(self.depth + 1), self.draw(self.depth + 1)
        self.branch = [0, *range(self.nodes - self.depth, self.nodes)]

    def draw(self, count: int) -> list[int]:
        return self.random.choices(self.words, k=count)

    def plain(self, before: list[int], tokens: list[int]) -> torch.Tensor:
        """The logits after each of `tokens`, each from a prefill of its own."""
        rows = []
        for end in range(1, len(tokens) + 1):
            with prefilled(self.scheduler, [before + tokens[:end]]) as (_, logits):
                rows.append(logits)
        return torch.cat(rows)

    def verify(self, batch: Any, tokens: list[int], nodes: Sequence[int]) -> torch.Tensor:
        """The logits of `tokens` as a path through `nodes`; fresh decoys hang from the root."""
        parents, all_tokens = (
            torch.zeros(1, self.nodes, dtype=torch.int64),
            torch.tensor([self.draw(self.nodes)]),
        )
        parents[0, list(nodes)] = torch.tensor([-1, *nodes[:-1]])
        all_tokens[0, list(nodes)] = torch.tensor(tokens)
        self.tree = self.worker.trees[self.nodes].first(1)
        for buffer, field in zip(
            self.tree,
            Tree.from_parents(parents, self.block)._replace(tokens=all_tokens),
            strict=True,
        ):
            buffer.copy_(field)
        self.verified, self.window = copy.copy(batch), self.worker.open_window(batch)
        positions = self.worker.positions(batch, self.tree)
        result = self.worker.run_target(self.verified, self.window, self.tree.tokens, positions)
        return result.logits_output.next_token_logits[list(nodes)]

    def commit_branch(self, batch: Any) -> bool:
        """Accept the branch of the last `verify`; returns whether its KV reached the front."""
        runner = self.worker.model_runner
        layers = [m.layer_id for m in runner.model.modules() if isinstance(m, RadixAttention)]
        caches = [
            x.view(torch.uint8)
            for layer in layers
            for x in runner.token_to_kv_pool.layer_router.read(layer).kv()
        ]
        slots = self.window.slots[0]
        expected = [cache[slots[self.branch]] for cache in caches]

        # Tokens are replaced by node numbers, which no decoy shares.
        numbered = self.tree._replace(tokens=torch.arange(self.nodes, device=slots.device)[None])
        picks = torch.full((1, self.nodes), -1)
        picks[0, self.branch[:-1]] = torch.tensor(self.branch[1:])
        path = ops_for(slots.device).follow(numbered, picks.to(slots.device))
        self.worker.commit(self.verified, self.window, path)
        batch.seq_lens = batch.seq_lens + len(self.branch)
        batch.seq_lens_cpu = batch.seq_lens_cpu + len(self.branch)
        front = slots[: len(self.branch)]
        return all(torch.equal(cache[front], rows) for cache, rows in zip(caches, expected, strict=True))

    def faults(self) -> Iterator[str]:
        """The first fault is the likeliest cause of any others."""
        expected = self.plain(self.prompt, self.path)
        expected_sequel = self.plain(self.prompt + self.path, self.sequel)
        chain, runner = range(self.depth + 1), self.worker.model_runner
        with prefilled(self.scheduler, [self.prompt]) as (batch, _):
            errors = _distances(self.verify(batch, self.path, chain), expected)
            self.rounding, self.worst = float(errors.max()), 0.0
            if errors.median() > _MOST_ROUNDING:
                yield f"the verify pass itself (a chain's logits are off by {errors.median():.0%})"

            first, second = (self.verify(batch, self.path, self.branch)[1:] for _ in range(2))
            yield from self.differ("the tree mask, as a node depends on other branches", first, second)
            yield from self.differ("the positions of nodes", second, expected[1:])
            if not self.commit_branch(batch):
                yield "the move of the accepted path's KV"
            part = (
                "the commit of recurrent state" if gdn_layers(runner) else "the positions of accepted nodes"
            )
            yield from self.differ(part, self.verify(batch, self.sequel, chain), expected_sequel)

    def differ(self, part: str, logits: torch.Tensor, expected: torch.Tensor) -> Iterator[str]:
        # The median ignores a row where rounding has switched an expert.
        error = float(_distances(logits, expected).median())
        self.worst = max(self.worst, error)
        if error > _MARGIN * max(self.rounding, torch.finfo(self.worker.model_runner.dtype).eps, 1e-4):
            yield f"{part} (logits are off by {error:.2%}, and rounding by {self.rounding:.2%})"


@torch.no_grad()
def check(scheduler: Any) -> None:
    """Raise `RefusedError` unless trees give this model's own logits. The pools must be idle."""
    worker = scheduler.draft_worker
    for nodes in sorted({worker.widths.base, max(worker.padded_sizes(1))}):
        _check_width(scheduler, nodes)


def _check_width(scheduler: Any, nodes: int) -> None:
    started, trial = time.perf_counter(), _Trial(scheduler, nodes)
    if faults := list(trial.faults()):
        raise RefusedError(
            "in its self-check a tree gave other results than plain decoding. "
            f"The likely fault is in {faults[0]}",
            "Try another --attention-backend or --disable-cuda-graph, and report this with your GPU's "
            f"name. To serve regardless, at the risk of wrong text, pass {SELF_CHECK.flag} off",
        )
    logger.info(
        "DDTREE passed its self-check at budget %d in %.1f s: "
        "a tree's logits are off by %.2g, a chain's by at most %.2g.",
        nodes - 1, time.perf_counter() - started, trial.worst, trial.rounding,
    )  # fmt: skip
