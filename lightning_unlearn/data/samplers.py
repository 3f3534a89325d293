"""Which rows a sampler serves, and samplers like it for some of them."""

import copy
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from lightning_unlearn._lightning.batch_samplers import noting_arguments
from lightning_unlearn.data.ids import Indices, as_indices

_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_PLAIN = (*_WHOLE, *_LISTS, data.SubsetRandomSampler)
_PASSES = 8  # in which a custom sampler must have served every row
_SURVEYS: dict[int, "Survey | None"] = {}  # by the id of a living sampler, which need not be hashable


def sampler_of(loader: DataLoader[Any]) -> Any:
    """What picks a loader's rows, beneath any batch sampler."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def groups_rows(loader: DataLoader[Any]) -> bool:
    """Whether a loader has a batch sampler that is not torch's own."""
    return loader.batch_sampler is not None and type(loader.batch_sampler) is not data.BatchSampler


def custom_sampler(loader: Any) -> Any | None:
    """A loader's batch sampler or sampler, if it is not torch's own."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return None
    if groups_rows(loader):
        return loader.batch_sampler
    return None if type(sampler := sampler_of(loader)) in _PLAIN else sampler


def served(loader: DataLoader[Any], length: int) -> Indices:
    """The rows that a loader may serve. A custom sampler must have a `survey`."""
    sampler = sampler_of(loader)
    return _served(sampler, length) if type(sampler) in _PLAIN else np.arange(length)


def _served(sampler: Any, length: int) -> Indices:
    if isinstance(sampler, data.WeightedRandomSampler):
        return as_indices(sampler.weights.nonzero(), length)
    if isinstance(sampler, _WHOLE):
        source = getattr(sampler, "dataset" if isinstance(sampler, data.DistributedSampler) else "data_source")
        return as_indices(range(len(source)), length)
    return as_indices(sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler, length)


@dataclass(frozen=True)
class Survey:
    """A custom sampler arranges all the rows, or those of the plain sampler in it.

    `even` says that none repeats, and `lone` that some batch of its own making has a single row.
    """

    even: bool
    lone: bool


def survey(loader: DataLoader[Any]) -> Survey | None:
    """Try out a copy of the custom sampler. `None` means that it picks among the rows, or cannot be followed."""
    sampler, found = custom_sampler(loader), None
    if id(sampler) in _SURVEYS:
        return _SURVEYS[id(sampler)]
    with suppress(Exception):  # it cannot be copied, or yields something other than indices
        found = _survey(loader, sampler)
    with suppress(TypeError):
        weakref.finalize(sampler, _SURVEYS.pop, id(sampler))
        _SURVEYS[id(sampler)] = found
    return found


def _survey(loader: Any, sampler: Any) -> Survey | None:
    length, grouped = len(loader.dataset), groups_rows(loader)
    expected, seen = np.zeros(length, bool), np.zeros(length, bool)
    expected[served(loader, length)] = True
    wraps = grouped and type(getattr(sampler, "sampler", None)) in _PLAIN
    ranks = getattr(sampler, "num_replicas", getattr(sampler, "world_size", 1)) or 1
    twin, even = _twin(sampler, loader.dataset), True
    with isolate_rng(include_cuda=False):
        for _ in range(_PASSES):
            items = list(islice(twin, _PASSES * length + 1))
            indices = as_indices([int(index) for index in (chain.from_iterable(items) if grouped else items)], length)
            if len(items) > _PASSES * length or not expected[indices].all():
                return None
            even &= len(np.unique(indices)) == len(indices)
            seen[indices] = True
            tail = max(map(len, items)) if grouped and (ranks > 1 or getattr(sampler, "drop_last", False)) else 1
            if wraps or seen.sum() > expected.sum() // ranks - tail:
                return Survey(even, grouped and min(map(len, items)) == 1)
    return None


def _twin(sampler: Any, dataset: Any) -> Any:
    held = [dataset, *(value for value in getattr(sampler, "__dict__", {}).values() if isinstance(value, data.Dataset))]
    return copy.deepcopy(sampler, {id(value): value for value in held})


def restricted(old: Any, dataset: Subset[Any], indices: Indices) -> data.Sampler[int] | None:
    """One of torch's samplers for a `dataset` of the rows at `indices`, or `None` to take them in order."""
    if isinstance(old, data.DistributedSampler):
        return data.DistributedSampler(dataset, old.num_replicas, old.rank, old.shuffle, old.seed, old.drop_last)
    if isinstance(old, data.SubsetRandomSampler):
        return data.RandomSampler(dataset, generator=old.generator)
    if isinstance(old, data.RandomSampler):
        draws = len(indices) if old.num_samples == len(old.data_source) else old.num_samples
        return data.RandomSampler(dataset, old.replacement, draws, old.generator)
    if isinstance(old, data.WeightedRandomSampler):
        draws = len(indices) if old.num_samples == len(old.weights) else old.num_samples
        weights: Any = old.weights[torch.from_numpy(indices)]
        return data.WeightedRandomSampler(
            weights, draws if old.replacement else min(draws, len(indices)), old.replacement, old.generator
        )
    return None


def rebuilt(loader: Any, dataset: Subset[Any], indices: Indices) -> Any | None:
    """The custom sampler, made anew from these rows alone, if it keeps its arguments as attributes of their names."""
    old, length = custom_sampler(loader), len(loader.dataset)

    def narrowed(value: Any) -> Any:
        if value is loader.dataset:
            return dataset
        if value is sampler_of(loader) and type(value) in _PLAIN:
            return restricted(value, dataset, indices) or data.SequentialSampler(dataset)
        if isinstance(value, data.Dataset) and len(value) == length:  # type: ignore[arg-type]
            return Subset(value, dataset.indices)
        if not isinstance(value, _LISTS) or not getattr(value, "ndim", 1) or len(value) != length:
            return value
        return value[indices] if isinstance(value, np.ndarray | torch.Tensor) else [value[i] for i in dataset.indices]

    with suppress(Exception):  # it keeps something else under an argument's name, or nothing
        arguments = {
            name: narrowed(getattr(old, name))
            for name, parameter in inspect.signature(type(old)).parameters.items()
            if hasattr(old, name) or parameter.default is not None
        }
        with noting_arguments():
            new = type(old)(**arguments)
        if survey(DataLoader(dataset, batch_sampler=new) if groups_rows(loader) else DataLoader(dataset, sampler=new)):
            return new
    return None


def sieved(loader: Any, indices: Indices) -> "_Sieved":
    """The custom sampler's own choices, without the other rows. They count within `indices`."""
    shares = isinstance(custom_sampler(loader), data.DistributedSampler)  # so that Lightning does not share it again
    return (_SievedShare if shares else _Sieved)(loader, indices)


class _Sieved(data.Sampler[Any]):
    def __init__(self, loader: Any, indices: Indices) -> None:
        self.old: Any = custom_sampler(loader)
        self._grouped = groups_rows(loader)
        self._places = np.full(len(loader.dataset), -1)
        self._places[indices] = np.arange(len(indices))
        with isolate_rng(include_cuda=False):
            self._length = sum(1 for _ in self._sieve(_twin(self.old, loader.dataset)))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._sieve(self.old)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.old, "set_epoch"):
            self.old.set_epoch(epoch)

    def _sieve(self, sampler: Any) -> Iterator[Any]:
        for item in sampler:
            places = self._places[[int(index) for index in (item if self._grouped else [item])]]
            if kept := places[places >= 0].tolist():
                yield kept if self._grouped else kept[0]


class _SievedShare(_Sieved, data.DistributedSampler[Any]):
    pass
