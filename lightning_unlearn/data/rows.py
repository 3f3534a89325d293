"""The rows that a loader serves, and new loaders for some of them."""

import copy
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng
from numpy.typing import NDArray
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from lightning_unlearn.data import samplers
from lightning_unlearn.data.ids import IdSource, Indices, Roots
from lightning_unlearn.data.samplers import custom_sampler, groups_rows, sampler_of
from lightning_unlearn.records.history import Scheme
from lightning_unlearn.records.idsets import Ids, contains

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
    if (sampler := custom_sampler(loader)) is not None and not samplers.survey(loader):
        return f"it has the custom {'batch ' * groups_rows(loader)}sampler {type(sampler).__name__}, which picks rows"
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
        indices = samplers.served(loader, len(positions))
        return cls(loader, indices, roots.ids(positions[indices], ids), roots, roots.scheme(ids))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def weighted(self) -> bool:
        """Whether some rows are drawn more often than others."""
        return isinstance(sampler_of(self.source), data.WeightedRandomSampler)

    @property
    def batch_size(self) -> int | None:
        """The loader's batch size, or `None` if the data set serves whole batches or the batch sampler states none."""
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
        own = not options.keys() & {"batch_sampler", "sampler", "shuffle"}
        if own and groups_rows(self.source):
            settings["batch_sampler"] = self._sampler(dataset)
        elif "batch_sampler" not in options:
            settings["batch_size"] = self.batch_size
            settings["drop_last"] = bool(getattr(self.source.batch_sampler, "drop_last", False))
            settings["sampler"] = self._sampler(dataset) if own else None
        return DataLoader(dataset, **settings | options)

    def loader_without_lone(self) -> DataLoader[Any]:
        """A row that its batch sampler leaves alone comes twice, unless the user's own loader has such batches too."""
        if (found := samplers.survey(self.source)) and found.lone:
            return self.loader()
        return self.loader(collate_fn=partial(_paired, self.source.collate_fn))

    def sampler_assumptions(self) -> list[str]:
        """What a training on `loader` must assume, since the user's sampler was made with the forgotten rows."""
        sentences = ["The sampler's weights for the retained rows do not depend on the forgotten rows."] * self.weighted
        for part in self.parts:
            if (sampler := custom_sampler(part.source)) is not None:
                with isolate_rng(include_cuda=False):
                    anew = samplers.rebuilt(part.source, part.dataset, part.indices) is not None
                sentences.append(
                    f"The {type(sampler).__name__} was made anew for the retained rows. Its other arguments do not "
                    "depend on the forgotten ones."
                    if anew
                    else f"The forgotten rows were taken out of what the {type(sampler).__name__} serves. How it "
                    "groups and orders the retained rows carries nothing of them."
                )
        return sentences

    def _sampler(self, dataset: Subset[Any]) -> Any:
        if custom_sampler(self.source) is None:
            return samplers.restricted(sampler_of(self.source), dataset, self.indices)
        new = samplers.rebuilt(self.source, dataset, self.indices)
        return samplers.sieved(self.source, self.indices) if new is None else new


def _paired(collate: Callable[[Any], Any], rows: Any) -> Any:
    return collate([*rows, *copy.deepcopy(rows)] if isinstance(rows, list) and len(rows) == 1 else rows)


def start_worker(loader: DataLoader[Any]) -> Callable[[int], None] | None:
    """A loader's `worker_init_fn`, for another whose data set has this one's as `.dataset`."""
    return loader.worker_init_fn and partial(_start_worker, loader.worker_init_fn)


def _start_worker(function: Callable[[int], None], number: int) -> None:
    worker: Any = data.get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)  # where such functions look for it
    function(number)
