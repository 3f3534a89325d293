"""What the user's classes and functions hold outside any instance, and which names their code reads."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._namespaces import PACKAGES, either
from lightning_unlearn.mechanisms.generators import held_generators, with_submodules
from lightning_unlearn.store.objects import reachable

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchmetrics", "numpy", "PIL", "timm", "transformers", "peft"),
    *(*PACKAGES, "lightning_utilities", "lightning_unlearn", "jsonargparse"),
}
_NEVER_IN_A_STAGE = ("validation", "on_validation", "test_", "on_test", "predict_", "on_predict", "prepare_data")
_COLLECTING = ("append", "appendleft", "extend", "add", "clear")


@dataclass(frozen=True)
class Names:
    """The attributes and variables in some code. One that it only assigns, counts up or appends to is not `read`."""

    read: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    module_level: frozenset[str] = frozenset()

    def __or__(self, other: "Names") -> "Names":
        return Names(self.read | other.read, self.stored | other.stored, self.module_level | other.module_level)


def is_users(value: type | FunctionType) -> bool:
    """Whether a class or a function comes from outside the libraries that a stage is built on."""
    return str(value.__module__).partition(".")[0] not in _LIBRARIES


class UserCode:
    """The user's classes and functions within reach of some objects, but not through the `closed` types.

    Attributes:
        constants: The classes' attributes, as `Class.name`.
        variables: The globals and enclosed variables that the functions use, as `function:name`.
        figures: The figures that each function has in its source, as `Class.function:figures`.
        names: What all the functions read and write.
    """

    def __init__(self, holders: Iterable[Any], closed: tuple[type, ...] = ()) -> None:
        self._closed = (either(Trainer), *closed)
        self._holders = list(with_submodules(holders))
        self.constants: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self.figures: dict[str, list[float]] = {}
        self.names = Names()
        self._seen: set[Any] = set()
        for value in reachable(self._holders, self._closed):
            value = value.__func__ if isinstance(value, MethodType) else value
            self._enter(value if isinstance(value, type | FunctionType) else type(value))

    def holders(self) -> list[Any]:
        """The objects given, and all that their code holds."""
        return [*self._holders, *self.constants.values(), *self.variables.values()]

    def generators(self) -> list[Any]:
        """The random generators among all that, in a fixed order."""
        return held_generators(self.holders(), self._closed)

    def _enter(self, value: type | FunctionType) -> None:
        if value in self._seen or not is_users(value):
            return
        self._seen.add(value)
        if isinstance(value, type):
            for name, part in vars(value).items():
                if function := _function(part):
                    if not name.startswith(_NEVER_IN_A_STAGE) and not name.endswith("_dataloader"):
                        self._enter(function)
                elif not (name.startswith("__") or name == "_abc_impl" or hasattr(part, "__get__")):
                    self.constants[f"{value.__name__}.{name}"] = part
            for base in value.__bases__:
                self._enter(base)
            return
        self.names |= _names(value.__code__)
        self.figures.setdefault(f"{value.__qualname__}:figures", []).extend(_figures(value.__code__.co_consts))
        for name, part in variables_of(value):
            if not isinstance(part, type | FunctionType):
                self.variables[f"{value.__name__}:{name}"] = part
            elif part.__module__ == value.__module__:  # or every package that it imports would be searched
                self._enter(part)


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The enclosed variables and the globals that a function uses."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    for name in sorted(_names(function.__code__).module_level & function.__globals__.keys()):
        if not isinstance(function.__globals__[name], ModuleType):
            yield name, function.__globals__[name]


def names_from(kind: type, *methods: str) -> Names:
    """The names in these methods of a user's class, and in those of its other methods that they lead to."""
    names, todo, done = Names(), set(methods), set()
    while todo:
        done.add(method := todo.pop())
        for base in kind.__mro__:
            if (function := _function(vars(base).get(method))) and is_users(function):
                names |= _names(function.__code__)
        todo = (todo | names.read) - done
    return names


def is_table(value: Any) -> bool:
    """Whether it holds whole numbers alone, and several, as class counts or a vocabulary do."""
    parts = list(value.values()) if isinstance(value, Mapping) else value
    whole = isinstance(parts, list | tuple) and all(isinstance(p, Integral) and not isinstance(p, bool) for p in parts)
    return whole and len(parts) > 1


def _figures(constants: tuple[Any, ...]) -> Iterator[float]:
    """A lone whole number is left out, since releases of Python differ in which they list."""
    for part in constants:
        if isinstance(part, float):
            yield part
        elif isinstance(part, tuple):
            yield from part if is_table(part) else _figures(part)
        elif isinstance(part, CodeType):
            yield from _figures(part.co_consts)


def _function(value: Any) -> FunctionType | None:
    if isinstance(value, property | staticmethod | classmethod):
        value = value.fget if isinstance(value, property) else value.__func__
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) else None


@lru_cache(4096)
def _names(code: CodeType) -> Names:
    steps = list(dis.get_instructions(code))
    places = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
    # In `counts[key] += 1` or `Member.calls += 1`, the loads begin at the same place in the source as the store.
    targets = {place for step, place in zip(steps, places, strict=True) if step.opname.startswith("STORE_")}
    targets = {place for place in targets if place and place[1] is not None}
    read = {
        step.argval
        for step, place, following in zip(steps, places, steps[1:], strict=False)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
        and place not in targets
        and not (following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _COLLECTING)
    }
    names = Names(
        frozenset(read),
        frozenset(step.argval for step in steps if step.opname == "STORE_ATTR"),
        frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")),
    )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= _names(inner)
    return names
