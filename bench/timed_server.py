"""`python -m sglang.launch_server` that times the stages of every decode round on the device.

Rounds are appended to the file BENCH_ROUNDS names when a prefill or a cache flush follows them,
so timing adds no wait inside a run of rounds.
"""

import functools
import itertools
import json
import os
import runpy
import time
from collections.abc import Callable
from typing import Any

import torch

_rounds: list[dict[str, Any]] = []


def _now() -> Any:
    if not torch.cuda.is_available():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _ms(start: Any, stop: Any) -> float:
    return (stop - start) * 1e3 if isinstance(start, float) else start.elapsed_time(stop)


def _write_rounds(*_: Any, **__: Any) -> None:
    cuda = torch.cuda.is_available()
    if cuda:
        torch.cuda.synchronize()
    with open(os.environ["BENCH_ROUNDS"], "a") as log:
        for this, following in itertools.pairwise(_rounds):
            if "verify" in this and "verify" in following:
                row = {
                    "batch": this["batch"],
                    "round_ms": _ms(this["verify"][0], following["verify"][0]),
                    "draft_ms": _ms(this["start"], this["verify"][0]),
                    "verify_ms": _ms(*this["verify"]),
                    "accept_commit_ms": _ms(this["verify"][1], this["stop"]),
                    "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if cuda else None,
                }
                print(json.dumps(row), file=log)
    _rounds.clear()


def _time_step(step: Callable, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if not batch.forward_mode.is_decode():
        _write_rounds()
        return step(batch, *args, **kwargs)
    _rounds.append({"batch": batch.batch_size(), "start": _now()})
    result = step(batch, *args, **kwargs)
    _rounds[-1]["stop"] = _now()
    return result


def _time_target(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    start = _now()
    result = forward(*args, **kwargs)
    if _rounds:
        _rounds[-1]["verify"] = start, _now()
    return result


@functools.cache
def _zipf(vocab: int, device: torch.device) -> torch.Tensor:
    return -3 * torch.arange(1, vocab + 1, device=device).log()


def _sharpen(logits: torch.Tensor, *_: Any) -> None:
    """Random weights draft flat trees, and a flat tree is the cheapest one for GDN layers to verify."""
    logits += _zipf(logits.shape[1], logits.device)


def _instrument(scheduler: Any) -> None:
    worker, target = scheduler.model_worker, scheduler.tp_worker.model_runner
    worker.forward_batch_generation = functools.partial(_time_step, worker.forward_batch_generation)
    target.forward = functools.partial(_time_target, target.forward)


if __name__ in ("__main__", "__mp_main__"):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    _SCHEDULER = "sglang.srt.managers.scheduler.Scheduler."
    HookRegistry.register(_SCHEDULER + "run_event_loop", _instrument, HookType.BEFORE)
    HookRegistry.register(_SCHEDULER + "flush_cache", _write_rounds, HookType.BEFORE)
    HookRegistry.register("sglang_ddtree.host.DFlashHost.draft_logits", _sharpen, HookType.AFTER)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
