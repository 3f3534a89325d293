"""Random generators that objects hold. How far each has got depends on the rows that it has served."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn.mechanisms.seeding import derive_seed
from lightning_unlearn.store.objects import reachable
from lightning_unlearn.store.state import digest

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def held_generators(
    holders: Iterable[Any], closed: tuple[type, ...] = (), *, named: bool = True, nearby: bool = False
) -> list[Any]:
    """The torch, NumPy and Python generators within reach of these objects, but not through the `closed` types.

    With `named`, also those that the user's code among them names as global variables. With `nearby`, also those in
    their classes and at the top of their source files, a library's too.
    """
    found = list(reachable(with_submodules(holders), closed))
    found += _nearby(found) if nearby else ()
    found += _named_globals(found, closed) if named else ()
    generators = {id(value): value for value in found if isinstance(value, _KINDS)}
    return [value for value in generators.values() if not isinstance(value, random.SystemRandom)]


def reseed(generators: Iterable[Any], seed: int) -> None:
    """Start each anew, from a seed of its own. Twins stay twins, as those for an image and its mask must."""
    generators, numbers = list(generators), dict[str, int]()
    for number, generator in enumerate(generators):
        own = derive_seed(
            seed, "generator", numbers.setdefault(origin(generator), number) if len(generators) > 1 else 0
        )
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


def with_submodules(holders: Iterable[Any]) -> Iterator[Any]:
    """The objects in order, with each module's submodules after it."""
    for holder in holders:
        yield from holder.modules() if isinstance(holder, nn.Module) else (holder,)


def _nearby(values: list[Any]) -> list[Any]:
    kinds = dict.fromkeys(base for kind in dict.fromkeys(map(type, values)) for base in kind.__mro__)
    files = (vars(sys.modules[kind.__module__]) for kind in kinds if kind.__module__ in sys.modules)
    scopes = [*files, *(value.__globals__ for value in values if isinstance(value, FunctionType))]
    distinct: Iterable[Any] = [*map(vars, kinds), *{id(scope): scope for scope in scopes}.values()]
    return [value for scope in distinct for value in scope.values() if issubclass(type(value), _KINDS)]


def _named_globals(values: list[Any], closed: tuple[type, ...]) -> list[Any]:
    """What the user's own code among these objects names, through any function or module of the user's."""
    found, seen, todo = [], set(), [*values, *dict.fromkeys(map(type, values))]
    while todo:
        value = todo.pop()
        if isinstance(value, type | FunctionType) and value not in seen and is_users_module(value.__module__):
            seen.add(value)
            named = [*vars(value).values(), *value.__bases__] if isinstance(value, type) else _globals_of(value)
            named = [part.__func__ if isinstance(part, staticmethod | classmethod) else part for part in named]
            found += (held := list(reachable(named, closed)))
            todo += [*held, *dict.fromkeys(map(type, held))]
    return found


def _globals_of(function: FunctionType) -> list[Any]:
    codes, names = [function.__code__], list[str]()
    while codes:
        names += (code := codes.pop()).co_names
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    values = [function.__globals__.get(name) for name in names]
    modules = [value for value in values if isinstance(value, ModuleType) and is_users_module(value.__name__)]
    return [*values, *(vars(module).get(name) for module in modules for name in names)]


@cache
def is_users_module(module: str | None) -> bool:
    """Whether a module is no part of Python or of an installed package."""
    package = str(module).partition(".")[0]
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    installed = not {"site-packages", "dist-packages"}.isdisjoint(folders)
    return not installed and package not in (*sys.stdlib_module_names, "lightning_unlearn")


def origin(generator: Any) -> str:
    """What equally seeded generators have in common: their seed if they know it, or else their state."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.initial_seed()}"
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.seed_seq)
    state = generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    return digest(state)


def _way_back(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
