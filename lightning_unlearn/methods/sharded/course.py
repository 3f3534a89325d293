"""One learning-rate schedule through all of a shard's stages, though no stage knows how long the later ones are."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from lightning_unlearn._lightning.fit_loop import drop_loaders
from lightning_unlearn.methods.sharded.batches import NoBatches
from lightning_unlearn.methods.sharded.recipe import Course, Schedule


class CourseTrainer(Trainer):
    """A stage's Trainer. If the stage is part of a course, it tells the module the steps of the whole course.

    Their number is estimated from the stages so far. The true one depends on later slices, whose rows would then reach
    this stage through its learning rate.
    """

    schedule: Schedule
    _total: int | None = None
    _before = 0

    def follow(self, member: LightningModule, batches: Any) -> Callable[[], Any]:
        """Take up the schedule's course, if it has one. Returns the stage's `train_dataloader`."""
        schedule, course = self.schedule, self.schedule.course
        if course is None or not member.automatic_optimization:  # nothing tells how often it steps its schedulers
            return lambda: batches
        self._before = course.steps_before
        self._total = -(-(course.steps_before + schedule.steps) * course.slices // (course.number + 1))
        length = -(-self._total * self.accumulate_grad_batches // max(schedule.max_epochs, 1))
        epochs = -(-schedule.steps // -(-schedule.batches_per_epoch // self.accumulate_grad_batches))
        self.callbacks.append(schedulers := _Schedulers(course, epochs))  # type: ignore[attr-defined]
        return lambda: batches if schedulers.made else NoBatches(schedule.batch_size, length)

    @property
    def estimated_stepping_batches(self) -> int | float:
        return self._total or super().estimated_stepping_batches

    @property
    def max_steps(self) -> int:
        return self._total if self._total and super().max_steps > 0 else super().max_steps

    @property
    def global_step(self) -> int:
        return self._before + super().global_step


class _Schedulers(Callback):
    """Winds new schedulers on to where the course stands. An epoch of the course is one short epoch for each slice."""

    def __init__(self, course: Course, epochs: int) -> None:
        self.made = False
        self._course, self._epochs = course, epochs
        self._by_epoch: list[tuple[LRSchedulerConfig, int]] = []
        self._reached = 0

    def on_fit_start(self, trainer: Trainer, member: LightningModule) -> None:
        self.made = True
        drop_loaders(trainer)  # `configure_optimizers` may have had the stand-in set up
        for config in (config for config in trainer.lr_scheduler_configs if not config.reduce_on_plateau):
            if config.interval == "step":
                _wind(member, config, self._course.steps_before // config.frequency)
            else:
                self._by_epoch.append((config, config.frequency))
                config.frequency = sys.maxsize

    def on_train_epoch_start(self, trainer: Trainer, member: LightningModule) -> None:
        epoch = (self._course.number * self._epochs + trainer.current_epoch) // self._course.slices
        for config, frequency in self._by_epoch:
            _wind(member, config, epoch // frequency - self._reached // frequency)
        self._reached = epoch


def _wind(member: LightningModule, config: LRSchedulerConfig, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(steps):
            member.lr_scheduler_step(config.scheduler, None)
