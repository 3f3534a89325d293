"""Lightning ships twice, as `lightning` and as `pytorch_lightning`, with classes that do not know each other.

This package is written against the first. It recognises the user's objects with `either`, and gives a Trainer things
of that Trainer's own namespace with `like`. It never imports `pytorch_lightning` before the user has.
"""

import importlib
import sys
from abc import ABCMeta
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, TypeVar, cast

T = TypeVar("T")

OLD = "pytorch_lightning"
PACKAGES = ("lightning", OLD, "lightning_fabric")
_RENAMED = {"lightning.pytorch": OLD, "lightning.fabric": "lightning_fabric"}


def from_lightning(thing: Any) -> bool:
    """Whether Lightning itself defines this class or function."""
    return str(thing.__module__).partition(".")[0] in PACKAGES


@cache
def either(*kinds: Callable[..., T] | str) -> type[T]:
    """For `isinstance`: these classes of Lightning's, in both namespaces. Give by name one that some releases lack."""
    names = {kind if isinstance(kind, str) else kind.__name__ for kind in kinds}

    def has_base(_: type, other: type) -> bool:
        return any(base.__name__ in names and from_lightning(base) for base in other.__mro__)

    return cast(type[T], ABCMeta("Either", (), {"__subclasshook__": classmethod(has_base)}))


def is_old(host: object) -> bool:
    """Whether an object belongs to `pytorch_lightning`. A module of ours belongs where its Trainer does."""
    packages = _packages_of(host)
    return OLD in packages and ("lightning" not in packages or is_old(getattr(host, "_trainer", None)))


def like(host: object, thing: T) -> T:
    """A class, function or module of `lightning`, or our subclass of such a class, for the namespace of `host`."""
    same: T = old_twin(thing) if is_old(host) else thing
    return same


def rehomed(host: object, value: T) -> T:
    """An object that this package has just made, changed in place to suit the namespace of `host`."""
    if is_old(host) and _packages_of(value) & {"lightning", OLD} == {"lightning"}:
        value.__class__ = like(host, type(value))
    return value


@cache
def old_twin(thing: Any) -> Any:
    """What `like` gives for a host of `pytorch_lightning`."""
    if isinstance(thing, ModuleType):
        return _old_module(thing.__name__)
    if from_lightning(thing):
        return getattr(_old_module(thing.__module__), thing.__name__)
    order = [old_twin(base) if from_lightning(base) else base for base in thing.__mro__]
    # Inheriting from both would run both constructors. With an order of its own, `super()` meets the twins alone.
    metaclass = type("Twin", (type(thing),), {"mro": lambda twin: [twin, *order]})
    return metaclass(thing.__name__, (thing,), {"__module__": thing.__module__})


def _packages_of(value: object) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in type(value).__mro__}


def _old_module(name: str) -> ModuleType:
    package = ".".join(name.split(".")[:2])
    return importlib.import_module(name.replace(package, _RENAMED[package], 1))


class _OldImport:
    """A finder that runs some actions at the end of `import pytorch_lightning`."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == OLD else None
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                for action in self.actions:
                    action()

            vars(spec.loader)["exec_module"] = load_and_act
        return spec


_OLD_IMPORT = _OldImport()


def once_old_is_imported(action: Callable[[], None]) -> None:
    """Act now if the user has imported `pytorch_lightning`, or else when they do."""
    if OLD in sys.modules:
        return action()
    if not _OLD_IMPORT.actions:
        sys.meta_path.insert(0, _OLD_IMPORT)
    _OLD_IMPORT.actions.append(action)
