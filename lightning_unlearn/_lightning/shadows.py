"""Temporary stand-ins for an object's attributes. Its class is never touched."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from lightning_unlearn._lightning.bases import defaults_of


@contextmanager
def shadowed(target: object, /, **values: Any) -> Iterator[None]:
    """Give one object other attributes or methods for a while."""
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def without_hooks(target: LightningModule | LightningDataModule, *names: str) -> AbstractContextManager[None]:
    """Put Lightning's own defaults in place of the user's hooks, so that they count as not overridden."""
    base = defaults_of(target)
    return shadowed(target, **{name: MethodType(getattr(base, name), target) for name in names})


def ignore(*args: Any, **kwargs: Any) -> None:
    """A stand-in that does nothing."""
