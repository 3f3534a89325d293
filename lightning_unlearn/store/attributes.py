"""The plain attributes of a model's modules, which no state dict holds, as values that can be compared and stored.

A kept value is a tuple of plain data, whose first item says what it stands for.
"""

import hashlib
import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from lightning_unlearn._namespaces import PACKAGES, either
from lightning_unlearn.store.checkpoints import STAMP
from lightning_unlearn.store.objects import DEPTH, fields_of, is_plain
from lightning_unlearn.store.state import derived_weights, named_modules, named_tensors, plain_name

Kept = tuple[Any, ...]
ABSENT: Kept = ("absent",)
ELSEWHERE = (either(Trainer, Logger, Callback, LightningDataModule), Optimizer, LRScheduler, DataLoader, Dataset)

_OPAQUE: Kept = ("opaque",)  # a function, a file, or anything else that is reset elsewhere or holds no figures
_FRAMEWORK = (frozenset(vars(LightningModule())) | {STAMP, "_hparams_initial", "_hparams_name"}) - {"_hparams"}
_FRAMEWORKS = ("torch", *(f"{package}." for package in PACKAGES))
_HOOKS = {"absent", "opaque", "function"}  # stand-ins for methods come and go
_MUTABLE = (Tensor, np.ndarray, list, dict, set, deque)
_LARGEST = 1 << 25  # values in an array that is copied; a larger one is taken for data, and only sampled
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}


