"""Loaders whose rows cannot be listed, or that wrap the training data's in another way, may serve no forgotten row."""

import copy
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import IdSource, Roots
from lightning_unlearn.data.rows import Rows, dataset_of, why_opaque
from lightning_unlearn.data.wrappers import Beneath
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.idsets import Ids, contains


def forgotten_beneath(dataset: Any, forgotten: Ids, source: IdSource, known: Roots) -> NDArray[np.bool_] | None:
    """Which rows of a data set are forgotten, if it and the training data wrap one full set."""
    beneath = Beneath.of(known)
    if (positions := beneath.positions(dataset)) is None:
        return None
    return np.isin(positions, beneath.table[contains(forgotten, known.ids(np.arange(len(known)), source))])


def screened(loader: DataLoader[Any], gone: NDArray[np.bool_], what: str) -> DataLoader[Any]:
    """The loader without the rows that are `gone`, or, if its sampler is its own, one that refuses to serve them."""
    if not gone.any():
        return loader
    if not why_opaque(loader):
        rows = Rows.of(loader, None)
        return rows.select(~gone[rows.indices]).loader()
    guard = _Guarded(dataset_of(loader), gone, what)
    for keys in islice(loader.batch_sampler or loader.sampler, len(gone)):  # so that it usually fails before any work
        guard.check(keys)
    twin = copy.copy(loader)
    vars(twin).update(dataset=guard, _iterator=None)
    return twin


class _Guarded(Dataset[Any]):
    """A sampler may draw other rows in a later epoch."""

    def __init__(self, dataset: Any, gone: NDArray[np.bool_], what: str) -> None:
        self._dataset, self._gone, self._what = dataset, gone, what

    def check(self, keys: Any) -> None:
        indices = np.asarray(keys, dtype=object).reshape(-1)
        if any(hasattr(index, "__index__") and self._gone[index] for index in indices):
            raise UnlearningError(
                f"The sampler of {self._what} serves a row that is forgotten, by this request or an earlier one. "
                "Leave every such row out of it, or use one of torch's own samplers, which is done for you."
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> Any:
        self.check(key)
        return self._dataset[key]

    def __getitems__(self, keys: Any) -> Any:
        self.check(keys)
        read_many = getattr(self._dataset, "__getitems__", None)
        return read_many(keys) if read_many else [self._dataset[key] for key in keys]
