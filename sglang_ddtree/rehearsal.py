"""A request of our own in an idle scheduler, which no client and no cache ever sees."""

import contextlib
from array import array
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.sampling.sampling_params import SamplingParams


@contextlib.contextmanager
def prefilled(scheduler: Any, tokens: list[int]) -> Iterator[tuple[ScheduleBatch, torch.Tensor]]:
    """Yield a batch of one that is ready for its first round, and its last logits [1, V]."""
    worker, cache = scheduler.draft_worker, scheduler.tree_cache
    request = Req("ddtree-rehearsal", "", array("q", tokens), SamplingParams(temperature=0))
    request.init_next_round_input(cache)
    request.logprob_start_len, request.extend_end = -1, len(tokens)
    batch = ScheduleBatch.init_new(
        [request],
        scheduler.req_to_token_pool,
        scheduler.token_to_kv_pool_allocator,
        cache,
        scheduler.model_config,
        scheduler.spec_algorithm,
    )
    batch.prepare_for_extend()
    worker.model_runner.sampling_params_pool.write(batch.reqs)
    scheduler._set_sampling_launch_state(batch)
    batch.input_ids, batch.prefill_input_ids_cpu = torch.tensor(tokens, device=worker.device), None
    result = worker.forward_batch_generation(batch)
    batch.spec_info = result.next_draft_input
    batch.prepare_for_decode()
    yield batch, result.logits_output.next_token_logits.clone()
    torch.get_device_module(worker.device).synchronize()
    release_kv_cache(request, cache, checkpoint=False)
