"""Which tensors are on the pretend device, and when the host waits for it."""

import contextlib

import torch

CUDA = torch.device("cuda", 0)
_READS = {
    "item", "tolist", "numpy", "nonzero", "unique", "masked_select", "equal",
    "__bool__", "__int__", "__float__", "__index__", "__array__",
}  # fmt: skip
_MAY_MIX = {
    "copy_",
    "to",
    "type_as",
    "__getitem__",
    "__setitem__",
    "view_as",
    "__set__",
    "set_",
    "_has_compatible_shallow_copy_type",
}
_no_waiting = []


class HostSyncError(AssertionError):
    pass


@contextlib.contextmanager
def forbid_syncs(where):
    _no_waiting.append(where)
    try:
        yield
    finally:
        _no_waiting.pop()


def note_sync(what):
    if _no_waiting:
        raise HostSyncError(f"host sync in {_no_waiting[-1]}: {what}")


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretend", False)


def put_on_device(tensor):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().pretend = True
    return tensor


def _names_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class Placement(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            field = getattr(function.__self__, "__name__", "")
            return answers[field] if field in answers and on_device(args[0]) else function(*args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("pin_memory", "is_pinned", "get_device"):
            return {"pin_memory": args[0], "is_pinned": True, "get_device": on_device(args[0]) - 1}[name]
        if name in ("to", "cuda", "cpu"):
            return _transfer(name, *args, **kwargs)

        inputs = tensors_in(args, kwargs)
        placed = [on_device(tensor) for tensor in inputs]
        _check(name, args, kwargs, inputs, placed)
        result_on_device = placed[0] if name == "__getitem__" else any(placed)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            result_on_device = _names_cuda(kwargs["device"])
            kwargs["device"] = "cpu" if result_on_device else kwargs["device"]
            if result_on_device and name in ("tensor", "as_tensor", "new_tensor"):
                note_sync(f"{name} from host data")
        result = function(*args, **kwargs)
        for tensor in tensors_in(result) if result_on_device else ():
            if not any(tensor.untyped_storage() is known.untyped_storage() for known in inputs):
                put_on_device(tensor)
        return result


def _check(name, args, kwargs, inputs, placed):
    if not any(placed):
        return
    if name in _READS:
        note_sync(name)
    if name in ("__getitem__", "__setitem__"):
        for index in tensors_in(args[1]):
            if index.dtype == torch.bool or not on_device(index):
                note_sync("indexing by a mask, or by a tensor on the host")
    if name == "copy_" and not all(placed):
        blocking = not kwargs.get("non_blocking", len(args) > 2 and args[2])
        if blocking or not placed[0]:
            note_sync("a copy between host and device")
    strays = [t for t, here in zip(inputs, placed, strict=True) if not here and t.dim() and t.numel()]
    assert name in _MAY_MIX or not strays, f"{name} mixes tensors on the host and the device: {placed}"


def _transfer(name, tensor, *args, copy=False, **kwargs):
    was = on_device(tensor)
    if name != "to":
        now, dtype, non_blocking = name == "cuda", None, kwargs.get("non_blocking", False)
    else:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        now = was if device is None else device.type == "cuda"
        if args and isinstance(args[0], torch.Tensor):
            now = on_device(args[0])
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
    if was != now and not non_blocking:
        note_sync("a copy between host and device")
    result = tensor.to(dtype or tensor.dtype, copy=copy or was != now)
    return put_on_device(result) if now else result
