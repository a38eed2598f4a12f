"""CUDA graphs: record what the device is asked to do, and do only that again."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support.pretend_gpu.device import forbid_syncs, on_device, tensors_in

_capturing = []
_counting = []


@contextlib.contextmanager
def plain_torch():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
        yield


def launch(kernel, *args, **kwargs):
    """Run a kernel that writes its results into its arguments."""
    placed = [on_device(tensor) or not tensor.numel() for tensor in tensors_in(args, kwargs)]
    assert all(placed), f"a kernel was given a tensor on the host: {placed}"
    if _capturing:
        _capturing[-1].steps.append(lambda: kernel(*args, **kwargs))
    for counter in _counting:
        counter.launches.append(getattr(kernel, "args", [kernel])[0].__name__)
    with plain_torch():
        kernel(*args, **kwargs)


def is_capturing():
    return bool(_capturing)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)

        def repeat():
            for kept, fresh in zip(tensors_in(result), tensors_in(op(*args, **kwargs)), strict=True):
                if kept.data_ptr() != fresh.data_ptr():
                    kept.copy_(fresh)

        if "empty" not in op.__name__ and torch.Tag.inplace_view not in op.tags:
            _capturing[-1].steps.append(repeat)
        return result


class Counter(TorchDispatchMode):
    """Names what the host asks of the device. A graph's replay is one launch."""

    def __enter__(self):
        self.launches = []
        _counting.append(self)
        return super().__enter__()

    def __exit__(self, *error):
        _counting.remove(self)
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        works = not op.is_view and "empty" not in op.__name__ and "view" not in op.__name__
        if works and any(map(on_device, tensors_in(args, kwargs))):
            self.launches.append(op.__name__.partition(".")[0])
        return result


class Graph:
    def __init__(self, *args, **kwargs):
        self.steps = []
        self.scopes = contextlib.ExitStack()

    def capture_begin(self, *args, **kwargs):
        _capturing.append(self)
        self.scopes.enter_context(forbid_syncs("a graph capture"))
        self.scopes.enter_context(_Recorder())

    def capture_end(self):
        self.scopes.close()
        _capturing.pop()

    def replay(self):
        for counter in _counting:
            counter.launches.append("graph")
        with plain_torch():
            for step in self.steps:
                step()

    def reset(self):
        self.steps = None

    def raw_cuda_graph_exec(self):
        return 0

    def pool(self):
        return (0, 1)


@contextlib.contextmanager
def capture(cuda_graph, **_):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
