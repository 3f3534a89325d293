"""Data sets that wrap another, as those do that add transforms to a split."""

from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_unlearn.data.ids import Indices, Roots, as_indices
from lightning_unlearn.errors import UnlearningError


def unwrapped(dataset: Any) -> Any:
    """The same rows, with every wrapper replaced by what it seems to wrap row for row."""
    if isinstance(dataset, Subset):
        return Subset(unwrapped(dataset.dataset), dataset.indices)
    if isinstance(dataset, ConcatDataset):
        return ConcatDataset([unwrapped(part) for part in dataset.datasets])
    held = getattr(dataset, "__dict__", {})
    inner = [value for value in held.values() if isinstance(value, Dataset) and isinstance(value, Sized)]
    if len(inner) != 1 or inner[0] is dataset:
        return dataset
    if len(inner[0]) == len(dataset):
        return unwrapped(inner[0])
    with suppress(UnlearningError, KeyError, ValueError):  # it has no such list, or one of something else
        if len(indices := as_indices(held["indices"], len(inner[0]))) == len(dataset):
            return Subset(unwrapped(inner[0]), indices.tolist())
    return dataset


@dataclass(frozen=True)
class Beneath:
    """The full data sets beneath the wrappers of some roots. The roots' row i is their row `table[i]`."""

    dataset: Any
    roots: Roots
    table: Indices

    @classmethod
    def of(cls, roots: Roots) -> "Beneath":
        """No row is read."""
        dataset = unwrapped(ConcatDataset(roots.datasets))
        full = Roots.of(dataset)
        return cls(dataset, full, full.positions(dataset))

    def positions(self, dataset: Any) -> Indices | None:
        """Where each row of `dataset` lies in the full set, if it comes from that very one."""
        bare = unwrapped(dataset)
        return self.roots.positions(bare) if self.roots.include(Roots.of(bare)) else None


def split_of(roots: Roots) -> int | None:
    """The size of the full set, if a position in these roots means another row than it does there."""
    beneath = Beneath.of(roots)
    return None if np.array_equal(beneath.table, np.arange(len(beneath.roots))) else len(beneath.roots)
