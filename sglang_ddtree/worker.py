"""The round: draft, build, verify, accept, commit."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify

from ddtree_kernels.accept import Accepted
from ddtree_kernels.tree import Tree
from sglang_ddtree.backends.assembly import batch_capacity, serve_drafts, serve_trees
from sglang_ddtree.host import DFlashHost, Window
from sglang_ddtree.proposer import Proposer
from sglang_ddtree.refusals import check_loaded
from sglang_ddtree.sampling import RoundSampling, compile_acceptance

logger = logging.getLogger(__name__)


class DDTreeWorker(DFlashHost):
    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        target, drafter = self.model_runner, self.draft_model_runner
        check_loaded(target)
        check_loaded(drafter)
        self.trees = Tree.empty(batch_capacity(target), self.nodes, self.block_size, self.device)
        serve_trees(target, self.nodes, lambda batch: self.trees.first(batch.batch_size))
        serve_drafts(drafter, self.block_size)
        vocab = target.model_config.vocab_size
        self.draft_tail = Proposer(self.trees, self.draft_head, vocab, self.draft_logits)
        # Tensor-parallel ranks share this seed and the logits, so they agree without a broadcast.
        # The server's own seed would repeat the noise with which prefill samples.
        self.generator = torch.Generator(self.device).manual_seed(self.target_worker.random_seed + 1)
        logger.info("DDTREE verifies %d nodes from a draft block of %d.", self.nodes - 1, self.block_size)

    def prewarm_sampling(self) -> Any:
        compile_acceptance(self.trees.first(1), self.model_runner.model_config.vocab_size)
        return self.model_runner.prewarm_sampling()

    def forward_batch_generation(
        self, batch: ScheduleBatch, on_publish: Callable | None = None, **kwargs: Any
    ) -> GenerationBatchResult:
        if not batch.forward_mode.is_decode():
            return super().forward_batch_generation(batch, on_publish, **kwargs)

        window = self.open_window(batch)
        drafted = self.run_drafter(batch, window)
        if drafted.hidden is not None:
            self.draft_tail(drafted.hidden, window.tokens[:, : self.block_size].flatten())
        tree = self.trees.first(len(batch.seq_lens))

        positions = self.positions(batch, tree)
        sampling = RoundSampling(self.model_runner.sampling_pipeline, batch, tree, positions)
        verified = self.run_target(batch, window, tree.tokens, positions)
        output = verified.logits_output
        path, emitted = sampling.accept(output, self.target_worker.sampling_barrier, self.generator)

        self.commit(batch, window, path, emitted.accept_lens)
        if on_publish is not None:
            on_publish(emitted.new_seq_lens)
        hidden = output.hidden_states.index_select(0, path.rows.flatten())
        self.feed_drafter(drafted, hidden, emitted.accept_lens)
        return self.close_round(verified, emitted)

    def positions(self, batch: ScheduleBatch, tree: Tree) -> torch.Tensor:
        return batch.seq_lens[:, None] + tree.depths

    def commit(self, batch: ScheduleBatch, window: Window, path: Accepted, lens: torch.Tensor) -> None:
        """Move the path's KV to the window's front, and advance recurrent state along it."""
        front = window.slots[:, : self.block_size].flatten()
        self.model_runner.token_to_kv_pool.move_kv_cache(front, window.slots.gather(1, path.nodes).flatten())
        commit_mamba_states_after_verify(self.target_worker, batch, lens, path.rows, self.nodes)
