"""What a round works with, made at start: its scorer, and each width's buffers and graphs."""

import bisect
import logging
from typing import Any

import torch
from sglang.srt.runtime_context import get_device, get_exec, get_model, get_spec

from ddtree_kernels.tree import Tree
from sglang_ddtree import settings, table
from sglang_ddtree.backends.assembly import batch_capacity, serve_drafts, serve_trees
from sglang_ddtree.drafters.admission import prepare_command
from sglang_ddtree.host import DFlashHost
from sglang_ddtree.ledger import Ledger
from sglang_ddtree.metrics import Metrics
from sglang_ddtree.proposer import Proposer
from sglang_ddtree.refusals import check_loaded
from sglang_ddtree.sampling import compile_acceptance
from sglang_ddtree.scorers import Marginal, Mixed, Sizes
from sglang_ddtree.sizer import Sizer
from sglang_ddtree.widths import Widths

logger = logging.getLogger(__name__)


def widths_of(runner: Any) -> Widths:
    block, vocab = get_spec().speculative_dflash_block_size, runner.model_config.vocab_size
    return Widths.plan(settings.read_budget(), get_device().device, block, vocab)


class EquippedHost(DFlashHost):
    metrics: Metrics | None = None

    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        target, drafter = self.model_runner, self.draft_model_runner
        check_loaded(target)
        check_loaded(drafter)
        self.widths, self.capacity = widths_of(target), batch_capacity(target)
        widest, rows = self.widths.every[-1], self.widths.rows(self.capacity)
        self.scorer = self._make_scorer(widest)
        self.trees = {
            nodes: Tree.empty(
                min(self.capacity, rows // nodes), nodes, self.scorer.longest_path(nodes), self.device
            )
            for nodes in self.widths.every
        }
        self.graphs: dict[int, Any] = {}
        serve_trees(
            target, rows, lambda batch: self.trees[batch.spec_info.draft_token_num].first(batch.batch_size)
        )
        serve_drafts(drafter, self.block_size)
        pairs = self.draft_pairs if self.selector is not None and self.scorer.uses_pairs else None
        self.draft_tail = Proposer(self.scorer, self.draft_head, self.draft_logits, pairs)
        self.draft_tail.limit(self.trees[self.nodes])

        check = prepare_command(get_spec().speculative_draft_model_path, get_model().model_path, "--measure")
        columns = max(widest, self.block_size)
        self.ledger = Ledger(columns, self.device, f"Check its layer ids and mask token with: {check}")
        self.sizer = Sizer(self.widths.base, columns)
        # Tensor-parallel ranks share this seed and the logits, so they agree without a broadcast.
        # The server's own seed would repeat the noise with which prefill samples.
        self.generator = torch.Generator(self.device).manual_seed(self.target_worker.random_seed + 1)
        logger.info(
            "DDTREE verifies %s nodes from a draft block of %d, with the %s scorer.",
            " or ".join(str(nodes - 1) for nodes in self.trees), self.block_size, settings.SCORER.choice(),
        )  # fmt: skip

    def _make_scorer(self, widest: int) -> Marginal:
        requests, context = self.model_runner.req_to_token_pool.req_to_token.shape
        vocab = self.model_runner.model_config.vocab_size
        sizes = Sizes(self.capacity, requests, widest, self.block_size, vocab, context, self.device)
        if settings.SCORER.choice() == "marginal":
            return Marginal(sizes)
        path = settings.read_table()
        # A round can leave one checkpoint of recurrent state, so a path must not cross two.
        return Mixed(sizes, table.read(path) if path else None, get_exec().mamba.mamba_track_interval)

    def capture_other_widths(self) -> None:
        """If SGLang has just captured the base width's graphs, at start or for new weights."""
        base = self.model_runner.decode_cuda_graph_runner
        if self.device == "cpu" or base is None or base in self.graphs.values():
            return
        for old in self.graphs.values():
            old.backend.cleanup()
        self.graphs = {self.widths.base: base}
        for nodes in self.widths.every:
            if nodes not in self.graphs and self.widths.graphed(nodes, base.capture_bs, self.capacity):
                self.graphs[nodes] = graphs = self.capture_target(nodes)
                logger.info("DDTREE captured budget %d at batch sizes %s.", nodes - 1, graphs.capture_bs)

    def init_cuda_graphs(self) -> None:
        self.capture_other_widths()
        self.fed_blocks = sorted(
            {
                bs * self.scorer.longest_path(nodes) // self.block_size
                for nodes, graphs in self.graphs.items()
                for bs in graphs.capture_bs
            }
        )
        super().init_cuda_graphs()

    def prewarm_sampling(self) -> Any:
        """Launch each variant of the kernels outside the graphs, so that no request waits for Triton."""
        runner = self.model_runner
        for trees in self.trees.values() if self.device != "cpu" else ():
            compile_acceptance(trees.first(1), runner.model_config.vocab_size)
            # SGLang's move has a variant for each size. Slot 0 is for padding.
            slots = torch.zeros_like(trees.lineage[:, 0], dtype=torch.int64)
            for bs in range(1, len(slots) + 1):
                runner.token_to_kv_pool.move_kv_cache(slots[:bs].flatten(), slots[:bs].flatten())
        return runner.prewarm_sampling()

    def padded_sizes(self, bs: int) -> dict[int, int]:
        """The widths that can serve a batch, each with the size that it pads the batch to."""
        padded = {
            nodes: graphs.capture_bs[bisect.bisect_left(graphs.capture_bs, bs)]
            for nodes, graphs in sorted(self.graphs.items())
            if bs <= graphs.capture_bs[-1]
        }
        return padded or dict.fromkeys(self.widths.fitting(bs, self.capacity), bs)

    def use_width(self, nodes: int) -> None:
        if nodes in self.graphs:
            self.model_runner.decode_cuda_graph_runner = self.graphs[nodes]
        if nodes != self.nodes:
            self.nodes = nodes
            self.draft_tail.limit(self.trees[nodes])

    def forget_rounds(self) -> None:
        self.scorer.reset()
        self.ledger.reset()
