"""All that the stages depend on besides their rows. A fit records it, and every replay follows it."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning.host import has_budget
from lightning_unlearn.accounting.sharding import stage_steps
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.errors import UnlearningError

_LABELS = {
    "shapes": "the digest of the layers' shapes",
    "precision": "the precision",
    "optimizers": "the list of optimizers",
    "backbone": "the digest of the backbone",
    "public": "the digest of the backbone and the shared buffers",
    r"hparam\.(.*)": r"the hyper-parameter `\1`",
    r"group\.(\d+)\.(.*)": r"parameter group \1's `\2`",
    r"scheduler\.(\d+)\.(.*)": r"scheduler \1's `\2`",
}
_FORMAT_1 = {
    "the digest of the layers' shapes": "shapes",
    "the precision": "precision",
    "the list of optimizers": "optimizers",
    "the digest of the backbone": "public",
    r"the hyper-parameter `(.*)`": r"hparam.\1",
    r"parameter group (\d+)'s `(.*)`": r"group.\1.\2",
    r"scheduler (\d+)'s `(.*)`": r"scheduler.\1.\2",
}


@dataclass(frozen=True)
class Course:
    """Where a stage stands in a training that takes its slices in order.

    Attributes:
        new_rows: Those of its own slice.
        steps_before: Of the shard's earlier stages.
    """

    number: int
    slices: int
    new_rows: int
    steps_before: int


@dataclass(frozen=True)
class Schedule:
    """How long one stage runs, in the terms of its Trainer."""

    batch_size: int
    batches_per_epoch: int
    max_epochs: int
    max_steps: int
    steps: int
    course: Course | None = None


@dataclass(frozen=True)
class Budget:
    """The settings of the user's Trainer and loader that the stages take over. -1 is no limit."""

    max_epochs: int
    max_steps: int
    limit_train_batches: int | float
    batch_size: int
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    gradient_clip_algorithm: str | None

    @classmethod
    def of(cls, name: str, trainer: Trainer, rows: Rows) -> "Budget":
        """Read the budget of a fit."""
        epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        if not has_budget(trainer) or (epochs < 1 and trainer.max_steps < 1):
            raise UnlearningError(
                f"{name} spreads the Trainer's budget over its stages, and cannot stop early or by the clock. Set "
                "`max_epochs` or `max_steps`."
            )
        algorithm = trainer.gradient_clip_algorithm
        return cls(
            epochs,
            trainer.max_steps,
            trainer.limit_train_batches,
            rows.batch_size or 1,
            trainer.accumulate_grad_batches,
            trainer.gradient_clip_val,
            algorithm and algorithm.value,
        )

    def schedule(self, rows: int, stage: int, shards: int, slices: int) -> Schedule:
        """The length of a stage, from its own rows and never from the size of the whole data set.

        It keeps the Trainer's number of epochs and shortens each, so that a schedule written in epochs runs its whole
        course in every stage. Limits that count steps or batches are split as if the slices were of equal size.
        """

        def share(total: int) -> int:
            return -(-2 * (stage + 1) * total // (shards * slices * (slices + 1)))

        batch_size = self._batch_size(rows)
        batches = stage_steps(rows, batch_size, 1, slices) if self.max_epochs > 0 else -(-rows // batch_size)
        return self._limited(batch_size, batches, share)

    def cumulative(self, counts: list[int], shards: int) -> dict[int, Schedule]:
        """SISA's stages for a shard with `counts` rows in its slices. Each reads all slices so far."""
        totals = enumerate(accumulate(counts))
        return {number: self.schedule(rows, number, shards, len(counts)) for number, rows in totals if rows}

    def in_order(self, counts: list[int], shards: int) -> dict[int, Schedule]:
        """Stages whose epochs are as long as their own slices. The first reads that slice, the others all so far."""
        schedules, slices, done = {}, len(counts), 0
        for number, (rows, total) in enumerate(zip(counts, accumulate(counts), strict=True)):
            if rows:
                size = self._batch_size(total)
                schedule = self._limited(size, -(-rows // size), lambda limit: -(-limit // (shards * slices)))
                schedules[number] = replace(schedule, course=Course(number, slices, rows, done))
                done += schedule.steps
        return schedules

    def _batch_size(self, rows: int) -> int:
        return min(self.batch_size, max(rows, 2))  # BatchNorm needs two rows, so a lone one is read twice

    def _limited(self, batch_size: int, batches: int, share: Callable[[int], int]) -> Schedule:
        limit = self.limit_train_batches
        batches = min(batches, share(limit)) if isinstance(limit, int) else math.ceil(batches * limit)
        max_steps = share(self.max_steps) if self.max_steps > 0 else -1
        by_epochs = self.max_epochs * -(-batches // self.accumulate_grad_batches)
        steps = min((count for count in (by_epochs, max_steps) if count > 0), default=0)
        return Schedule(batch_size, batches, self.max_epochs, max_steps, steps)


@dataclass(frozen=True)
class Recipe:
    """What the method keeps in the ledger.

    Attributes:
        key: The root of every stage's key.
        layout: The arguments that place a row. They are fixed for a lineage.
        member: What can be seen of the members' code: layers, hyper-parameters, optimizers, precision, backbone.
        start: The digest of the first member's seeded weights, for as long as a stage of format 1 is in use.
        threads: On the CPU, their number changes how sums are rounded.
    """

    key: str
    layout: dict[str, Any]
    budget: Budget
    member: dict[str, Any]
    start: str | None
    threads: int

    @classmethod
    def read(cls, state: dict[str, Any]) -> "Recipe | None":
        """The recipe in a lineage's state, if a fit has recorded one."""
        fields = state.get("recipe")
        if not fields:
            return None
        member = {_translated(name, _FORMAT_1): value for name, value in fields["member"].items()}
        return cls(**fields | {"budget": Budget(**fields["budget"]), "member": member})

    def state(self) -> dict[str, Any]:
        """Plain data for the ledger."""
        return {"recipe": asdict(self)}


def changes(then: dict[str, Any], now: dict[str, Any]) -> str:
    """Describe the settings that differ. One that only one side has is passed over: releases of torch add them."""
    differing = [name for name in then if name in now and then[name] != now[name]]
    labels = {name: _translated(name, _LABELS) for name in differing[:5]}
    return "; ".join(f"{label} was {then[name]!r:.40} and is now {now[name]!r:.40}" for name, label in labels.items())


def _translated(name: str, table: dict[str, str]) -> str:
    return next((found.expand(new) for old, new in table.items() if (found := re.fullmatch(old, name))), name)
