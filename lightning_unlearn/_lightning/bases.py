"""The bases of our callbacks and modules, which a Trainer of either namespace takes for its own."""

from types import FunctionType, MethodType
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning_utilities.core.overrides import is_overridden

from lightning_unlearn._namespaces import either, is_old, like, old_twin, once_old_is_imported


class AnyCallback(Callback):
    """Also a callback of `pytorch_lightning`, once that is imported."""


class AnyModule(LightningModule):
    """Also a module of `pytorch_lightning`, once that is imported."""


def defaults_of(target: object) -> type:
    """The class that has the default hooks of a module or a DataModule."""
    return like(target, LightningModule if isinstance(target, either(LightningModule)) else LightningDataModule)


def overrides(hook: str, target: object) -> bool:
    """Whether a module or a DataModule has a hook of its own."""
    return target is not None and is_overridden(hook, target, defaults_of(target))


class _Default:
    """An inherited method, from the namespace of the module's Trainer, which takes any other for an override."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: AnyModule | None, owner: type[AnyModule]) -> Any:
        found = getattr(super(AnyModule, owner if module is None else module), self.name)
        if is_old(module) and getattr(found, "__func__", None) is getattr(LightningModule, self.name):
            return MethodType(getattr(old_twin(LightningModule), self.name), module)
        return found


def _join_old_namespace() -> None:
    AnyCallback.__bases__ += (old_twin(Callback),)
    AnyModule.__bases__ += (old := old_twin(LightningModule),)
    for base in LightningModule.__mro__:
        if base.__module__.endswith((".core.module", ".core.hooks")):
            for name, value in vars(base).items():
                if isinstance(value, FunctionType) and name[0] != "_" and hasattr(old, name):
                    setattr(AnyModule, name, _Default(name))


once_old_is_imported(_join_old_namespace)
