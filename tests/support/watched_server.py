"""`python -m sglang.launch_server` on a GPU, where a host sync inside a round kills it.

Its log tells of every round, and of each kernel that Triton compiled in one.
"""

import contextlib
import runpy
from unittest import mock

import torch
import triton


@contextlib.contextmanager
def _no_real_syncs(_where):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def watch_rounds(forbid_syncs):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from ddtree_patches import releases

    releases.adapt_for_worker()

    def watch(forward, worker, batch, *args, **kwargs):
        if not batch.forward_mode.is_decode():
            return forward(worker, batch, *args, **kwargs)
        with forbid_syncs("a round"), mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note_compile):
            result = forward(worker, batch, *args, **kwargs)
        print(f"verify {'graphed' if result.can_run_cuda_graph else 'eager'} at {worker.nodes}", flush=True)
        return result

    def note_compile(fn, **_):
        print(f"compiled {fn.name}", end=", ")

    def note_draft(drafted, *_):
        print(f"round: draft {'graphed' if drafted is None else 'eager'}", end=", ")

    def in_turn(sizer, bs, _context):
        """The narrowest and the widest, whatever they cost."""
        sizer.rounds += 1
        return (min, max)[sizer.rounds % 2](sizer.seconds.get(bs) or [sizer.base])

    HookRegistry.register("sglang_ddtree.sizer.Sizer.choose", in_turn, HookType.REPLACE)
    worker = "sglang_ddtree.worker.DDTreeWorker."
    HookRegistry.register(worker + "forward_batch_generation", watch, HookType.AROUND)
    HookRegistry.register(worker + "run_drafter", note_draft, HookType.AFTER)


if __name__ in ("__main__", "__mp_main__"):
    watch_rounds(_no_real_syncs)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
