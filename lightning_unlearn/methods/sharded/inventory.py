"""Digests of what a member holds besides its registered tensors. They are the same in every process."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_unlearn._namespaces import either
from lightning_unlearn.methods.sharded.user_code import is_users, variables_of
from lightning_unlearn.store.objects import DEPTH, is_plain, reachable
from lightning_unlearn.store.state import digest, named_modules, named_tensors

CLOSED = (Dataset, DataLoader, either(LightningDataModule, Trainer, Logger))  # data, or the run itself

_PASSED_OVER = (*CLOSED, Metric, os.PathLike, RemovableHandle)  # a handle's number counts the hooks of the process
_SIMPLE = (type(None), int, str, bytes, complex, range, slice, Enum, np.generic, torch.dtype)
_LOCATION = re.compile(r"(^|[\W_])(dir|directory|dirpath|path|folder|root|file|filename|url|uri)s?\W*$", re.IGNORECASE)
_BUILT_IN = (vars(LightningModule()).keys() | {"_hparams_initial", "_hparams_name"}) - {"_automatic_optimization"}


@dataclass(frozen=True)
class Entry:
    """The parts of one attribute or variable, by their paths within it.

    Attributes:
        arrays: Its tensors and arrays, each as its type and its digest.
        reals: Its floats, and its tensors of one element. With the arrays, these can hold what was learnt.
        others: Its whole numbers, text, and the names of its classes and functions.
    """

    arrays: dict[str, tuple[str, str]]
    reals: dict[str, str]
    others: dict[str, str]

    @property
    def digest(self) -> str:
        """Of all its parts."""
        return digest(vars(self))[:16]

    @property
    def measures(self) -> bool:
        """Whether it has arrays or reals."""
        return bool(self.arrays or self.reals)


NOTHING = Entry({}, {}, {})


def attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The plain attributes of all layers, each as its full name, its layer and its name there."""
    for prefix, layer in named_modules(model).items():
        # Weight norm, spectral norm and pruning rebuild `weight` from its parameters in every forward pass.
        derived = {name[: name.rfind("_")] for name in layer._parameters if name.endswith(("_orig", "_g", "_v"))}
        for name in () if isinstance(layer, Metric) else list(vars(layer)):
            if name not in _BUILT_IN and name not in derived:
                yield f"{prefix}.{name}".lstrip("."), layer, name


def inventory(model: nn.Module) -> dict[str, Entry]:
    """An entry for each plain attribute of each layer."""
    own = registered(model)
    return {full: entry(name, _value(layer, name), own) for full, layer, name in attributes(model)}


def registered(model: nn.Module) -> set[int]:
    """The identities of a model's layers, parameters and buffers."""
    return {*map(id, model.modules()), *map(id, named_tensors(model).values())}


def entry(name: str, value: Any, skipped: set[int]) -> Entry:
    """What lies within a value, but for the `skipped` objects. Paths of files may change harmlessly, and stay out."""
    found = Entry({}, {}, {})
    stack: list[tuple[str, Any, tuple[int, ...]]] = [(name, value, ())]
    while stack:
        path, value, above = stack.pop()
        if isinstance(value, float | np.floating):
            found.reals[path] = repr(float(value))
        elif isinstance(value, _SIMPLE):
            if not (isinstance(value, str) and _LOCATION.search(path)):
                found.others[path] = repr(value)
        elif id(value) in skipped or id(value) in above or isinstance(value, _PASSED_OVER):
            continue
        elif isinstance(value, Tensor) and value.ndim == 0:
            found.reals[path] = digest(value)
        elif isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
            found.arrays[path] = str(value.dtype), digest(value)
        elif len(above) < DEPTH:
            stack += [(f"{path}.{key}", part, (*above, id(value))) for key, part in _parts(value)]
    return found


def _value(layer: nn.Module, name: str) -> Any:
    """An attribute, less what LightningCLI spells differently from one config to the next."""
    value = vars(layer)[name]
    if name == "_hparams" and isinstance(value, Mapping):
        return {k: v for k, v in value.items() if not (str(k).startswith("_") or callable(vars(layer).get(k)))}
    if isinstance(value, type | partial) or (isinstance(value, FunctionType) and not is_users(value)):
        kinds = [part for part in reachable([value], CLOSED) if isinstance(part, type)]
        if any(issubclass(kind, Optimizer | LRScheduler) for kind in kinds):
            return None  # the recipe has the settings of what it makes
    return value


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        for number, (key, part) in enumerate(value.items()):
            yield key if isinstance(key, _SIMPLE) else number, part
    elif isinstance(value, list | tuple | deque | np.ndarray):
        yield from enumerate(value.ravel().tolist() if isinstance(value, np.ndarray) else value)
    elif isinstance(value, set | frozenset):
        yield from enumerate(sorted(repr(part) for part in value if isinstance(part, (*_SIMPLE, float))))
    elif isinstance(value, partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, MethodType):
        yield from enumerate((value.__func__, value.__self__))
    elif isinstance(value, type | BuiltinFunctionType | FunctionType):
        yield "name", value.__name__
        if isinstance(value, FunctionType) and is_users(value):  # every lambda has the same name
            yield "code", (value.__code__.co_names, value.__code__.co_consts, value.__defaults__, value.__kwdefaults__)
            yield from ((name, part) for name, part in variables_of(value) if isinstance(part, (*_SIMPLE, float)))
    elif is_dataclass(value):
        yield from ((field.name, getattr(value, field.name, None)) for field in fields(value))
    elif is_plain(value):
        yield "class", type(value).__name__
        hidden = _BUILT_IN - {"_parameters", "_buffers", "_modules"} if isinstance(value, nn.Module) else ()
        yield from ((name, part) for name, part in vars(value).items() if name not in hidden)
