"""The files of the stages, each named after its recipe and its ids."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.sharded.platforms import Platform, migrated
from lightning_unlearn.store.checkpoints import load, plain, save
from lightning_unlearn.store.state import digest


@dataclass(frozen=True)
class Stage:
    """One stage of one shard, both counted from 0. `key` digests the recipe and the ids of its slices."""

    shard: int
    number: int
    key: str


@dataclass
class Snapshot:
    """A member after a stage.

    Attributes:
        weights: Its parameters, buffers and extra state, less what the members share or are made with again.
        carried: What the next stage goes on from besides: the optimizers' moments and the loss scale.
        platforms: Where this stage and those before it ran.
        start: The digests of what its shard started from, by name. Format 1 has none.
        rows: The digest of each row that it read. Format 1 has none. They lie in no other kind of file, so a row's
            goes with the stages that saw it.
    """

    weights: dict[str, Any]
    carried: dict[str, Any]
    platforms: list[Platform]
    start: dict[str, str | None] | None = None
    rows: Tensor | None = None


class Stages:
    """A folder of stages.

    A file that saw a forgotten row has a name that the retained rows never lead to, so it cannot be picked up. A file
    that an interrupted run finished has the name that the next run looks for.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, stage: Stage) -> Path:
        """Where a stage lies, once it is finished."""
        return self.folder / f"shard-{stage.shard:03d}" / f"stage-{stage.number:02d}-{stage.key[:32]}.pt"

    def save(self, stage: Stage, snapshot: Snapshot) -> None:
        """Store a finished stage, atomically."""
        dropped: list[str] = []
        content = plain(vars(snapshot), dropped)
        if dropped:
            raise UnlearningError(
                f"A stage cannot store {first_few(dropped)}. Keep a member's extra state and its optimizer's state in "
                "tensors, numbers, text, lists and dicts."
            )
        save(self.path(stage), {"snapshot": content, "checksum": digest([stage.key, content])})

    def load(self, stage: Stage) -> Snapshot | None:
        """A finished stage, or `None` if its file is missing or damaged."""
        path = self.path(stage)
        if not path.exists():
            return None
        try:
            content = load(path)
            if content["checksum"] == digest([stage.key, content["snapshot"]]):
                return _snapshot(content)
            cause = "its checksum is wrong"
        except Exception as error:  # damage to the index can make the reader raise anything
            cause = type(error.__cause__ or error).__name__
        warnings.warn(f"{path} is damaged ({cause}). Its shard is replayed from an earlier stage.", stacklevel=1)
        return None

    def read_back(self, stage: Stage) -> Snapshot:
        """A stage that this run has written, or found sound."""
        if (snapshot := self.load(stage)) is None:
            raise UnlearningError(f"{self.path(stage)} does not hold what was written. Check the disk.")
        return snapshot

    def beside(self, chain: list[Stage]) -> set[Path]:
        """A shard's files outside its chain."""
        return set(self.path(chain[0]).parent.glob("*.pt")) - set(map(self.path, chain))

    def latest_other(self, chain: list[Stage]) -> Snapshot | None:
        """The stage that got furthest among those, which a request is about to replace."""
        for path in sorted(self.beside(chain), key=lambda path: (len(path.name), path.name), reverse=True):
            with suppress(UnlearningError, KeyError):
                return _snapshot(load(path))
        return None

    def others(self, stages: list[Stage]) -> list[Path]:
        """Every file that is not one of these stages."""
        kept = set(map(self.path, stages))
        return sorted(path for path in self.folder.glob("shard-*/*") if path not in kept)


def delete(paths: list[Path]) -> None:
    """Remove some files."""
    for path in paths:
        path.unlink()


def _snapshot(content: dict[str, Any]) -> Snapshot:
    snapshot = Snapshot(**content["snapshot"])
    if snapshot.start is None:
        snapshot.platforms = list(map(migrated, snapshot.platforms))
    return snapshot
