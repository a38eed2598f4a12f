"""The round: draft, build, verify, accept, commit, learn."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify

from ddtree_kernels.accept import Accepted
from ddtree_kernels.tree import Tree
from sglang_ddtree.equipment import EquippedHost
from sglang_ddtree.host import Window
from sglang_ddtree.sampling import RoundSampling


class DDTreeWorker(EquippedHost):
    def forward_batch_generation(
        self, batch: ScheduleBatch, on_publish: Callable | None = None, **kwargs: Any
    ) -> GenerationBatchResult:
        if batch.forward_mode.is_decode():
            context = sum(request.seqlen for request in batch.reqs)
            self.use_width(self.sizer.choose(batch.batch_size(), context))
            return self.run_round(batch, on_publish)
        result = super().forward_batch_generation(batch, on_publish, **kwargs)
        if self.scorer.reads_text:
            for request, text in self.finished_prompts(batch, result.next_token_ids):
                self.scorer.admit(request.kv.req_pool_idx, text, request.sampling_params.top_k > 1)
        return result

    def run_round(self, batch: ScheduleBatch, on_publish: Callable | None = None) -> GenerationBatchResult:
        window, requests = self.open_window(batch), batch.req_pool_indices
        if (drafted := self.run_drafter(batch, window)) is not None:
            self.draft_tail(drafted, window.tokens[:, : self.block_size].flatten(), requests)
        tree = self.trees[self.nodes].first(len(requests))
        self.draft_tail.write(tree)

        positions = self.positions(batch, tree)
        sampling = RoundSampling(self.model_runner.sampling_pipeline, batch, tree, positions)
        verified = self.run_target(batch, window, tree.tokens, positions)
        output = verified.logits_output
        path, emitted = sampling.accept(output, self.target_worker.sampling_barrier, self.generator)

        self.commit(batch, window, path)
        if on_publish is not None:
            on_publish(emitted.new_seq_lens)
        self.feed_drafter(window, output.hidden_states.index_select(0, path.rows.flatten()), path.lens)
        self.scorer.learn(requests, path, emitted.new_seq_lens)
        self.ledger.add(tree, path, self.draft_tail.first_choices[: len(requests)])
        return self.close_round(verified, emitted)

    def positions(self, batch: ScheduleBatch, tree: Tree) -> torch.Tensor:
        return batch.seq_lens[:, None] + tree.depths

    def commit(self, batch: ScheduleBatch, window: Window, path: Accepted) -> None:
        """Move the path's KV to the window's front, and advance recurrent state along it."""
        front = window.slots[:, : path.nodes.shape[1]].flatten()
        self.model_runner.token_to_kv_pool.move_kv_cache(front, window.slots.gather(1, path.nodes).flatten())
        commit_mamba_states_after_verify(self.target_worker, batch, path.lens, path.rows, self.nodes)

    def on_verify_complete_cpu(self, *_: Any, **__: Any) -> None:
        """The scheduler calls this when a round's result has reached the host."""
        counts = self.ledger.settle()
        self.sizer.observe(counts.by_width, counts.by_node)
        if self.metrics is not None:
            self.metrics.observe(counts)
