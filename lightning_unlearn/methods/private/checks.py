"""What a Trainer and its data must be like for the accounting of DP-SGD to hold."""

import inspect
import math

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn.data.rows import Rows, why_opaque
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import fingerprint
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.row_checks import check_layers
from lightning_unlearn.records.idsets import contains, name_some, tally
from lightning_unlearn.store.state import Digests, named_tensors


def check_training(trainer: Trainer, model: LightningModule) -> None:
    """Refuse a loop whose steps could not be clipped, noised and counted."""
    if not model.automatic_optimization or "dataloader_iter" in inspect.signature(model.training_step).parameters:
        raise UnlearningError(
            "Private steps need Lightning's automatic optimization, with one batch for each `training_step`. Return "
            "the loss from it, or wrap the network in `UnlearnableModule`."
        )
    if getattr(trainer.precision_plugin, "scaler", None) is not None or trainer.precision == "16-mixed":
        raise UnlearningError("`16-mixed` skips steps depending on the rows. Use `bf16-mixed` or `32-true`.")
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks_of(trainer)):
        raise UnlearningError("A GradientAccumulationScheduler would change the sampling rate. Remove it.")
    check_layers(model)


def check_rows(run: Run) -> Rows:
    """The run's rows, if a Poisson batch can draw each with one and the same chance."""
    rows, history = run.rows, run.history
    if rows is None:
        raise UnlearningError(
            f"Poisson batches cannot be drawn from this training data: {why_opaque(run.opaque)}. Pass one DataLoader "
            "over a map-style data set, with one of torch's own samplers."
        )
    if rows.weighted:
        raise UnlearningError("The bound gives every row the same chance, so remove the WeightedRandomSampler.")
    if rows.batch_size is None:
        raise UnlearningError("Poisson batches need a data set of single rows. Give the DataLoader a `batch_size`.")
    if not len(rows):
        raise UnlearningError("No row is left to train on.")
    run.ranks.agree(  # they share out the places in one draw
        fingerprint(rows.ids) if run.ranks.size > 1 else None,
        "The ranks hold their rows in different orders, so one row could enter a step twice. Seed the shuffle of the "
        "data set, or sort it.",
    )
    ids, counts = tally(rows.ids)
    old = contains(history.trained, ids)
    if len(grown := ids[old][counts[old] > history.counts[np.searchsorted(history.trained, ids[old])]]):
        raise UnlearningError(f"No bound covers added rows, and the ids {name_some(grown)} have more than at first.")
    return rows


def trainer_steps(trainer: Trainer, epoch_steps: int, groups: int) -> int:
    """The `global_step` at which the Trainer will stop, when `epoch_steps` steps of `groups` batches make an epoch."""
    limit, batches = trainer.limit_train_batches, epoch_steps * groups
    batches = min(limit, batches) if isinstance(limit, int) else int(limit * batches)
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs * -(-batches // groups)
    steps = min(epochs, math.inf if trainer.max_steps == -1 else trainer.max_steps)
    if not 0 < steps < math.inf:
        raise UnlearningError("The noise depends on the number of steps. Give the Trainer `max_epochs` or `max_steps`.")
    return int(steps)


def untrained_digests(model: LightningModule, digests: Digests) -> dict[str, str]:
    """The digests of all but the trainable parameters."""
    tensors = named_tensors(model)
    return {name: text for name, text in digests.each.items() if not (name in tensors and tensors[name].requires_grad)}


def check_untouched(before: dict[str, str], digests: Digests) -> None:
    """Refuse a model in which training changed what gets no noise."""
    if moved := [name for name, text in before.items() if digests.each.get(name) != text]:
        raise UnlearningError(
            f"Training changed {first_few(moved)}. Only trainable parameters get noise, so a buffer, extra state or a "
            "frozen parameter could keep a trace of the rows. Keep them constant, and start again from fresh weights."
        )
