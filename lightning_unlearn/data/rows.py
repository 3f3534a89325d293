"""The rows that a loader serves, and new loaders for some of them."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from lightning_unlearn.data.ids import IdSource, Indices, Roots, as_indices
from lightning_unlearn.records.history import Scheme
from lightning_unlearn.records.idsets import Ids, contains

_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order"),
)


def dataset_of(loader: Any) -> Any | None:
    """The map-style data set behind a DataLoader, if there is one."""
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, data.IterableDataset):
        return loader.dataset if hasattr(loader.dataset, "__len__") else None
    return None


def why_opaque(loader: Any) -> str | None:
    """Why the rows that `loader` serves cannot be told, or `None` if they can."""
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not one DataLoader"
    if dataset_of(loader) is None:
        return "its data set is a stream"
    if type(loader).__iter__ is not DataLoader.__iter__:
        return f"{type(loader).__name__} iterates in its own way"
    if loader.batch_sampler is not None and type(loader.batch_sampler) is not data.BatchSampler:
        return f"it has the custom batch sampler {type(loader.batch_sampler).__name__}"
    if type(sampler := sampler_of(loader)) not in (*_WHOLE, *_LISTS, data.SubsetRandomSampler):
        return f"it has the custom sampler {type(sampler).__name__}"
    return None


@dataclass(frozen=True)
class Rows:
    """Some rows of a loader's data set: `ids[i]` is the id of `source.dataset[indices[i]]`."""

    source: DataLoader[Any]
    indices: Indices
    ids: Ids
    roots: Roots
    scheme: Scheme

    @classmethod
    def of(cls, loader: DataLoader[Any], ids: IdSource, within: Roots | None = None) -> "Rows":
        """Every row that a loader may serve, read from its sampler and not by iterating, which loses `drop_last`'s.

        The loader must not be opaque. If its data sets are among `within`, positions count from there.
        """
        roots = Roots.of(loader.dataset)
        if within is not None and within.include(roots):
            roots = within
        positions = roots.positions(loader.dataset)
        indices = _served(sampler_of(loader), len(positions))
        return cls(loader, indices, roots.ids(positions[indices], ids), roots, roots.scheme(ids))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def weighted(self) -> bool:
        """Whether some rows are drawn more often than others."""
        return isinstance(sampler_of(self.source), data.WeightedRandomSampler)

    @property
    def batch_size(self) -> int | None:
        """The loader's batch size, or `None` if the data set serves whole batches."""
        return getattr(self.source.batch_sampler, "batch_size", None)

    @property
    def dataset(self) -> Subset[Any]:
        """These rows alone, in order."""
        return Subset(self.source.dataset, array("q", self.indices.tobytes()))  # compact, and yields plain ints

    @property
    def start_worker(self) -> Callable[[int], None] | None:
        """The user's `worker_init_fn`, for a loader whose data set has the user's own as `.dataset`."""
        return start_worker(self.source)

    @property
    def parts(self) -> list["Rows"]:
        """The rows of each loader, where there are several."""
        return [self]

    def combined(self, make: Callable[["Rows"], Any]) -> Any:
        """What `make` gives for each of the `parts`, arranged as the user's loaders are."""
        return make(self)

    def select(self, which: NDArray[Any]) -> "Rows":
        """The rows picked by a mask or by places in `ids`."""
        return replace(self, indices=self.indices[which], ids=self.ids[which])

    def without(self, ids: Ids) -> "Rows":
        """The rows whose ids are not among the sorted `ids`."""
        return self.select(~contains(ids, self.ids))

    def loader(self, **options: Any) -> DataLoader[Any]:
        """A new loader of these rows, since the workers of an old one would go on serving the others.

        It is made like the user's, but for the DataLoader `options` given. A sampler there counts within these rows.
        """
        dataset = self.dataset
        settings = {name: getattr(self.source, name) for name in _SETTINGS}
        settings["worker_init_fn"] = self.start_worker
        if "batch_sampler" not in options:
            settings["batch_size"] = self.batch_size
            settings["drop_last"] = getattr(self.source.batch_sampler, "drop_last", False)
            if not options.keys() & {"sampler", "shuffle"}:
                settings["sampler"] = self._restricted_sampler(dataset)
        return DataLoader(dataset, **settings | options)

    def _restricted_sampler(self, dataset: Subset[Any]) -> data.Sampler[int] | None:
        old = sampler_of(self.source)
        if isinstance(old, data.DistributedSampler):
            return data.DistributedSampler(dataset, old.num_replicas, old.rank, old.shuffle, old.seed, old.drop_last)
        if isinstance(old, data.SubsetRandomSampler):
            return data.RandomSampler(dataset, generator=old.generator)
        if isinstance(old, data.RandomSampler):
            draws = len(self) if old.num_samples == len(old.data_source) else old.num_samples
            return data.RandomSampler(dataset, old.replacement, draws, old.generator)
        if isinstance(old, data.WeightedRandomSampler):
            draws = len(self) if old.num_samples == len(old.weights) else old.num_samples
            weights: Any = old.weights[torch.from_numpy(self.indices)]
            return data.WeightedRandomSampler(
                weights, draws if old.replacement else min(draws, len(self)), old.replacement, old.generator
            )
        return None


def start_worker(loader: DataLoader[Any]) -> Callable[[int], None] | None:
    """A loader's `worker_init_fn`, for another whose data set has this one's as `.dataset`."""
    return loader.worker_init_fn and partial(_start_worker, loader.worker_init_fn)


def _start_worker(function: Callable[[int], None], number: int) -> None:
    worker: Any = data.get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)  # where such functions look for it
    function(number)


def sampler_of(loader: DataLoader[Any]) -> Any:
    """What picks a loader's rows."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _served(sampler: Any, length: int) -> Indices:
    if isinstance(sampler, data.WeightedRandomSampler):
        return as_indices(sampler.weights.nonzero(), length)
    if isinstance(sampler, _WHOLE):
        source = getattr(sampler, "dataset" if isinstance(sampler, data.DistributedSampler) else "data_source")
        return as_indices(range(len(source)), length)
    return as_indices(sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler, length)
