"""Times rounds on the loaded model at start, by batch size, width and context, for `Sizer`."""

import copy
import itertools
import logging
import math
import random
import time
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree.rehearsal import ordinary_tokens, prefilled, stretched
from sglang_ddtree.widths import LADDER

logger = logging.getLogger(__name__)

_PROMPT_LEN = 16
_LONG_CONTEXT = {"cpu": 2048, "cuda": 65536}
_EAGER_SIZES = (1, 4, 16, 64)  # without graphs a round's time is smooth in the batch size
_PASSES, _ENOUGH_S = range(2, 7), 1.0
_HOPELESS = 4  # times the cheapest round


def _time(worker: Any, batch: Any, width: int) -> float:
    """All ranks get the first rank's time."""
    worker.use_width(width)
    device = torch.get_device_module(worker.device)
    device.synchronize()
    started = time.perf_counter()
    worker.run_round(copy.copy(batch))
    device.synchronize()
    return get_parallel().tp_group.broadcast_object(time.perf_counter() - started)


def _fastest(worker: Any, batch: Any) -> dict[int, float]:
    """By width. Passes go over all widths, so that a stall spoils no one's every run; the first compiles."""
    fastest, spent = dict.fromkeys(worker.padded_sizes(batch.batch_size()), math.inf), 0.0
    for done in range(_PASSES[-1]):
        if done in _PASSES and spent > _ENOUGH_S:
            break
        for width, best in fastest.items():
            if done < _PASSES[0] or best < _HOPELESS * min(fastest.values()):
                fastest[width] = min(best, seconds := _time(worker, batch, width))
                spent += seconds if done else 0
    return fastest


def _measure(scheduler: Any) -> dict[int, dict[int, float]]:
    """Seconds by width, then by batch size."""
    worker, draw = scheduler.draft_worker, random.Random(0)
    words = ordinary_tokens(scheduler.model_config.vocab_size)
    room = scheduler.max_total_num_tokens // (_PROMPT_LEN + get_decode_ahead() + 2 * scheduler.page_size)
    most = max(1, min(scheduler.max_running_requests, room))
    seconds: dict[int, dict[int, float]] = {}
    for bs in [*(size for size in (LADDER if worker.graphs else _EAGER_SIZES) if size < most), most]:
        with prefilled(scheduler, [draw.choices(words, k=_PROMPT_LEN) for _ in range(bs)]) as (batch, _):
            for width, fastest in _fastest(worker, batch).items():
                seconds.setdefault(width, {})[bs] = fastest
    # More work is never faster, so a larger round's time bounds a disturbed one's.
    cells = [(width, bs, own) for width, times in seconds.items() for bs, own in times.items()]
    for width, bs, _ in cells:
        seconds[width][bs] = min(own for wider, larger, own in cells if wider >= width and larger >= bs)
    return seconds


def _per_token(scheduler: Any, measured: dict[int, dict[int, float]]) -> dict[int, float]:
    """By width, the seconds that a token of context adds to a round: every row attends over it."""
    worker = scheduler.draft_worker
    room = min(scheduler.model_config.context_len, scheduler.max_total_num_tokens) - get_decode_ahead()
    if (length := min(room, _LONG_CONTEXT[worker.device])) <= 2 * _PROMPT_LEN:
        return {}
    prompt = [ordinary_tokens(scheduler.model_config.vocab_size)[0]] * _PROMPT_LEN
    with prefilled(scheduler, [prompt]) as (batch, _), stretched(scheduler, batch, length) as longer:
        added = {width: own - measured[width][1] for width, own in _fastest(worker, longer).items()}
    # A line through the widths' times, as a difference of two is noisy.
    line = np.polynomial.Polynomial.fit(list(added), list(added.values()), min(1, len(added) - 1))
    return {width: max(0.0, float(line(width))) / length for width in added}


def _estimate(measured: dict[int, float], bs: int) -> float:
    """Between the measured batch sizes, or past them in proportion."""
    sizes, seconds = list(measured), list(measured.values())
    return float(np.interp(bs, sizes, seconds)) * max(1, bs / sizes[-1])


@torch.no_grad()
def calibrate(scheduler: Any) -> None:
    """The pools must be idle."""
    started, worker, measured = time.perf_counter(), scheduler.draft_worker, _measure(scheduler)
    batches = range(1, scheduler.max_running_requests + 1)
    worker.sizer.seconds = {
        bs: {
            width: _estimate(measured[width], padded)
            for width, padded in worker.padded_sizes(bs).items()
            if width in measured
        }
        for bs in batches
    }
    worker.sizer.per_token = per_token = _per_token(scheduler, measured)
    worker.forget_rounds()
    for width, times in sorted(measured.items()):
        cells = ", ".join(f"{bs}: {seconds * 1e3:.1f}" for bs, seconds in times.items())
        logger.info(
            "DDTREE's ms a round at budget %d, by batch size: %s; and %.2f for each 1,000 tokens of context",
            width - 1, cells, 1e6 * per_token.get(width, 0),
        )  # fmt: skip
    steps = (
        f"{width - 1} from batch {next(sizes)}"
        for width, sizes in itertools.groupby(batches, worker.sizer.best)
    )
    logger.info(
        "DDTREE timed its rounds in %.1f s. Its budget starts at %s, and follows acceptance.",
        time.perf_counter() - started, ", ".join(steps),
    )  # fmt: skip
