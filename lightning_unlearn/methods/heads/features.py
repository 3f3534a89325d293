"""The feature cache: one fixed-size record for each row, in a file that is mapped and never loaded whole.

A record ends in a checksum of its other bytes, its position and the key of the fit that wrote it. So the checksum is
overwritten together with its row, and a record that is moved, or comes from another cache, counts as damaged.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_unlearn.errors import UnlearningError

Positions = NDArray[np.int64]
Records = NDArray[Any]

NOWHERE: Positions = np.empty(0, np.int64)
REMEDY = "Restore the lineage's folder as a whole, or let `Retrain` take over."
_SEAL = 7  # bytes of checksum, which follow `present`
_CHUNK = 2**14  # records that are hashed or erased at a time


def record_type(width: int, outputs: int | None, multilabel: bool = False) -> np.dtype[Any]:
    """A row's features, its label (or its `outputs` real values or flags), and whether it is still there."""
    target = np.dtype("<i8" if outputs is None else ("u1" if multilabel else "<f8", (outputs,)))
    start = -(-2 * width // 8) * 8
    end = start + -(-target.itemsize // 8) * 8
    fields = {"names": ["features", "target", "present"], "formats": [("<i2", (width,)), target, "?"]}
    return np.dtype(fields | {"offsets": [0, start, end], "itemsize": end + 1 + _SEAL})  # type: ignore[call-overload,no-any-return]


def as_records(features: Tensor, targets: Tensor) -> Records:
    """Pack fixed-point feature rows with their labels, or with a matrix of real targets or of flags."""
    outputs = targets.shape[1] if targets.ndim > 1 else None
    records = np.zeros(len(features), record_type(features.shape[1], outputs, not targets.is_floating_point()))
    records["features"] = features.to(torch.int16).cpu().numpy()
    records["target"] = targets.cpu().numpy()
    records["present"] = True
    return records


def joined(parts: Sequence[Records]) -> Records:
    """One run of records after another, or a refusal if their targets are of different kinds."""
    check_same_kind([part.dtype for part in parts])
    # As bytes, because NumPy would leave the records' padding filled with whatever was in memory.
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def check_same_kind(types: Sequence[np.dtype[Any]]) -> None:
    """Refuse records that cannot share a cache."""
    if len(kinds := sorted({_kind(dtype["target"]) for dtype in types})) > 1:
        raise UnlearningError(f"Some rows have {kinds[0]} and others {kinds[1]}. Use one kind.")


def _kind(target: np.dtype[Any]) -> str:
    if not target.shape:
        return "one integer label"
    return "real targets" if target.base.kind == "f" else f"{target.shape[0]} target values of 0 or 1"


@dataclass
class FeatureRows:
    """Some of the cache's rows, read block by block.

    They are those at `only`, or else all that are present except those at `without`. Both are sorted.
    """

    records: Records
    count: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    only: Positions | None = None
    without: Positions = field(default_factory=lambda: NOWHERE)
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
        return self.records.dtype["target"].base.kind == "f"

    @property
    def multilabel(self) -> bool:
        """Whether each row has a flag for each output."""
        return self.records.dtype["target"].base.kind == "u"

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
            raise UnlearningError(f"The feature cache holds {seen:,} of {self.count:,} expected rows. {REMEDY}")


@dataclass(frozen=True)
class FeatureCache:
    """The first `size` records of a file. What lies past them was never committed.

    Attributes:
        keys: For each fit, the position of its first record and its key. A cache of format 1 has none.
    """

    path: Path
    dtype: np.dtype[Any]
    size: int
    keys: Sequence[Sequence[int]] = ()

    def records(self) -> Records:
        """Map the records, read-only and unchecked."""
        return self._bytes().view(self.dtype)[:, 0]

    def damaged(self, positions: Positions) -> Positions:
        """Those of the positions whose record, erased or not, fails its checksum."""
        content, found = self._bytes(), [NOWHERE]
        for part in _chunks(positions):
            found.append(part[(self._seals(content, part, part) != content[part, -_SEAL:]).any(axis=1)])
        return np.concatenate(found)

    def seal(self) -> None:
        """Give every record its checksum. Format 1 leaves those bytes unread, so a kill here does no harm."""
        content = self._bytes()
        with self.path.open("r+b") as file:
            for part in _chunks(np.arange(self.size)):
                file.write(self._sealed(content[part], part).data)
        self.sync()

    def append(self, records: Records) -> None:
        """Write records after the first `size`. They count once a cache of the new size is committed."""
        content = records.view(np.uint8).reshape(len(records), -1)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self.size * self.dtype.itemsize)
            file.write(self._sealed(content, self.size + np.arange(len(records))).data)

    def sync(self) -> None:
        """Wait until all that was written is on disk."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def erase(self, positions: Positions) -> None:
        """Overwrite those records with sealed zeros on disk, and cut off any uncommitted ones. Safe to repeat."""
        self._check_length()
        length = self.dtype.itemsize
        with self.path.open("r+b", buffering=0) as file:
            if self.path.stat().st_size > self.size * length:
                file.truncate(self.size * length)
            for part in _chunks(positions):
                blanks = np.zeros((len(part), length), np.uint8)
                for position, blank in zip(part.tolist(), self._sealed(blanks, part), strict=True):
                    file.seek(position * length)
                    file.write(blank)
            os.fsync(file.fileno())

    def _sealed(self, content: Records, positions: Positions) -> Records:
        if self.keys:
            content[:, -_SEAL:] = self._seals(content, np.arange(len(content)), positions)
        return content

    def _seals(self, content: Records, rows: Positions, positions: Positions) -> Records:
        """The checksums that these rows of `content` have at those positions."""
        starts, keys = np.array(self.keys).T
        seeds = keys[np.searchsorted(starts, positions, "right") - 1] ^ positions
        flat, length = content.reshape(-1).data, content.shape[1]
        pairs = zip((rows * length).tolist(), seeds.tolist(), strict=True)
        hashes = [xxh3_64_intdigest(flat[start : start + length - _SEAL], seed) for start, seed in pairs]
        return np.array(hashes, "<u8").view(np.uint8).reshape(-1, 8)[:, :_SEAL]

    def _bytes(self) -> Records:
        self._check_length()
        return np.asarray(np.memmap(self.path, np.uint8, "r", shape=(self.size, self.dtype.itemsize)))

    def _check_length(self) -> None:
        if not self.path.is_file() or self.path.stat().st_size < self.size * self.dtype.itemsize:
            raise UnlearningError(f"The feature cache {self.path} is missing or cut short. {REMEDY}")


def _chunks(positions: Positions) -> Iterator[Positions]:
    return (positions[start : start + _CHUNK] for start in range(0, len(positions), _CHUNK))
