"""torch.cuda and Triton's launcher. Call `install` before SGLang is imported."""

import collections
import contextlib
import functools
import types

import torch
import torch._dynamo
import torch.distributed as dist
import torchvision  # noqa: F401 (it must see the real torch)
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

from tests.support.ahead_of_time import use_target
from tests.support.pretend_gpu import graphs
from tests.support.pretend_gpu.device import CUDA, Placement, note_sync

_MEMORY = 80 << 30
_H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=_MEMORY, multi_processor_count=132,
    shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472, L2_cache_size=50 << 20,
    max_threads_per_multi_processor=2048, warp_size=32, is_integrated=False, gcnArchName="", uuid="0",
)  # fmt: skip


def _returning(value):
    return lambda *args, **kwargs: value


class _Queue(contextlib.nullcontext):
    """A stream, an event, or a scope that selects one: all work here is done in program order."""

    cuda_stream = property(id)
    priority = device_index = stream_id = 0
    device = CUDA
    wait = wait_stream = wait_event = record = _returning(None)
    query = _returning(True)
    elapsed_time = _returning(1.0)
    priority_range = staticmethod(_returning((0, -1)))

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def record_event(self, event=None):
        return event or self

    def synchronize(self):
        note_sync("synchronize")


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)

    def __init__(self, device=None):
        pass


def _with_boolean_masks(name, position):
    """In SGLang's convolutions the interpreter makes an int32 of a broadcast comparison, then rejects it."""
    real = getattr(interpreter.InterpreterBuilder, name)

    def call(*args, **kwargs):
        mask = interpreter.TensorHandle(args[position].data != 0, interpreter.tl.int1)
        return real(*args[:position], mask, *args[position + 1 :], **kwargs)

    setattr(interpreter.InterpreterBuilder, name, call)


@functools.cache
def _binder(kernel):
    return triton.JITFunction(kernel.fn, **kernel.kwargs).create_binder()[-1]


@functools.cache
def _compile(kernel, _variant):
    if hook := triton.knobs.runtime.jit_cache_hook:
        hook(fn=types.SimpleNamespace(name=kernel.__name__))


def _launching(run):
    def launch(kernel, *args, grid, warmup, **kwargs):
        """Triton's own binder tells the variants apart, by constants, types and alignment."""
        with graphs.plain_torch():
            _compile(kernel, str(_binder(kernel)(*args, **kwargs)[1:]))
        graphs.launch(functools.partial(run, kernel, grid=grid, warmup=warmup), *args, **kwargs)

    return launch


def install():
    answers = dict(
        is_available=True, device_count=1, current_device=0, is_bf16_supported=True,
        get_device_capability=(9, 0), get_device_name=_H100.name, get_device_properties=_H100,
        mem_get_info=(_MEMORY, _MEMORY), memory_stats=collections.defaultdict(int), memory_snapshot=[],
        current_stream=_Queue(), default_stream=_Queue(), graph_pool_handle=(0, 1),
    )  # fmt: skip
    for name in (
        "init", "_lazy_init", "set_device", "set_stream", "empty_cache", "ipc_collect", "manual_seed",
        "manual_seed_all", "reset_peak_memory_stats", "memory_allocated", "memory_reserved",
        "max_memory_allocated", "max_memory_reserved", "current_blas_handle",
    ):  # fmt: skip
        answers[name] = 0
    vars(torch.cuda).update({name: _returning(value) for name, value in answers.items()})
    for name in (
        "Stream",
        "ExternalStream",
        "Event",
        "StreamContext",
        "stream",
        "device",
        "MemPool",
        "use_mem_pool",
    ):
        setattr(torch.cuda, name, type(name, (_Queue,), {}))
    torch.cuda.synchronize = lambda *args: note_sync("synchronize")
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture
    torch.cuda.is_current_stream_capturing = graphs.is_capturing
    torch._C._cuda_getCurrentRawStream = _returning(0)
    torch.Generator = _Generator
    torch.Tensor.record_stream = _returning(None)
    torch.compiler.set_stance("force_eager")

    init_group, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda backend=None, pg_options=None, device_id=None, **k: init_group(
        "gloo", **k
    )
    dist.new_group = lambda ranks=None, **_: new_group(ranks, backend="gloo")

    use_target(90)
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = _returning(None)
    _with_boolean_masks("create_masked_load", 2)
    _with_boolean_masks("create_masked_store", 3)
    InterpretedFunction.run = _launching(InterpretedFunction.run)
    Placement().__enter__()
