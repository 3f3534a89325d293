"""Where each id's rows lie in the feature cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from lightning_unlearn.methods.heads.features import Positions
from lightning_unlearn.records.idsets import NO_IDS, Counts, Ids, contains
from lightning_unlearn.store import checkpoints


@dataclass(frozen=True)
class RowIndex:
    """Row `positions[i]` of the cache has the id `ids[i]`. The ids are sorted, and rows may share one."""

    ids: Ids
    positions: Positions

    @classmethod
    def empty(cls) -> Self:
        """The index of no rows."""
        return cls(NO_IDS, np.empty(0, np.int64))

    @classmethod
    def load(cls, path: Path, checksum: str | None = None) -> Self:
        """Read what `save` wrote, and refuse any file but the one with that checksum."""
        content = checkpoints.load(path, checksum)
        letters = content["ids"].numpy()
        return cls(letters.view(f"S{letters.shape[1]}")[:, 0], content["positions"].numpy())

    def save(self, path: Path) -> str:
        """Write the index atomically, and return its checksum."""
        letters = torch.from_numpy(self.ids.view(np.uint8).reshape(len(self.ids), self.ids.itemsize))
        return checkpoints.save(path, {"ids": letters, "positions": torch.from_numpy(self.positions)})

    def counts(self, ids: Ids) -> Counts:
        """How many rows each of `ids` has."""
        first, last = self._spans(ids)
        return last - first

    def find(self, ids: Ids) -> Positions:
        """The sorted positions of all rows that have one of these distinct ids."""
        first, last = self._spans(ids)
        counts = last - first
        return np.sort(self.positions[np.repeat(last - counts.cumsum(), counts) + np.arange(counts.sum())])

    def ids_at(self, positions: Positions) -> Ids:
        """The sorted, distinct ids of the rows at these positions."""
        return np.unique(self.ids[np.isin(self.positions, positions)])

    def replaced(self, old: Ids, new: Ids, start: int) -> "RowIndex":
        """Without the sorted ids `old`, and with the rows of the ids `new`, which lie from position `start` on."""
        keep = ~contains(old, self.ids)
        ids = np.concatenate([self.ids[keep], new])
        order = np.argsort(ids, kind="stable")
        return RowIndex(ids[order], np.concatenate([self.positions[keep], start + np.arange(len(new))])[order])

    def _spans(self, ids: Ids) -> tuple[Positions, Positions]:
        narrow = ids.astype(self.ids.dtype)  # or NumPy would widen a copy of the whole index
        first, last = (np.searchsorted(self.ids, narrow, side) for side in ("left", "right"))
        return first, np.where(narrow == ids, last, first)