class Attributes:
    """Every module's plain attributes at one moment, by their dotted names."""

    def __init__(self, model: nn.Module) -> None:
        modules = {plain_name(name): m for name, m in model.named_modules()}
        self.kinds = {name: type(module) for name, module in modules.items()}
        self._seen = {id(value) for value in (*model.modules(), *named_tensors(model).values())}
        self.values = {
            f"{prefix}.{name}".lstrip("."): self._keep(value, 0)
            for prefix, module in modules.items()
            for name, value in plain_attributes(module).items()
        }

    def changed_since(self, earlier: "Attributes") -> dict[str, Kept]:
        """The earlier value of each one that differs. A module that was replaced, as a lazy one is, has none."""
        changed: dict[str, Kept] = {}
        for name in self.values.keys() | earlier.values.keys():
            then, now, owner = earlier.values.get(name, ABSENT), self.values.get(name, ABSENT), name.rpartition(".")[0]
            if then != now and not ({then[0], now[0]} <= _HOOKS and not then[0] == now[0] == "function"):
                changed |= {name: then} if self.kinds.get(owner) is earlier.kinds.get(owner) else {}
        return changed

    def _keep(self, value: Any, depth: int) -> Kept:
        if isinstance(value, Enum):
            return "member", value.name
        if isinstance(value, np.ndarray | np.generic):
            return _OPAQUE if value.dtype.hasobject else _array(type(value) is np.ndarray, np.asarray(value))
        if value is None or type(value) in (bool, int, str):
            return "constant", value
        if type(value) is float:
            return "float", value.hex()  # so that NaN equals itself
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return "function", value.__module__, value.__name__
        if id(value) in self._seen or depth == DEPTH or isinstance(value, ELSEWHERE):
            return _OPAQUE
        if isinstance(value, Tensor):
            return _tensor(value)
        for kind, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                items = tuple(self._keep(item, depth + 1) for item in value)
                return kind, tuple(sorted(items, key=repr)) if kind == "set" else items, getattr(value, "maxlen", None)
        if isinstance(value, dict):
            return "dict", tuple((self._keep(key, DEPTH - 1), self._keep(v, depth + 1)) for key, v in value.items())
        if is_plain(value):
            self._seen.add(id(value))  # its first holder answers for it
            return "object", type(value).__qualname__, self._keep(fields_of(value), depth)
        return _OPAQUE


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Its own, and the arrays and containers that its class holds."""
    classes = [cls for cls in reversed(type(module).__mro__) if not cls.__module__.startswith(_FRAMEWORKS)]
    shared = {name: v for cls in classes for name, v in vars(cls).items() if name[0] != "_" and isinstance(v, _MUTABLE)}
    skipped = _FRAMEWORK | derived_weights(module).keys()
    if isinstance(module, Metric):  # its declared state is reset with it
        skipped |= {*module.metric_state, *(name for name in vars(module) if name[0] == "_")}
    return {name: value for name, value in (shared | vars(module)).items() if name not in skipped}


def write_attributes(model: nn.Module, values: Mapping[str, Kept]) -> list[str]:
    """Give attributes these values, within the same containers and objects. Returns those that cannot be rebuilt."""
    modules, failed = named_modules(model), []
    made: dict[tuple[int, Kept], tuple[Any, Any]] = {}  # an array with several holders stays one
    for name, kept in values.items():
        owner, _, key = name.rpartition(".")
        own = vars(modules[owner]) if owner in modules else {}
        current = own.get(key, getattr(type(modules.get(owner)), key, None))
        try:
            if kept == ABSENT:
                own.pop(key, None)
            elif isinstance(current, Tensor | np.ndarray):
                own[key] = made.setdefault((id(current), kept), (current, _rebuilt(kept, current)))[1]
            else:
                own[key] = _rebuilt(kept, current)
        except (TypeError, KeyError, AttributeError):
            failed.append(name)
    return failed


def figures_in(kept: Any) -> int:
    """The size of the largest array in a kept value that is not all zeros. Any other such number counts as 1."""
    if not isinstance(kept, tuple) or not kept:
        return 0
    if kept[0] in ("array", "tensor", "large"):
        return int(np.prod(kept[2])) if kept[3].strip("\0") else 0
    return int(float.fromhex(kept[1]) != 0) if kept[0] == "float" else max(map(figures_in, kept))


def _array(whole: bool, array: np.ndarray[Any, Any]) -> Kept:
    if array.size > _LARGEST:
        sample = array.flat[:: array.size >> 20]
        return "large", array.dtype.str, array.shape, hashlib.sha256(sample.tobytes()).hexdigest()
    return "array", array.dtype.str, array.shape, array.tobytes().decode("latin-1"), whole


def _tensor(tensor: Tensor) -> Kept:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return _OPAQUE
    if tensor.numel() > _LARGEST and tensor.layout != torch.strided:
        return _OPAQUE
    flat = tensor.detach().to_dense().reshape(-1)
    large = len(flat) > _LARGEST
    flat = flat[:: len(flat) >> 20] if large else flat
    content = torch.empty(len(flat), dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy().tobytes()
    if large:
        return "large", str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(content).hexdigest()
    learns = tensor.is_leaf and tensor.requires_grad
    return "tensor", str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), content.decode("latin-1"), learns


def _rebuilt(kept: Kept, current: Any) -> Any:
    """The value that was kept. An array is always a new one, since the current one may be a view of the data."""
    kind = kept[0]
    if kind == "constant":
        return kept[1]
    if kind == "float":
        return float.fromhex(kept[1])
    if kind == "member":
        return type(current)[kept[1]]
    if kind == "array":
        array = np.frombuffer(kept[3].encode("latin-1"), kept[1]).reshape(kept[2]).copy()
        return array if kept[4] else array[()]
    if kind == "tensor":
        tensor = torch.empty(kept[2], dtype=getattr(torch, kept[1]))
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(kept[3].encode("latin-1"), np.uint8)
        tensor = tensor.to(current.device) if isinstance(current, Tensor) else tensor
        return nn.Parameter(tensor, kept[4]) if isinstance(current, nn.Parameter) else tensor.requires_grad_(kept[4])
    if kind in _SEQUENCES:
        return _sequence(kept, current)
    if kind == "dict":
        holder = current if isinstance(current, dict) else {}
        items = {(key := _key(name, holder)): _rebuilt(item, holder.get(key)) for name, item in kept[1]}
        if items.keys() != holder.keys() or any(holder[key] is not item for key, item in items.items()):
            holder.clear()
            for key, item in items.items():  # a Counter's `update` would add
                holder[key] = item
        return holder
    if kind == "object" and type(current).__qualname__ == kept[1]:
        now = fields_of(current)
        for name, value in (then := _rebuilt(kept[2], dict(now))).items():
            if name not in now or value is not now[name]:
                object.__setattr__(current, name, value)
        for name in now.keys() - then.keys():
            object.__delattr__(current, name)
        return current
    if kind == "function":
        same = (getattr(current, "__module__", None), getattr(current, "__name__", None)) == kept[1:]
        return current if same else vars(sys.modules[kept[1]])[kept[2]]
    if kept == _OPAQUE and current is not None:
        return current
    raise TypeError(kind)


def _key(kept: Kept, holder: dict[Any, Any]) -> Any:
    return _rebuilt(kept, next((key for key in holder if isinstance(key, Enum) and key.name == kept[-1]), None))


def _sequence(kept: Kept, current: Any) -> Any:
    kind, sequence = kept[0], _SEQUENCES[kept[0]]
    old = [*current, *[None] * len(kept[1])] if isinstance(current, list | tuple | deque) else [None] * len(kept[1])
    items = [_rebuilt(item, was) for item, was in zip(kept[1], old, strict=False)]
    if kind == "tuple":
        return getattr(type(current), "_make", type(current))(items) if isinstance(current, tuple) else tuple(items)
    holder: Any = current if isinstance(current, sequence) else deque(maxlen=kept[2]) if kind == "deque" else sequence()
    holder.clear()
    (holder.update if kind == "set" else holder.extend)(items)
    return holder
