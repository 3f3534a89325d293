"""The base of every method: it joins a method's hooks to Lightning's."""

from contextlib import suppress
from functools import cache
from typing import Any, Unpack

import lightning.pytorch as pl

from lightning_unlearn._lightning.checkpoint_io import watch_checkpoints
from lightning_unlearn._lightning.earlier_fits import watch_trainers
from lightning_unlearn._lightning.loss_scale import note_loss_scale
from lightning_unlearn._namespaces import old_twin, once_old_is_imported
from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.engine.checks import check_strategy, method_of
from lightning_unlearn.engine.fitting import Fitting
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.method import Common, Method
from lightning_unlearn.engine.randomness import SeedWatch
from lightning_unlearn.engine.stamping import Stamper
from lightning_unlearn.engine.trainer import Trainer
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.checkpoints import Stamp, set_stamp


@cache
def _extend_lightning() -> None:
    def extend(trainer: Any, module: Any) -> None:
        trainer.unlearn, trainer.certify = Trainer.unlearn, Trainer.certify
        watch_trainers(module)

    extend(pl.Trainer, pl.LightningModule)
    once_old_is_imported(lambda: extend(old_twin(pl.Trainer), old_twin(pl.LightningModule)))


class UnlearningCallback(Method):
    """A method as a callback. Constructing one gives Lightning's Trainer its `unlearn` and `certify`.

    A subclass declares its `needs`, and defines `forget` and whatever else it wants of `Algorithm`.
    """

    def __init__(self, **common: Unpack[Common]) -> None:
        super().__init__(**common)
        self._fitting: Fitting | None = None
        self._watch: Watch | None = None
        self._seeds = SeedWatch()
        _extend_lightning()  # `setup` is too late: it has not run in a new process, nor in the caller of a spawned fit

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fitting": None, "_watch": None}

    @property
    def state_key(self) -> str:
        return self.name

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        Memory.of(trainer)
        note_loss_scale(trainer)
        self._seeds = SeedWatch()
        watch_checkpoints(trainer, Stamper(trainer))
        if stage == "fit":
            method_of(trainer)
            check_strategy(trainer)
            self._fitting = Fitting(self, trainer, pl_module)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fitting:
            self._fitting.note_start()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fitting:
            self._fitting.begin()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fitting:
            self._fitting.before_batch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fitting and self._fitting.descent:
            self._fitting.descent.after_steps()
        if self._fitting and self._fitting.training:
            self._fitting.training.after_steps()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._fitting:  # what these stages write to the module comes from the trained model too
            self._watch = Watch(pl_module)

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._seeds.end()
        fitting, watch, self._fitting, self._watch = self._fitting, self._watch, None, None
        if watch:
            watch.note()
        if fitting:
            with fitting.stack:
                fitting.end()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._seeds.end()
        fitting, self._fitting = self._fitting, None
        if fitting:
            with fitting.stack, suppress(UnlearningError, OSError):  # the first error is the one to report
                fitting.note_attributes()
                if fitting.descent:  # a checkpoint that is saved on the way out has these weights
                    fitting.descent.note()

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        set_stamp(pl_module, Stamp.of(checkpoint))
