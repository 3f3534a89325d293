"""Tensors that claim to be on a second device, and are held to its rules, while their values stay on the host.

A mark on the storage says where a tensor is. One mode answers Python's questions about devices, and moves tensors.
The other sees every kernel, those of the backward pass too: it refuses mixed devices, and notes each wait.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HOST = torch.device("cpu")
UNSETTLED = object()  # made inside a call, with the options of a tensor whose device C++ does not know
_TRANSFERS = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_NO_HOST_SCALARS = {"cat", "stack"}
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Machine:
    """`waits` has the file and line of each call that would stall the host until the device is idle."""

    kind: str = "cuda"
    current: int = 0
    waits: list = field(default_factory=list)
    kernels: int = 0

    def device(self, name):
        device = torch.device(self.kind, name) if isinstance(name, int) else torch.device(name)
        if device.type == self.kind and device.index is None:
            return torch.device(self.kind, self.current)
        return HOST if device.type == "cpu" else device

    def wait(self):
        frame = sys._getframe()
        while _passes_on(frame):
            frame = frame.f_back
        self.waits.append(f"{frame.f_globals['__name__']}:{frame.f_lineno}")

    def put(self, tensor, device):
        if tensor.dtype == torch.float64 and getattr(device, "type", None) == "mps":
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype: the MPS framework has none.")
        _storage(tensor).place = device

    @contextmanager
    def running(self):
        """Modes belong to one thread."""
        with _Calls(self), _Kernels(self):
            yield


def _passes_on(frame):
    package = frame.f_globals["__name__"].partition(".")[0]
    return package == "torch" or frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__"


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while is_functorch_wrapped_tensor(tensor):
            tensor = get_unwrapped(tensor)
        if tensor.is_sparse:
            with torch._C._DisableTorchDispatch():
                tensor = tensor._values()
        return tensor.untyped_storage()


def place_of(tensor):
    storage = _storage(tensor)
    return getattr(storage, "place", storage.device)


def _away(place):
    return place is not UNSETTLED and place.type not in ("cpu", "meta")


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, list | tuple) else []


class _Kernels(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, kernel.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            inputs = _tensors([args, list(kwargs.values())])
            places = [place_of(tensor) for tensor in inputs]
            device = next(filter(_away, places), None)
            if device is not None:
                self._check(kernel, name, args, kwargs, list(zip(inputs, places, strict=True)), device)
            result = kernel(*args, **kwargs)
            if device is not None or HOST not in places:
                known = {id(_storage(tensor)) for tensor in inputs}
                for tensor in _tensors(result):
                    fresh = id(_storage(tensor)) not in known
                    if not tensor.is_meta and (fresh or (device and place_of(tensor) is UNSETTLED)):
                        self.machine.put(tensor, device or UNSETTLED)
        return result

    def _check(self, kernel, name, args, kwargs, inputs, device):
        self.machine.kernels += 1
        strays = [tensor for tensor, place in inputs if place is not UNSETTLED and place != device]
        indices = _tensors(args[1]) if name in _TAKE_HOST_INDICES else []
        if name == "copy_":
            waits = any(tensor is args[0] or tensor.ndim for tensor in strays)
        elif indices:
            waits = any(index.dtype == torch.bool or place_of(index) == HOST for index in indices)
        else:
            waits = not _WAITING.isdisjoint(kernel.tags)
        if waits:
            self.machine.wait()
        written = _tensors([args[0] if name.endswith("_") else None, kwargs.get("out")])
        for tensor in strays if name not in ("copy_", "set_") else ():
            scalar = not tensor.ndim and name not in _TAKE_NO_HOST_SCALARS and all(tensor is not t for t in written)
            if place_of(tensor) != HOST or not (scalar or any(tensor is index for index in indices)):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} got {device} and {place_of(tensor)}."
                )


class _Move(torch.autograd.Function):
    """A copy on another device, whose gradient comes back."""

    @staticmethod
    def forward(tensor, machine, device):
        with torch._C._DisableTorchDispatch():
            copy = tensor.clone()
        machine.put(copy, device)
        return copy

    @staticmethod
    def setup_context(context, inputs, output):
        context.machine, context.home = inputs[1], place_of(inputs[0])

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, context.machine, context.home), None, None


class _Calls(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, machine = dict(kwargs or {}), self.machine
        if function.__name__ == "__get__":
            return self._attribute(function, args[0])
        if function in _TRANSFERS:
            return self._transfer(function, args, kwargs)
        inputs = [tensor for tensor in _tensors([args, list(kwargs.values())]) if not is_lazy(tensor)]
        device = next(filter(_away, map(place_of, inputs)), HOST)
        if function in (Tensor.numpy, Tensor.__array__, Tensor.tolist) and device != HOST:
            if function is not Tensor.tolist and not kwargs.get("force"):
                raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
            machine.wait()
        asked = None if kwargs.get("device") is None else machine.device(kwargs["device"])
        if asked is not None and _away(asked) and function is not torch._C._nn._parse_to:
            kwargs["device"] = HOST
        if asked is not None and asked.type != "meta" and function.__name__.endswith("_like"):
            with torch._C._DisableTorchDispatch():
                machine.put(result := function(*args, **kwargs), asked)
            return result
        result = function(*args, **kwargs)
        if function is Tensor.__deepcopy__:
            machine.put(result, device)
        for tensor in _tensors(result):
            if not is_lazy(tensor) and place_of(tensor) is UNSETTLED:
                machine.put(tensor, asked or device)
                if _away(asked or device) and function.__name__ in ("tensor", "as_tensor", "new_tensor"):
                    machine.wait()
        if asked is not None and isinstance(result, Tensor) and place_of(result) != asked:
            return self._moved(result, asked)
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cpu", "is_cuda", "is_mps") or is_lazy(tensor):
            return getter(tensor)
        place = place_of(tensor)
        place = self.machine.device(self.machine.kind) if place is UNSETTLED else place
        return place if name == "device" else name == f"is_{place.type}"

    def _transfer(self, function, args, kwargs):
        tensor, *rest = args
        copy, dtype, quiet = kwargs.pop("copy", False), None, kwargs.get("non_blocking", False)
        if function is Tensor.cpu:
            device = HOST
        elif function is Tensor.cuda:
            device = rest[0] if rest and rest[0] is not None else "cuda"
        elif rest and isinstance(rest[0], Tensor):
            device, dtype = place_of(rest[0]), rest[0].dtype
        else:
            device, dtype, quiet, _ = torch._C._nn._parse_to(*rest, **kwargs)
        options = {name: kwargs[name] for name in ("memory_format",) if name in kwargs}
        if device is None or device is UNSETTLED:
            return tensor.to(dtype=dtype, copy=copy, **options)
        device = self.machine.device(device)
        if device.type == "meta" or tensor.is_meta:
            return tensor.to(device, dtype)
        if device == HOST:  # a type that the device lacks is fine once the values have left it
            return self._moved(tensor, device, quiet).to(dtype=dtype, copy=copy, **options)
        return self._moved(tensor.to(dtype=dtype, copy=copy, **options), device, quiet)

    def _moved(self, tensor, device, quiet=False):
        if place_of(tensor) == device:
            return tensor
        if not quiet:
            self.machine.wait()
        return _Move.apply(tensor, self.machine, device)


def with_calls_seen(machine, function):
    """For the engine of the backward pass, whose hooks would run outside the mode that met the call of `backward`."""

    def run(*args, **kwargs):
        with _Calls(machine):
            return function(*args, **kwargs)

    return run
