"""A look inside the user's own objects, for state that no `state_dict` lists."""

import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

DEPTH = 8  # of objects within objects
_WIDTH = 1024  # past this many items, a container is taken for data
_CONTAINERS = frozenset((dict, OrderedDict, list, set))  # each layer holds a dozen empty ones


def is_plain(value: object) -> bool:
    """Whether it is an object whose attributes are its state, unlike a class, a file, a lock or a logger."""
    kind = type(value)
    if kind in (Namespace, SimpleNamespace):
        return True
    has_fields = isinstance(getattr(value, "__dict__", None), dict) or bool(getattr(kind, "__slots__", None))
    if isinstance(value, type | ModuleType | Tensor) or not has_fields:
        return False
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not standard and not any(hasattr(kind, name) for name in ("close", "finish", "acquire"))


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, those in `__slots__` too."""
    slotted = (cls for cls in type(value).__mro__ if vars(cls).get("__slots__"))
    slots = (name for cls in slotted for name, v in vars(cls).items() if isinstance(v, MemberDescriptorType))
    own = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return own | dict(getattr(value, "__dict__", {}))


def reachable(holders: Iterable[Any], closed: tuple[type, ...] = ()) -> Iterator[Any]:
    """Each object that these hold, closures included, once and in a fixed order. The `closed` are not entered."""
    seen: dict[int, Any] = {}
    skipped = dict.fromkeys((str, bytes, int, float, bool), True)  # by type, since `isinstance` would take most time
    level = list(holders)
    for depth in range(DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if (skip := skipped.get(kind := type(value))) is None:
                skip = skipped[kind] = isinstance(value, (str, bytes, int, float, *closed))
            if not skip and id(value) not in seen:
                seen[id(value)] = value
                yield value
                if depth < DEPTH and (kind not in _CONTAINERS or value):
                    below += islice(_parts(value), _WIDTH)
        level = below


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """What a row or a batch is made of, in order."""
    if is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in fields(value)]
    if depth < DEPTH and isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part, depth + 1)
    else:
        yield value


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, tuple, deque)):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return (value.__self__,)
    if isinstance(value, FunctionType):
        return *_enclosed(value), value.__defaults__
    if isinstance(value, type | ModuleType | Tensor):
        return ()
    return fields_of(value).values()


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
