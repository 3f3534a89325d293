"""Choices that a Trainer makes from a metric. The bound covers those from the weights and from held-out data alone."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_unlearn._lightning.callbacks import callbacks_of, has_stopped
from lightning_unlearn._lightning.descent import training_metrics, validation_loaders
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.checks import method_of
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import identified
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.idsets import contains

_COUNTERS = ("step", "epoch", "global_step")  # watched to keep the latest few checkpoints
_LOADER = "/dataloader_idx_"


@dataclass
class Steering:
    """Tells the metrics of one fit that read its rows without noise.

    Attributes:
        logged: What `training_step` logs.
        updated: The names of the torchmetrics objects that it updates.
    """

    run: Run
    logged: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)
    _overlaps: list[bool] = field(default_factory=list)  # for each validation loader, whether it has training rows

    @property
    def monitored(self) -> list[str]:
        """The metrics that can stop training or change its learning rate."""
        trainer = self.run.trainer
        names = [callback.monitor for callback in callbacks_of(trainer) if isinstance(callback, either(EarlyStopping))]
        return sorted({*names, *(config.monitor for config in trainer.lr_scheduler_configs if config.monitor)})

    def check(self) -> None:
        """Refuse a fit that is steered by its own rows, as far as its metrics have shown themselves."""
        for name in self.monitored:
            if cause := self.reads_rows(name):
                raise UnlearningError(
                    f"Early stopping or a scheduler watches {name!r}, which {cause}. That has no noise, so the rows "
                    "would steer training outside the bound. Watch a metric of held-out data, logged during validation."
                )

    def reads_rows(self, name: str) -> str | None:
        """How a metric comes from the training rows, or `None`."""
        metric, _, loader = name.partition(_LOADER)
        logged = self.logged | training_metrics(self.run.trainer, self.updated)
        if metric in _COUNTERS:
            return None
        if {metric, metric.removesuffix("_epoch"), metric.removesuffix("_step")} & logged:
            return "is computed during training"
        if not self._overlaps:
            self._overlaps = [self._holds_training_rows(one) for one in validation_loaders(self.run.trainer)]
        if any(overlaps for number, overlaps in enumerate(self._overlaps) if loader in ("", str(number))):
            return "is computed on validation rows that are training rows too"
        return None

    def picked_by(self, path: object) -> Collection[str]:
        """The metrics by which the checkpoint that is about to be saved there counts among the best."""
        savers = [
            callback for callback in callbacks_of(self.run.trainer) if isinstance(callback, either(ModelCheckpoint))
        ]
        best = [saver.monitor for saver in savers if Path(str(path)) in map(Path, saver.best_k_models)]
        return [name for name in best if name and name not in _COUNTERS]

    def stopped_by_a_metric(self) -> bool:
        """Whether `EarlyStopping` ended the fit, and not some code whose reasons are unknown."""
        stoppers = [
            callback for callback in callbacks_of(self.run.trainer) if isinstance(callback, either(EarlyStopping))
        ]
        return any(map(has_stopped, stoppers))

    def _holds_training_rows(self, loader: object) -> bool:
        run, roots = self.run, self.run.counted.roots
        rows = identified(loader, run, method_of(run.trainer).ids, roots)
        if rows is None or (rows.scheme.positions and not roots.include(rows.roots)):  # as long, but another data set
            return False
        return bool(contains(run.history.trained, rows.ids).any())


def check_no_stop(model: LightningModule) -> None:
    """Refuse a `training_step` that can end the fit: the noise in the weights would tell at which batch it did."""
    code = getattr(inspect.unwrap(model.training_step), "__code__", None)
    if code is not None and "should_stop" in code.co_names:
        raise UnlearningError(
            "`training_step` uses `should_stop`, so a batch's loss, which has no noise, could decide where training "
            "ends. Use `max_steps`, or `EarlyStopping` on a metric of held-out data."
        )
