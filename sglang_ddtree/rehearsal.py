"""Requests of our own in an idle scheduler, which no client and no cache ever sees."""

import contextlib
import copy
from array import array
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.sampling.sampling_params import SamplingParams


def ordinary_tokens(vocab: int) -> range:
    """The first ids of a large vocabulary are special or single bytes."""
    return range(min(vocab // 8, 1000), min(vocab, 8000))


@contextlib.contextmanager
def prefilled(scheduler: Any, prompts: list[list[int]]) -> Iterator[tuple[ScheduleBatch, torch.Tensor]]:
    """Yield a batch that is ready for its first round, and its last logits [bs, V]."""
    worker, cache, requests = scheduler.draft_worker, scheduler.tree_cache, []
    for index, tokens in enumerate(prompts):
        request = Req(f"ddtree-rehearsal-{index}", "", array("q", tokens), SamplingParams(temperature=0))
        request.init_next_round_input(cache)
        request.logprob_start_len, request.extend_end = -1, len(tokens)
        requests.append(request)
    batch = ScheduleBatch.init_new(
        list(requests),
        scheduler.req_to_token_pool,
        scheduler.token_to_kv_pool_allocator,
        cache,
        scheduler.model_config,
        spec_algorithm=scheduler.spec_algorithm,
    )
    batch.prepare_for_extend()
    worker.model_runner.sampling_params_pool.write(batch.reqs)
    scheduler._set_sampling_launch_state(batch)
    tokens = [token for prompt in prompts for token in prompt]
    batch.input_ids, batch.prefill_input_ids_cpu = torch.tensor(tokens, device=worker.device), None
    result = worker.forward_batch_generation(batch)
    batch.spec_info = result.next_draft_input
    batch.prepare_for_decode()
    yield batch, result.logits_output.next_token_logits.clone()
    torch.get_device_module(worker.device).synchronize()
    for request in requests:
        release_kv_cache(request, cache, checkpoint=False)


@contextlib.contextmanager
def stretched(scheduler: Any, batch: ScheduleBatch, length: int) -> Iterator[ScheduleBatch]:
    """A batch of one request, as if it had `length` tokens. It borrows slots, so only its time is real."""
    row = scheduler.req_to_token_pool.req_to_token[batch.reqs[0].kv.req_pool_idx]
    own, longer, end = row.clone(), copy.copy(batch), length + get_decode_ahead()
    row[:end] = torch.arange(end, device=row.device) + scheduler.page_size  # page 0 is for padding
    longer.seq_lens, longer.seq_lens_cpu = (
        torch.full_like(x, length) for x in (batch.seq_lens, batch.seq_lens_cpu)
    )
    yield longer
    row.copy_(own)
