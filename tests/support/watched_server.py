"""`python -m sglang.launch_server` on a GPU, where a host sync inside a round kills it."""

import contextlib
import runpy

import torch


@contextlib.contextmanager
def _no_real_syncs(_where):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def watch_rounds(forbid_syncs):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def watch(forward, worker, batch, *args, **kwargs):
        if not batch.forward_mode.is_decode():
            return forward(worker, batch, *args, **kwargs)
        with forbid_syncs("a round"):
            result = forward(worker, batch, *args, **kwargs)
        print(f"verify {'graphed' if result.can_run_cuda_graph else 'eager'}", flush=True)
        return result

    def note_draft(drafted, *_):
        print(f"round: draft {'graphed' if drafted.hidden is None else 'eager'}", end=", ")

    worker = "sglang_ddtree.worker.DDTreeWorker."
    HookRegistry.register(worker + "forward_batch_generation", watch, HookType.AROUND)
    HookRegistry.register(worker + "run_drafter", note_draft, HookType.AFTER)


if __name__ in ("__main__", "__mp_main__"):
    watch_rounds(_no_real_syncs)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
