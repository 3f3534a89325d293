"""What a request keeps on disk, so that after a kill the next attempt goes on from there.

An index names the inputs, and for each stage one file with its checksum. Writing the index puts that file in use.
"""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.generators import held_generators
from lightning_unlearn.mechanisms.random_state import Generators
from lightning_unlearn.methods.anchored.anchors import Start
from lightning_unlearn.methods.anchored.inputs import Inputs, anchor_digest
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.attributes import ABSENT, Attributes, Kept, write_attributes
from lightning_unlearn.store.state import named_state

Stage = Literal["noise", "training"]

RESUMED = (
    "The request was interrupted and resumed. The moment did not depend on the forgotten rows, and every attempt had "
    "the same code and retained data, which were compared in part only."
)


class Progress:
    """One attempt at a request. Every rank holds one, and only rank 0 touches the files.

    Args:
        settings: The method's own, by the names under which to report a change.
        draw: Finds the anchor again, which may use random numbers.
    """

    def __init__(self, run: Run, start: Start, settings: Mapping[str, Any], draw: Callable[[], Start]) -> None:
        self.run, self.start, self.folder = run, start, run.lineage.progress
        self.root = self.folder / "trainer"  # its checkpoints belong to the kept training
        self._began, self._warned = time.perf_counter(), False
        self._watch = Watch(run.model)
        self._inputs = run.ranks.together(lambda: Inputs.of(run, start, settings, self._watch.start.values))
        loaders = [part.source for part in run.rows.parts] if run.rows else [run.opaque]
        loaders += [run.stream.source.loader, *run.stream.source.streams] if run.stream else []
        held = held_generators([*loaders, run.model, *callbacks_of(run.trainer)], (either(Trainer, Logger),))
        self.generators = Generators(run.device, held)
        self._index: dict[str, Any] = {"files": {}, "written": 0, "seconds": 0.0, "assumptions": []}
        earlier = run.ranks.on_zero(self._read_index)
        if earlier is not None and (changed := self._changes(earlier, draw)):
            rank_zero_warn(f"The interrupted request begins again, since this has changed: {', '.join(changed[:3])}.")
        elif earlier is not None:
            self._index = earlier
        self.earlier_seconds: float = self._index["seconds"]
        run.ranks.on_zero(self._tidy)

    @property
    def epoch_batches(self) -> int | None:
        """The batches in one rank's share of the retained rows, as far as anything tells."""
        run = self.run
        if run.rows is not None:
            return max(-(-len(part) // ((part.batch_size or 1) * run.ranks.size)) for part in run.rows.parts)
        rows = int(run.history.counts.sum()) - run.history.count_rows(run.forgotten)
        size = getattr(run.opaque, "batch_size", None)
        return sized_len(run.opaque) or (-(-rows // (size * run.ranks.size)) if rows and size else None)

    def read(self, stage: Stage) -> dict[str, Any] | None:
        """What an earlier attempt kept of a stage, on every rank."""
        if stage not in self._index["files"]:
            return None
        name, checksum = self._index["files"][stage]
        record = self.run.ranks.on_zero(lambda: self._load(name, checksum))
        if record is None:
            self.drop(stage, "training")
            return None
        self.run.assumptions += [*self._index["assumptions"], RESUMED]
        self.run.step = max(self.run.step, record["logged_steps"])
        return record

    def keep(self, stage: Stage, record: Callable[[], dict[str, Any]]) -> bool:
        """Put a stage's `record`, which rank 0 alone builds, in place of its last one, if it can be stored."""
        run = self.run
        if "inputs" not in self._index:
            self._index["inputs"] = run.ranks.gather(run.ranks.together(lambda: self._inputs.with_marks(run)))
        if run.stream is not None:
            run.stream.share()

        def write() -> dict[str, Any]:
            if run.stream is not None:  # the next attempt may not meet the ids that this one trained on
                run.stream.certify()
            dropped: list[str] = []
            content = checkpoints.plain({"logged_steps": run.step} | record(), dropped)
            if dropped:
                if not self._warned:
                    rank_zero_warn(
                        f"If this request is interrupted, its {stage} begins again: {dropped[0]} cannot be stored. "
                        "Make it tensors and plain data."
                    )
                self._warned = True
                return self._index
            index = self._index | {"written": self._index["written"] + 1}
            index["assumptions"] = [*dict.fromkeys(run.assumptions)]
            if "anchor" not in index:
                index |= {"anchor": anchor_digest(self.start), "drawn_from": self.start.drawn_from}
            name = f"{stage}-{index['written']}.pt"
            earlier = {} if stage == "noise" else index["files"]  # a training goes with the noise that it began from
            index["files"] = earlier | {stage: (name, checkpoints.save(self.folder / name, content))}
            return self._commit(index)

        before = self._index["files"]
        self._index["files"] = run.ranks.on_zero(lambda: write()["files"])
        return bool(self._index["files"] != before)

    def drop(self, *stages: Stage) -> None:
        """Let these stages begin again."""
        files = {stage: file for stage, file in self._index["files"].items() if stage not in stages}
        if files != self._index["files"]:
            self._index["files"] = self.run.ranks.on_zero(lambda: self._commit(self._index | {"files": files})["files"])

    def weights(self) -> dict[str, Any]:
        """The model's state, but for what is public."""
        public = set(self.start.coverage.public)
        return {name: value for name, value in named_state(self.run.model).items() if name not in public}

    def attributes(self) -> dict[str, Kept]:
        """The plain attributes that this request has changed, as they are now."""
        now = Attributes(self.run.model)
        return {name: now.values.get(name, ABSENT) for name in now.changed_since(self._watch.start)}

    def restore_attributes(self, values: Mapping[str, Kept]) -> None:
        """One that cannot be rebuilt keeps its first value, if that is known to be one."""
        failed = write_attributes(self.run.model, values)
        if failed and not self.run.history.facts.watched:
            self.run.assumptions.append(
                f"The module's plain attributes ({', '.join(failed)}) carry nothing of the forgotten rows."
            )

    def _read_index(self) -> dict[str, Any] | None:
        index = self._load("index.pt") if (self.folder / "index.pt").exists() else None
        return index if index is not None and index.keys() >= {*self._index, "inputs", "anchor"} else None

    def _load(self, name: str, checksum: str | None = None) -> dict[str, Any] | None:
        try:
            return checkpoints.load(self.folder / name, checksum)
        except UnlearningError:
            rank_zero_warn(f"{self.folder / name} is missing or damaged, so the work that it held is done again.")
            return None

    def _changes(self, earlier: dict[str, Any], draw: Callable[[], Start]) -> list[str]:
        run, ranks = self.run, self.run.ranks
        own = Inputs(**earlier["inputs"][ranks.rank % len(earlier["inputs"])])
        found = ranks.gather(ranks.together(lambda: self._inputs.changes(run, own)))
        if changed := [*dict.fromkeys(name for names in found for name in names)]:
            return changed
        if anchor_digest(self.start) != earlier["anchor"]:  # a random one is the same, if the same draws give it
            with Generators(run.device).forked(earlier["drawn_from"] if ranks.rank == 0 else None):
                again = draw()
            if anchor_digest(again) != earlier["anchor"]:
                return ["the anchor"]
            self.start = replace(self.start, values=again.values)
        return []

    def _commit(self, index: dict[str, Any]) -> dict[str, Any]:
        index["seconds"] = self.earlier_seconds + time.perf_counter() - self._began
        checkpoints.save(self.folder / "index.pt", index)
        self._index = index
        self._tidy()
        return index

    def _tidy(self) -> None:
        """Delete what the index does not name, and with nothing in use the folder."""
        if names := {name for name, _ in self._index["files"].values()}:
            for path in self.folder.iterdir():
                if path.name not in ("index.pt", self.root.name, *names):
                    path.unlink()
        elif self.folder.exists():
            shutil.rmtree(self.folder)
