"""A linear head's files in its lineage's folder. Only rank 0 opens them."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.heads.features import FeatureCache, FeatureRows, Positions, record_type
from lightning_unlearn.methods.heads.row_index import RowIndex
from lightning_unlearn.methods.heads.task import Release, Task
from lightning_unlearn.records.idsets import Ids, contains, tally
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.backbones import BACKBONE_FILE

FORMAT_VERSION = 1  # of the state below and of the cache's records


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
class HeadStore:
    """The files that one `HeadState` names."""

    folder: Path
    state: HeadState

    @property
    def cache(self) -> FeatureCache:
        """The committed part of the feature cache."""
        state = self.state
        dtype = record_type(state.width, state.probe["num_classes"] if state.regression else None)
        return FeatureCache(self.folder / state.cache, dtype, state.records)

    def index(self) -> RowIndex:
        """The positions of all rows that the latest fit left in the cache."""
        return RowIndex.load(self.folder / self.state.index) if self.state.index else RowIndex.empty()

    def unseen(self, ids: Ids) -> Ids:
        """Those of a fit's ids that bring more rows than the cache has for them."""
        distinct, counts = tally(ids)
        return distinct[counts > self.index().counts(distinct)]

    def task(self, removed: Positions, added: int, device: torch.device, key: bytes) -> Task:
        """The task of taking in the cache's last `added` records, which `state` counts, and dropping `removed`."""
        state, records = self.state, self.cache.records()
        return Task(
            FeatureRows(records, state.rows - len(removed), device, without=removed),
            FeatureRows(records[state.records - added :], added, device),
            FeatureRows(records, len(removed), device, only=removed),
            state.probe["num_classes"],
            state.notes,
            {name: self.folder / file for name, file in state.files.items()},
            GaussianNoise(key),
        )

    def write(self, release: Release, removed: Positions) -> HeadState:
        """Store what a release keeps, beside the old files, and return the state to commit."""
        state, files = self.state, {}
        for name, tensors in release.keep.items():
            files[name] = state.files[name] if tensors is None else self._new_name(name)
            if tensors is not None:
                checkpoints.save(self.folder / files[name], {"tensors": {k: v.cpu() for k, v in tensors.items()}})
        rows, generation = state.rows - len(removed), state.generation + 1
        return replace(
            state, rows=rows, erase=removed.tolist(), files=files, notes=release.notes, generation=generation
        )

    def with_rows(self, ids: Ids, unseen: Ids, forgotten: Ids, regression: bool) -> "HeadStore":
        """The store once the cache has grown by rows with `ids`, of which `unseen` are the distinct ones."""
        state, name, index = self.state, self._new_name("index"), self.index()
        dropped = index.ids[contains(unseen, index.ids) | contains(forgotten, index.ids)]
        index.replaced(dropped, ids, state.records).save(self.folder / name)
        records, rows = state.records + len(ids), state.rows + len(ids)
        return HeadStore(self.folder, replace(state, index=name, regression=regression, records=records, rows=rows))

    def tidy(self) -> None:
        """Erase the rows that the commit took out, and delete whatever it does not name. Safe to repeat."""
        state = self.state
        named = {state.cache, BACKBONE_FILE, state.index, *state.files.values()} if state.records else set()
        if state.records:
            self.cache.erase(np.array(state.erase, np.int64))
        for path in self.folder.glob("*"):
            if path.name not in named and path.is_file():
                path.unlink()

    def _new_name(self, name: str) -> str:
        return f"{name}-{self.state.generation + 1:04d}.pt"
