"""The one place that holds a run's rows and Trainer to a method's `Needs`."""

import inspect
from collections.abc import Iterator

import numpy as np
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning import tuners
from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._namespaces import either
from lightning_unlearn.data.samplers import custom_sampler
from lightning_unlearn.data.sources import Ability, why_unable
from lightning_unlearn.engine.algorithm import Algorithm
from lightning_unlearn.engine.needs import Additions, Liberty
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.idsets import Ids, contains, name_some, tally

_ACTING = either(
    callbacks.BaseFinetuning,
    callbacks.GradientAccumulationScheduler,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
    "WeightAveraging",
)


def admit(algorithm: Algorithm, run: Run) -> None:
    """Refuse a fit, or a request that trains as a fit does, unless it meets the needs."""
    admit_rows(algorithm, run)
    admit_trainer(algorithm, run.trainer, run.model)


def admit_trainer(algorithm: Algorithm, trainer: Trainer, model: LightningModule) -> None:
    """Refuse a Trainer or a module that takes a liberty which the method forbids."""
    for liberty, problem in _liberties(trainer, model):
        if liberty in algorithm.needs.forbids:
            raise UnlearningError(f"{algorithm.name} {problem}")


def admit_rows(algorithm: Algorithm, run: Run) -> None:
    """Refuse data that lacks an ability, or has rows that the guarantee does not cover."""
    name, needs, rows = algorithm.name, algorithm.needs, run.rows
    if run.stream is not None:
        if needs.rows is not Ability.NONE and not needs.streams:
            raise UnlearningError(
                f"{name} picks and counts its rows before it reads them, so it cannot train on a stream. Pass a "
                "map-style data set, or use Retrain, NoisyFinetune or a linear head."
            )
    elif problem := why_unable(run.opaque if rows is None else rows.source, needs.rows):
        hint = " Or wrap a stream in `Stream`." * needs.streams
        raise UnlearningError(f"{name} cannot pick and count the rows of this training data: {problem}.{hint}")
    if needs.shared_folder:
        run.require_shared_folder()
    if rows is None:
        return
    if Ability.COUNT in needs.rows and not len(rows):
        raise UnlearningError("No row is left to train on.")
    if Ability.POSITION in needs.rows and (rows.weighted or custom_sampler(rows.source) is not None):
        rank_zero_warn(
            f"{name} makes its own batches, in which every row counts the same. The loader's sampler only says which "
            f"rows there are.{' To weigh classes, use `Ridge(class_weight=...)`.' * rows.weighted}"
        )
    admit_ids(algorithm, run, rows.ids)


def admit_ids(algorithm: Algorithm, run: Run, each: Ids) -> None:
    """Refuse rows, given by the id of `each`, that the guarantee does not let a later fit add."""
    if algorithm.needs.additions is Additions.ANY or not len(run.history.trained):
        return
    history, (ids, counts) = run.history, tally(each)
    if len(new := ids[~contains(history.trained, ids)]):
        raise UnlearningError(
            f"{algorithm.name}'s guarantee does not cover rows added after its first fit, but the training data has "
            f"new ones: {name_some(new)}. Train a new model, with a new `dirpath`."
        )
    grown = ids[counts > history.counts[np.searchsorted(history.trained, ids)]]
    if len(grown) and algorithm.needs.additions is Additions.NONE:
        raise UnlearningError(f"No bound covers added rows, and the ids {name_some(grown)} have more than at first.")


def _liberties(trainer: Trainer, model: LightningModule) -> Iterator[tuple[Liberty, str]]:
    """Those that this run takes, each with what follows the name of a method that forbids it."""
    if not model.automatic_optimization or "dataloader_iter" in inspect.signature(model.training_step).parameters:
        problem = "needs Lightning's automatic optimization, with one batch for each `training_step`."
        yield Liberty.MANUAL_OPTIMIZATION, f"{problem} Return the loss, or wrap the network in `UnlearnableModule`."
    if getattr(trainer.precision_plugin, "scaler", None) is not None or trainer.precision == "16-mixed":
        problem = "counts its steps, and `16-mixed` skips some depending on the rows."
        yield Liberty.LOSS_SCALING, f"{problem} Use `bf16-mixed` or `32-true`."
    if finders := tuners.finders_of(trainer, model):
        problem = f"allows no choice from the rows without noise, and {' and '.join(finders)} makes one."
        yield Liberty.TUNING, f"{problem} Tune another copy of the model on public data, and give this one the value."
    for callback in callbacks_of(trainer):
        kind = type(callback).__name__
        if isinstance(callback, either(callbacks.GradientAccumulationScheduler)):
            yield Liberty.VARYING_ACCUMULATION, f"has one sampling rate, which a {kind} would change. Remove it."
        if isinstance(callback, _ACTING):
            problem = f"trains its members in stages of their own, which the Trainer's {kind} would not reach."
            yield (
                Liberty.ACTING_CALLBACKS,
                f"{problem} Remove it. Under SISA, a member's `configure_callbacks` may return it.",
            )
