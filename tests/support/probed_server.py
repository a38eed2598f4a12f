"""`python -m sglang.launch_server` with a probe in the worker; the product has no test switches.

In the folder DDTREE_PROBE names, each rank appends its rounds to `rounds<rank>.jsonl`, and the
file `fault`, while it exists, names one to inject. At start the self-check also runs under each
fault that breaks output, and in bf16 under emulated quantization; see `self_check.json`.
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

    project, learn, real_block = worker.draft_tail.project, worker.scorer.learn, attention.Block

    def causal_block(slots, depths, mask):
        return real_block(
            slots, depths, torch.ones_like(mask).tril() if mask.shape[1] == worker.nodes else mask
        )

    def in_row_order(batch, tree):
        return batch.seq_lens[:, None] + torch.arange(worker.nodes)

    def commit_as_chain(
        target, batch, lens, rows, nodes, real=worker_module.commit_mamba_states_after_verify
    ):
        real(target, batch, lens, rows[:, :1] + torch.arange(rows.shape[1]), nodes)

    def poisoned(hidden, size):
        logits = project(hidden, size)
        logits[::3], logits[1::3, 0], logits[2::3, 1:] = math.nan, math.inf, -math.inf
        return logits

    def nudged(hidden, size):
        """Near ties, broken differently on each rank."""
        logits = project(hidden, size).round()
        return logits + torch.rand(logits.shape, generator=torch.Generator().manual_seed(os.getpid())) * 1e-6

    def learn_only_text(*args):
        learn(*args)
        worker.scorer.reset()

    patches = {
        "mask": (attention, "Block", causal_block),
        "positions": (worker, "positions", in_row_order),
        "kv": (worker.model_runner.token_to_kv_pool, "move_kv_cache", lambda *_: None),
        "state": (worker_module, "commit_mamba_states_after_verify", commit_as_chain),
        "nan drafter": (worker.draft_tail, "project", poisoned),
        "fixed weights": (worker.scorer, "learn", learn_only_text),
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

    def keep_path(batch, window, path):
        seen["paths"] = [
            nodes[:length] for nodes, length in zip(path.nodes.tolist(), path.lens.tolist(), strict=True)
        ]
        commit(batch, window, path)

    with (
        mock.patch.object(worker.draft_tail, "project", keep_logits),
        mock.patch.object(worker, "commit", keep_path),
        injected(worker, fault.exists() and fault.read_text()),
    ):
        result = forward(worker, batch, *args, **kwargs)
    trees = worker.trees[worker.nodes]
    logits = seen["logits"].unflatten(0, (len(batch.reqs), -1))[..., :16]
    with (FOLDER / f"rounds{worker._target_tp_rank}.jsonl").open("a") as log:
        for row, (request, path) in enumerate(zip(batch.reqs, seen["paths"], strict=True)):
            record = dict(
                rid=request.rid, prefix=int(batch.seq_lens[row]), batch=len(batch.reqs), path=path,
                side=path[1:] != trees.first_child[row, path[:-1]].tolist(),
                tokens=trees.tokens[row].tolist(),
                bonus=int(result.next_draft_input.bonus_tokens[row]),
                draft_logits=logits[row].tolist(),
            )  # fmt: skip
            print(json.dumps(record), file=log)
    return result


@contextlib.contextmanager
def quantized(model, kind):
    """Round the inputs of every projection as FP8 (one scale) or NVFP4 (one per 16) kernels do."""
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def fp8(x):
        scale = x.abs().amax() / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    def nvfp4(x):
        blocks = x.unflatten(-1, (-1, 16))
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 6
        nearest = grid[torch.bucketize(blocks.abs() / scale, (grid[1:] + grid[:-1]) / 2)]
        return (nearest * scale * blocks.sign()).flatten(-2)

    def before(_, args):
        return ({"fp8": fp8, "nvfp4": nvfp4}[kind](args[0].float()).to(args[0].dtype), *args[1:])

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                stack.enter_context(module.register_forward_pre_hook(before))
        yield


def probe_memory(scheduler):
    runner = scheduler.tp_worker.model_runner
    if hasattr(runner.attn_backend, "saved"):
        states = runner.attn_backend.linear_attn_backend.state_pool.mamba_cache
        facts = dict(
            state_class=type(states).__name__,
            allocated=sum(
                part.nbytes for part in (*runner.attn_backend.saved, *states.conv, states.temporal)
            ),
            planned=(1 - runner.kv_cache_configurator._handle_max_mamba_cache(1)) * 2**30,
        )
        (FOLDER / "memory.json").write_text(json.dumps(facts))


def probe_self_check(check, scheduler):
    from sglang_ddtree.errors import RefusedError

    probe_memory(scheduler)
    worker, verdicts = scheduler.draft_worker, {}
    trials = {fault: injected(worker, fault) for fault in BREAKING}
    if worker.model_runner.dtype == torch.bfloat16:
        trials |= {kind: quantized(worker.model_runner.model, kind) for kind in ("fp8", "nvfp4")}
    for fault, condition in trials.items():
        try:
            with condition:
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
            "sglang_ddtree.worker.DDTreeWorker.forward_batch_generation": (
                HookType.AROUND,
                probe_round,
            ),
            "sglang_ddtree.self_check.check": (HookType.AROUND, probe_self_check),
        }
    )


if __name__ in ("__main__", "__mp_main__"):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(
        "sglang.srt.speculative.spec_registry.CustomSpecAlgo.create_worker", install, HookType.AFTER
    )

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
