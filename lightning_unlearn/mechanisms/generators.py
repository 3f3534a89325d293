"""Random generators that objects hold. How far each has got depends on the rows that it has served."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn.mechanisms.seeding import derive_seed
from lightning_unlearn.store.objects import reachable

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def held_generators(holders: Iterable[Any], closed: tuple[type, ...] = (), *, named: bool = True) -> list[Any]:
    """The torch, NumPy and Python generators within reach of these objects, but not through the `closed` types.

    With `named`, also those that their code names as global variables.
    """
    found = list(reachable(_with_submodules(holders), closed))
    found += _named_globals(found) if named else ()
    generators = {id(value): value for value in found if isinstance(value, _KINDS)}
    return [value for value in generators.values() if not isinstance(value, random.SystemRandom)]


def reseed(generators: Iterable[Any], seed: int) -> None:
    """Start each anew, from a seed of its own."""
    for number, generator in enumerate(generators):
        own = derive_seed(seed, "generator", number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own >> 32 if isinstance(generator, np.random.RandomState) else own)


@contextmanager
def reseeded(holders: Iterable[Any], seed: int, closed: tuple[type, ...] = ()) -> Iterator[list[Any]]:
    """Reseed the generators that these objects hold, and give them their state back after. It yields them."""
    generators = held_generators(holders, closed)
    with ExitStack() as stack:
        for generator in generators:
            stack.callback(_way_back(generator))
        reseed(generators, seed)
        yield generators


def end_workers(holders: Iterable[Any], closed: tuple[type, ...] = ()) -> None:
    """Make the loaders within reach start new workers. Persistent ones keep the random state of their past."""
    for value in reachable(holders, closed):
        if isinstance(value, DataLoader):
            value._iterator = None


def _with_submodules(holders: Iterable[Any]) -> Iterator[Any]:
    for holder in holders:
        yield from holder.modules() if isinstance(holder, nn.Module) else (holder,)


def _named_globals(values: list[Any]) -> list[Any]:
    classes = dict.fromkeys(cls for kind in dict.fromkeys(map(type, values)) for cls in kind.__mro__)
    own = [cls for cls in classes if not cls.__module__.startswith(("torch.", "lightning.", "builtins"))]
    members = [*values, *(member for cls in own for member in vars(cls).values())]
    functions = [member for member in members if isinstance(member, FunctionType)]
    return [*members[len(values) :], *(f.__globals__.get(name) for f in functions for name in f.__code__.co_names)]


def _way_back(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
