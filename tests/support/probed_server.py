"""`python -m sglang.launch_server` with a probe in the worker; the product has no test switches.

In the folder DDTREE_PROBE names, each rank appends its rounds to `rounds<rank>.jsonl`, and the
file `fault`, while it exists, names one to inject. At start the self-check also runs under each
fault that breaks output, and its verdicts go to `self_check.json`.
"""

import contextlib
import json
import math
import os
import runpy
from pathlib import Path
from unittest import mock

import torch

FOLDER = Path(os.environ.get("DDTREE_PROBE", "."))
BREAKING = ("mask", "positions", "kv", "state")


@contextlib.contextmanager
def injected(worker, fault):
    from sglang_ddtree import worker as worker_module
    from sglang_ddtree.backends import attention

    project, real_block = worker.draft_tail.project, attention.Block

    def causal_block(slots, depths, mask):
        return real_block(slots, depths, torch.ones_like(mask).tril() if mask.shape[1] == worker.nodes else mask)

    def in_row_order(batch, tree):
        return batch.seq_lens[:, None] + torch.arange(worker.nodes)

    def commit_as_chain(target, batch, lens, rows, nodes, real=worker_module.commit_mamba_states_after_verify):
        real(target, batch, lens, rows[:, :1] + torch.arange(rows.shape[1]), nodes)

    def poisoned(hidden, size):
        logits = project(hidden, size)
        logits[::3], logits[1::3, 0], logits[2::3, 1:] = math.nan, math.inf, -math.inf
        return logits

    def nudged(hidden, size):
        """Near ties, broken differently on each rank."""
        logits = project(hidden, size).round()
        return logits + torch.rand(logits.shape, generator=torch.Generator().manual_seed(os.getpid())) * 1e-6

    patches = {
        "mask": (attention, "Block", causal_block),
        "positions": (worker, "positions", in_row_order),
        "kv": (worker.model_runner.token_to_kv_pool, "move_kv_cache", lambda *_: None),
        "state": (worker_module, "commit_mamba_states_after_verify", commit_as_chain),
        "nan drafter": (worker.draft_tail, "project", poisoned),
        "near ties": (worker.draft_tail, "project", nudged),
    }
    with mock.patch.object(*patches[fault]) if fault else contextlib.nullcontext():
        yield


def probe_round(forward, worker, batch, *args, **kwargs):
    if not batch.forward_mode.is_decode():
        return forward(worker, batch, *args, **kwargs)
    fault, seen = FOLDER / "fault", {}
    project, commit = worker.draft_tail.project, worker.commit

    def keep_logits(hidden, size):
        seen["logits"] = project(hidden, size)
        return seen["logits"].clone()

    def keep_path(batch, window, path, lens):
        seen["paths"] = [nodes[:length] for nodes, length in zip(path.nodes.tolist(), lens.tolist(), strict=True)]
        commit(batch, window, path, lens)

    with (
        mock.patch.object(worker.draft_tail, "project", keep_logits),
        mock.patch.object(worker, "commit", keep_path),
        injected(worker, fault.exists() and fault.read_text()),
    ):
        result = forward(worker, batch, *args, **kwargs)
    logits = seen["logits"].unflatten(0, (len(batch.reqs), -1))[..., :16]
    with (FOLDER / f"rounds{worker._target_tp_rank}.jsonl").open("a") as log:
        for row, (request, path) in enumerate(zip(batch.reqs, seen["paths"], strict=True)):
            record = dict(
                rid=request.rid, prefix=int(batch.seq_lens[row]), batch=len(batch.reqs), path=path,
                side=path[1:] != worker.trees.first_child[row, path[:-1]].tolist(),
                tokens=worker.trees.tokens[row].tolist(), bonus=int(result.next_draft_input.bonus_tokens[row]),
                draft_logits=logits[row].tolist(),
            )  # fmt: skip
            print(json.dumps(record), file=log)
    return result


def probe_self_check(check, scheduler):
    from sglang_ddtree.settings import RefusedError

    verdicts = {}
    for fault in BREAKING:
        try:
            with injected(scheduler.draft_worker, fault):
                check(scheduler)
            verdicts[fault] = "passed"
        except RefusedError as error:
            verdicts[fault] = str(error)
    (FOLDER / "self_check.json").write_text(json.dumps(verdicts))
    check(scheduler)


def install(_, *args):
    """Only the scheduler's process asks for the worker, so only it pays for these imports."""
    from ddtree_patches import hooks

    hooks.apply(
        {
            "sglang_ddtree.worker.DDTreeWorker.forward_batch_generation": (HookType.AROUND, probe_round),
            "sglang_ddtree.self_check.check": (HookType.AROUND, probe_self_check),
        }
    )


if __name__ in ("__main__", "__mp_main__"):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.speculative.spec_registry.CustomSpecAlgo.create_worker", install, HookType.AFTER)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
