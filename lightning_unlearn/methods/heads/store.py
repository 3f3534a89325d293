"""A linear head's files in its lineage's folder. Only rank 0 opens them."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import serialization

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.heads.features import NOWHERE, FeatureCache, FeatureRows, Positions, record_type
from lightning_unlearn.methods.heads.row_index import RowIndex
from lightning_unlearn.methods.heads.task import Release, Saved, Task, Tensors
from lightning_unlearn.records.idsets import Ids, contains, tally
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.backbones import BACKBONE_FILE

FORMAT_VERSION = 2  # of the state below and of the cache's records


def new_key() -> int:
    """A key for the checksums of the records that one fit writes."""
    return secrets.randbits(63)


@dataclass(frozen=True)
class HeadState:
    """What the ledger commits about the files. Every version of a file has a new name, so a commit swaps them all."""

    probe: dict[str, Any]  # the settings that give the records their meaning
    width: int
    backbone: str  # its digest
    cache: str = field(default_factory=lambda: f"features-{secrets.token_hex(4)}.bin")
    regression: bool = False
    records: int = 0  # in the cache, erased ones included
    rows: int = 0
    erase: list[int] = field(default_factory=list)  # the positions that the latest commit took out
    index: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    generation: int = 0  # fits and requests so far
    seeded: bool = False
    multilabel: bool = False
    raw: bool = False  # the records hold the digits of the backbone's features, not rows of norm 1
    keys: list[list[int]] = field(default_factory=list)  # of the cache's checksums
    checksums: dict[str, str] = field(default_factory=dict)  # of every other file, by its name
    reader: str | None = None  # a digest of the probe's `unpack` and `output`
    rough: bool = False  # some rows were computed in less than float32
    unread: bool = False  # a fit took the cache's word for rows that it was given
    unconfirmed: bool = False  # the cache got its checksums with nothing to check it against
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self | None:
        """Read the ledger's copy, which is empty until a fit has finished."""
        if state.get("format_version", 0) > FORMAT_VERSION:
            raise UnlearningError(
                f"The feature cache has format {state['format_version']}, and this release reads up to format "
                f"{FORMAT_VERSION}. Upgrade lightning_unlearn."
            )
        return cls(**state) if state else None

    def as_json(self) -> dict[str, Any]:
        """The ledger's copy."""
        return asdict(self)


@dataclass(frozen=True)
class Change:
    """What a fit or a request takes out of the store.

    Attributes:
        removed: The rows that leave.
        stray: Records that hold no row, and must be erased again.
        lost: The kept files that cannot be used, by the names in `HeadState.files`.
        confirmed: Whether a cache of format 1 agreed with its sums.
    """

    removed: Positions
    stray: Positions = field(default_factory=lambda: NOWHERE)
    lost: Collection[str] = ()
    confirmed: bool = False

    @property
    def erased(self) -> Positions:
        """The records to overwrite after the commit."""
        return np.union1d(self.removed, self.stray)


@dataclass(frozen=True)
class HeadStore:
    """The files that one `HeadState` names."""

    folder: Path
    state: HeadState

    @property
    def cache(self) -> FeatureCache:
        """The committed part of the feature cache."""
        state = self.state
        outputs = state.probe["num_classes"] if state.regression or state.multilabel else None
        dtype = record_type(state.width, outputs, state.multilabel)
        return FeatureCache(self.folder / state.cache, dtype, state.records, state.keys)

    def but(self, **changes: Any) -> "HeadStore":
        """The store with some fields of its state changed."""
        return HeadStore(self.folder, replace(self.state, **changes))

    def intact(self, file: str) -> bool:
        """Whether a file is undamaged, and is the one that the state names."""
        try:
            checkpoints.check_intact(self.folder / file, self.state.checksums.get(file))
        except UnlearningError:
            return False
        return True

    def index(self) -> RowIndex:
        """The positions of all rows that the latest fit left in the cache."""
        file = self.state.index
        return RowIndex.load(self.folder / file, self.state.checksums.get(file)) if file else RowIndex.empty()

    def unseen(self, ids: Ids) -> Ids:
        """Those of a fit's ids that bring more rows than the cache has for them."""
        distinct, counts = tally(ids)
        return distinct[counts > self.index().counts(distinct)]

    def task(self, change: Change, added: int, device: torch.device, key: bytes) -> Task:
        """The task of taking in the cache's last `added` records, which `state` counts, and making the change."""
        state, records, removed = self.state, self.cache.records(), change.removed
        return Task(
            FeatureRows(records, state.rows - len(removed), device, without=change.erased),
            FeatureRows(records[state.records - added :], added, device),
            FeatureRows(records, len(removed), device, only=removed),
            state.probe["num_classes"],
            state.notes,
            {name: self.folder / file for name, file in state.files.items() if name not in change.lost},
            GaussianNoise(key),
            self.save,
            state.raw,
        )

    def save(self, name: str, tensors: Tensors) -> Saved:
        """Write a file beside the one that it is to replace."""
        file, before = self._new_name(name), serialization.get_crc32_options()
        serialization.set_crc32_options(False)  # a third of the time, for a weaker checksum that nothing would read
        try:
            checksum = checkpoints.save(self.folder / file, {"tensors": {k: v.cpu() for k, v in tensors.items()}})
        finally:
            serialization.set_crc32_options(before)
        return Saved(file, checksum)

    def write(self, release: Release, change: Change) -> HeadState:
        """Store what a release keeps, and return the state to commit."""
        state, files = self.state, {}
        checksums = {file: text for file, text in state.checksums.items() if file in (state.index, BACKBONE_FILE)}
        for name, kept in release.keep.items():
            if kept is None:
                kept = Saved(state.files[name], state.checksums[state.files[name]])
            saved = kept if isinstance(kept, Saved) else self.save(name, kept)
            files[name], checksums[saved.file] = saved.file, saved.checksum
        counts: dict[str, Any] = {"rows": state.rows - len(change.removed), "generation": state.generation + 1}
        erase = change.erased.tolist()
        return replace(state, erase=erase, files=files, checksums=checksums, notes=release.notes, **counts)

    def with_rows(self, ids: Ids, unseen: Ids, forgotten: Ids) -> "HeadStore":
        """The store once the cache has grown by rows with `ids`, of which `unseen` are the distinct ones."""
        state, name, index = self.state, self._new_name("index"), self.index()
        dropped = index.ids[contains(unseen, index.ids) | contains(forgotten, index.ids)]
        checksums = state.checksums | {name: index.replaced(dropped, ids, state.records).save(self.folder / name)}
        return self.but(index=name, checksums=checksums, records=state.records + len(ids), rows=state.rows + len(ids))

    def tidy(self) -> None:
        """Erase the rows that the commit took out, and whatever it does not name. Safe to repeat."""
        state = self.state
        named = {state.cache, BACKBONE_FILE, state.index, *state.files.values()} if state.records else set()
        if state.records:
            self.cache.erase(np.array(state.erase, np.int64))
        for path in self.folder.glob("*"):
            if path.name not in named and path.is_file():
                path.unlink()

    def _new_name(self, name: str) -> str:
        return f"{name}-{self.state.generation + 1:04d}.pt"
