"""The record and the files of a chain of private steps."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from lightning_unlearn.accounting.stretches import Stretches, as_stretches, head, length
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.steps import Sampling
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.frozen import frozen_digests, stow
from lightning_unlearn.store.state import Digests, named_state

FORMAT_VERSION = 2
SEEDED = "Earlier steps drew their noise and batches from a fixed `noise_seed`, which nobody can know or guess."
STOPPED = "Where training stopped short of its plan was not chosen by looking at the model or the rows."
_REMEDY = "Restore the lineage's folder as a whole, or let `Retrain` take over."


@dataclass(frozen=True)
class Snapshot:
    """A file of the entries that differ from the chain's start, and the digest of the whole model at that step."""

    step: int
    file: str
    digest: str


@dataclass
class Chain:
    """The steps that led to the lineage's model. The ledger holds it as the method's state.

    Attributes:
        sampling: With `epoch_steps`, `planned_steps` and the method's own `settings`, fixed by the first fit.
        stretches: (steps, rows not yet forgotten at the time) for each part of the chain.
        start: The digest of each entry of the model before the first step.
        snapshots: In order. That of step 0 holds the whole model. No sampler or noise state is ever stored.
        known: From the digest of a checkpoint's weights to its step.
        idle: At least this many of the steps were only charged, with the model standing still.
        finished: The latest fit ended by itself, and not by an error or a kill.
        owed: The step up to which fits are charged, however early they ended. A resumed one may still take those steps.
        stopped: For weights that stood still through idle steps, the step at which they were reached.
        cut: The Trainer's count of steps after the latest fit may depend on the rows.
        picked: From the weights of a checkpoint that a metric put among the best, to the key of its file.
        tainted: Those among them whose metric read the rows without noise.
        abandoned: Trained weights of the runs that this one has replaced.
        void: Why no bound covers the steps, or empty.
        earlier: How many of the first steps release 0.1 took.
        probed: The module has passed the test of the rows' independence at weights with noise.
        assumptions: What the fits so far leave for each certificate.
    """

    sampling: Sampling
    epoch_steps: int
    planned_steps: int
    settings: dict[str, Any]
    stretches: Stretches = ()
    start: dict[str, str] = field(default_factory=dict)
    snapshots: list[Snapshot] = field(default_factory=list)
    known: dict[str, int] = field(default_factory=dict)
    idle: int = 0
    finished: bool = False
    owed: int = 0
    stopped: dict[str, int] = field(default_factory=dict)
    cut: bool = False
    picked: dict[str, str] = field(default_factory=dict)
    tainted: list[str] = field(default_factory=list)
    abandoned: list[str] = field(default_factory=list)
    void: str = ""
    earlier: int = 0
    probed: bool = False
    assumptions: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self | None:
        """A copy of the ledger's, which is empty until a fit has begun."""
        if not state:
            return None
        if state.get("format_version", 0) > FORMAT_VERSION:
            raise UnlearningError(
                f"The stored chain has format {state['format_version']}, and this release reads up to format "
                f"{FORMAT_VERSION}. Upgrade lightning_unlearn."
            )
        if "sampling" not in state:
            raise UnlearningError("This lineage was trained as a LinearProbe's head. Pass that model.")
        chain = cls(**copy.deepcopy(dict(state)))
        chain.sampling, chain.stretches = Sampling(**state["sampling"]), as_stretches(state["stretches"])
        chain.snapshots = [Snapshot(**fields) for fields in state["snapshots"]]
        if chain.format_version == 1:
            chain._migrate()
        return chain

    def _migrate(self) -> None:
        """Format 1 wrote the steps that early stopping skipped into the chain, and let a resumed fit add to them."""
        self.format_version, self.earlier, end = FORMAT_VERSION, self.steps, self.steps
        if not self.idle:
            return
        last, idle = self.snapshots[-1], self.idle
        stopped = int(last.file.split("-")[1])
        self.owed = end
        if last.step == end > stopped >= end - idle:
            self.move_to(stopped, self.stretches[-1][1])
            self.snapshots = [*(kept for kept in self.snapshots if kept.step < stopped), replace(last, step=stopped)]
            self.known = {digest: min(step, stopped) for digest, step in self.known.items()}
            self.idle, self.cut = idle - (end - stopped), True
        if self.idle:  # its length may tell where it stopped. Whole plans hide that, if the later fit had the same
            self.owed = -(-end // self.planned_steps) * self.planned_steps
            self.assume(STOPPED)

    def as_json(self) -> dict[str, Any]:
        """The ledger's copy."""
        return asdict(self)

    @property
    def steps(self) -> int:
        """Its length."""
        return length(self.stretches)

    def move_to(self, step: int, rows: int) -> None:
        """End the chain at `step`: drop what came later, or add steps on `rows` rows."""
        if step < self.steps:
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.step <= step]
            self.idle, self.earlier = 0, min(self.earlier, step)
        self.stretches = as_stretches([*head(self.stretches, step), (max(step - self.steps, 0), rows)])

    def idle_until(self, end: int, marks: list[int]) -> None:
        """Count the steps up to `end` as taken, with the model standing still, and with snapshots at the `marks`."""
        stopped, last = self.steps, self.snapshots[-1]
        self.move_to(end, self.stretches[-1][1])
        self.snapshots += [replace(last, step=step) for step in marks if last.step == stopped]
        standing = {digest: step for digest, step in self.known.items() if step == stopped}
        self.stopped, self.known = standing | self.stopped, self.known | dict.fromkeys(standing, end)
        self.idle += end - stopped

    def know_only(self, weights: str) -> None:
        """After a request, nothing may go on from other weights than these, at the chain's end."""
        self.known, self.stopped, self.picked, self.tainted, self.abandoned = {weights: self.steps}, {}, {}, [], []

    def check_sound(self) -> None:
        """Refuse steps that turned out to break the bound."""
        if self.void:
            raise UnlearningError(
                f"No bound covers this model's training. {self.void} Then train fresh weights in a new `dirpath`, or "
                "let `Retrain` take over."
            )

    def assume(self, sentence: str) -> None:
        """Put a sentence on every later certificate."""
        self.assumptions += [sentence] if sentence not in self.assumptions else []

    def keep(self, lineage: Lineage, model: nn.Module, digests: Digests, *, write: bool) -> None:
        """Add a snapshot of the model at the chain's end, under a new name. Only the rank that may `write` does."""
        self.start = self.start or digests.each
        whole = not self.snapshots
        file = f"step-{self.steps:08d}-{digests.model[:12]}{'' if whole else '-changes'}.pt"
        if write:
            state = named_state(model)
            changed = {name: state[name] for name in state if whole or digests.each[name] != self.start.get(name)}
            frozen = frozen_digests(model, digests.each, self.start)
            checkpoints.save(lineage.state / file, {"state": stow(lineage, checkpoints.plain(changed, []), frozen)})
        earlier = [snapshot for snapshot in self.snapshots if snapshot.step < self.steps or snapshot.step == 0]
        self.snapshots = [*earlier, Snapshot(self.steps, file, digests.model)]
        self.known[digests.weights] = self.steps

    def read(self, folder: Path, snapshot: Snapshot, held: Digests) -> dict[str, Any]:
        """The entries that turn a model with the digests `held` into that of a snapshot."""
        if strangers := sorted(held.each.keys() ^ self.start.keys()):
            raise UnlearningError(f"The model is not built like the one that was trained: see {first_few(strangers)}.")
        try:
            state: dict[str, Any] = checkpoints.load(folder / snapshot.file).get("state", {})
            if rest := [name for name, text in self.start.items() if name not in state and held.each[name] != text]:
                start = checkpoints.load(folder / self.snapshots[0].file).get("state", {})
                state |= {name: start[name] for name in rest if name in start}
        except UnlearningError as error:
            raise UnlearningError(f"{error} {_REMEDY}") from error
        return state

    def unnamed(self, folder: Path) -> list[Path]:
        """The snapshots' files that are no longer part of the chain, or never became part of it."""
        named = {snapshot.file for snapshot in self.snapshots}
        return [path for path in folder.glob("step-*.pt") if path.name not in named]
