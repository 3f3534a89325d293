"""The feature cache: one fixed-size record for each row, in a file that is mapped and never loaded whole."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_unlearn.errors import UnlearningError

Positions = NDArray[np.int64]
Records = NDArray[Any]

_REMEDY = "Restore the lineage's folder as a whole, or let `Retrain` take over."


def record_type(width: int, outputs: int | None) -> np.dtype[Any]:
    """A row's features, its label (or its `outputs` values, for regression), and whether it is still there."""
    target = ("target", "<i8") if outputs is None else ("target", "<f8", (outputs,))
    return np.dtype([("features", "<i2", (width,)), target, ("present", "?")], align=True)


def as_records(features: Tensor, targets: Tensor) -> Records:
    """Pack fixed-point feature rows with their labels, or with a matrix of real targets."""
    records = np.zeros(len(features), record_type(features.shape[1], targets.shape[1] if targets.ndim > 1 else None))
    records["features"] = features.to(torch.int16).cpu().numpy()
    records["target"] = targets.cpu().numpy()
    records["present"] = True
    return records


@dataclass
class FeatureRows:
    """Some of the cache's rows, read block by block.

    They are those at `only`, or else all that are present except those at `without`. Both are sorted.
    """

    records: Records
    count: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    only: Positions | None = None
    without: Positions = field(default_factory=lambda: np.empty(0, np.int64))
    passes: int = 0

    def __len__(self) -> int:
        return self.count

    @property
    def width(self) -> int:
        """Columns of a row, its bias entry included."""
        return int(self.records.dtype["features"].shape[0])

    @property
    def regression(self) -> bool:
        """Whether the targets are real values, not labels."""
        return bool(self.records.dtype["target"].shape)

    def blocks(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass: features as whole numbers in float64, and their targets, at most `size` rows at a time."""
        self.passes += 1
        seen = 0
        for start in range(0, len(self.records if self.only is None else self.only), size):
            if self.only is None:
                block = self.records[start : start + size]
                keep = block["present"].copy()
                first, last = np.searchsorted(self.without, [start, start + size])
                keep[self.without[first:last] - start] = False
            else:
                block = self.records[self.only[start : start + size]]
                keep = block["present"]
            if keep.any():
                features = torch.from_numpy(block["features"][keep]).to(self.device).double()
                seen += len(features)
                yield features, torch.from_numpy(block["target"][keep]).to(self.device)
        if seen != self.count:  # sums and gradients over other rows than the ledger's would void the certificate
            raise UnlearningError(f"The feature cache holds {seen:,} of {self.count:,} expected rows. {_REMEDY}")


@dataclass(frozen=True)
class FeatureCache:
    """The first `size` records of a file. What lies past them was never committed."""

    path: Path
    dtype: np.dtype[Any]
    size: int

    def records(self) -> Records:
        """Map the records, read-only."""
        self._check_length()
        return np.asarray(np.memmap(self.path, self.dtype, "r", shape=(self.size,)))

    def holds(self, positions: Sequence[int]) -> bool:
        """Whether any of those records has yet to be erased."""
        return bool(self.records()["present"][np.array(positions, np.int64)].any())

    def sync(self) -> None:
        """Wait until all that was appended is on disk."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def erase(self, positions: Positions) -> None:
        """Overwrite those records with zeros on disk, and cut off any uncommitted ones. Safe to repeat."""
        self._check_length()
        blank = bytes(self.dtype.itemsize)
        with self.path.open("r+b", buffering=0) as file:
            if self.path.stat().st_size > self.size * len(blank):
                file.truncate(self.size * len(blank))
            for position in positions.tolist():
                file.seek(position * len(blank))
                file.write(blank)
            os.fsync(file.fileno())

    def _check_length(self) -> None:
        if not self.path.is_file() or self.path.stat().st_size < self.size * self.dtype.itemsize:
            raise UnlearningError(f"The feature cache {self.path} is missing or cut short. {_REMEDY}")


def append_records(path: Path, records: Records) -> None:
    """Add records to the end of a cache's file. They count once a `FeatureCache` of the new size is committed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(records.view(np.uint8).data)
