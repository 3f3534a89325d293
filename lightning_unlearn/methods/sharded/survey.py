"""Which of a shard's stored stages were computed from the start and the rows in hand."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from lightning_unlearn.errors import first_few
from lightning_unlearn.methods.sharded.contents import Contents, read_contents
from lightning_unlearn.methods.sharded.members import Members, not_finite
from lightning_unlearn.methods.sharded.placement import Layout
from lightning_unlearn.methods.sharded.platforms import Platform
from lightning_unlearn.methods.sharded.stages import Snapshot, Stage, Stages
from lightning_unlearn.methods.sharded.trainer import repeatable_kernels

CHANGED_ROWS = "the rows have changed"


@dataclass
class Finding:
    """What is known of one shard.

    Attributes:
        sound: How many stages of its chain need no replay.
        platforms: Where those ran.
        contents: Its rows, if they were read.
        compared: Whether they were read for more than a lost file's sake, which must not show on the certificate.
        stale: The files of its chain that were computed from something else. `causes` says from what.
        suspect: Whether it has rows that no stored stage knows, so that other shards' may have changed too.
    """

    sound: int = 0
    platforms: list[Platform] = field(default_factory=list)
    contents: Contents | None = None
    compared: bool = False
    stale: list[Path] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    suspect: bool = False


@dataclass
class Survey:
    """Compares stored stages with what is in hand.

    Attributes:
        first_starts: The digest of the first member's start, in the recipe and today. Format 1 recorded no more.
        has_generators: Whether the members or the data set hold any. Format 1 let them run on from stage to stage.
    """

    files: Stages
    layout: Layout
    members: Members
    first_starts: tuple[str | None, str | None]
    has_generators: bool

    def examine(self, chain: list[Stage], distrust: bool) -> tuple[Finding, Snapshot | None]:
        """Go back to a shard's last sound stage. Its rows are read if a replay will read them, or with `distrust`."""
        found = Finding(len(chain))
        for stage in reversed(chain):
            if found.contents is None and distrust:
                found.contents = self._read(chain[-1])
            snapshot = self.files.load(stage)
            cause = snapshot and self._fault(stage, snapshot, found.contents, distrust)
            if snapshot and not cause:
                found.platforms = snapshot.platforms
                break
            if found.contents is None:
                found.contents = self._read(chain[-1])
                known = snapshot or self.files.latest_other(chain)
                found.suspect = bool(known and known.rows is not None and not found.contents.among(known.rows))
            if cause:
                found.stale.append(self.files.path(stage))
                found.causes.append(cause)
            found.sound -= 1
        found.compared = distrust or bool(found.stale or (chain and self.files.beside(chain)))
        found.suspect |= CHANGED_ROWS in found.causes
        return found, snapshot if found.sound else None

    def _read(self, last: Stage) -> Contents:
        with repeatable_kernels(torch.device("cpu"), 1):  # as in a worker, so that a transform rounds the same in both
            return read_contents(self.layout.through(last.shard, last.number))

    def _fault(self, stage: Stage, snapshot: Snapshot, contents: Contents | None, distrust: bool) -> str | None:
        start = self.members.start(stage.shard)
        if set(not_finite(snapshot.weights)) - {*start.infinite}:
            return "their weights are not finite"
        if snapshot.start is not None and (changed := start.changes(snapshot.start)):
            return f"the members start with another {first_few([name.removesuffix('=') for name in changed])}"
        count = self.layout.count_through(stage.shard, stage.number)
        if contents and snapshot.rows is not None and not contents.among(snapshot.rows, count):
            return CHANGED_ROWS
        recorded, now = self.first_starts
        for platform in (platform for platform in snapshot.platforms if platform.get("unrecorded")):
            if snapshot.start is None and platform.get("start", recorded) != now:
                return "the members have another seeded start"
            if self.has_generators:
                return "an earlier release stored them, which did not seed the generators that members and data hold"
            if distrust:
                return "an earlier release stored them, with no record of their rows' contents"
        return None
