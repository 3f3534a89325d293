"""Runs a module's own `training_step` on a few rows, to see that it keeps them apart."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.probes import batch_on_device
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.row_checks import check_layers, check_rows_apart
from lightning_unlearn.methods.private.row_gradients import RowGradients
from lightning_unlearn.store.state import Attributes, digest_each, scrub_model

_SAMPLE = 8


def monitored(trainer: Trainer) -> list[str]:
    """The metrics that can stop training or change its learning rate."""
    names = [callback.monitor for callback in callbacks_of(trainer) if isinstance(callback, EarlyStopping)]
    return sorted({*names, *(config.monitor for config in trainer.lr_scheduler_configs if config.monitor)})


def probe_training_step(trainer: Trainer, model: LightningModule, rows: Rows, gradients: RowGradients) -> None:
    """Refuse a module in which a row can reach the weights other than through its own clipped gradient."""
    check_layers(model)
    places = np.unique(np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)).tolist()
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    logged: set[str] = set()

    def loss(picked: Sequence[int], seed: int) -> Tensor:
        for seed_one in (torch.manual_seed, np.random.seed, random.seed):
            seed_one(seed)
        batch = batch_on_device(trainer, collate(picked))
        with trainer.precision_plugin.train_step_context():
            output = model.training_step(batch, 0) if takes_index else model.training_step(batch)
        value = output.get("loss") if isinstance(output, Mapping) else output
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise UnlearningError(f"`training_step` must return the mean loss of its batch, but gave {value!r:.80}.")
        return value

    def weights_after(picked: Sequence[int]) -> dict[str, str]:
        with _rehearsal(model, logged):
            loss(picked, 0)
            return digest_each({name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad})

    with isolate_rng():
        collate = _collator(rows, places)
    one, other = (weights_after([row % len(places) for row in pair]) for pair in ((0, 1), (-2, -1)))
    if written := [name for name, text in one.items() if other.get(name) != text]:
        raise UnlearningError(
            f"`training_step` writes to {first_few(written)} from its batch, as a data-dependent initialisation or a "
            "moving codebook does. That has no clip and no noise. Let only the optimizer learn from the rows."
        )
    with _rehearsal(model, logged):
        check_rows_apart(model, gradients, loss, len(places), _tolerance(trainer))
    for name in monitored(trainer):
        if {name, name.removesuffix("_epoch"), name.removesuffix("_step")} & logged:
            raise UnlearningError(
                f"Early stopping or a scheduler watches {name!r}, which `training_step` computes from the rows without "
                "noise, so they would steer training outside the bound. Watch a metric of held-out data."
            )


@contextmanager
def _rehearsal(model: LightningModule, logged: set[str]) -> Iterator[None]:
    """Undo what `training_step` does to the attributes and the trainable weights, and note what it would log."""
    attributes = Attributes(model)
    weights = {tensor: tensor.detach().clone() for tensor in model.parameters() if tensor.requires_grad}
    try:
        with isolate_rng(), shadowed(model, log=lambda name, *_, **__: logged.add(name)):
            yield
    finally:
        attributes.restore()
        for tensor, values in weights.items():
            tensor.detach().copy_(values)
        scrub_model(model)


def _collator(rows: Rows, places: list[int]) -> Callable[[Sequence[int]], Any]:
    """Read each row once, since a data set may augment it from a generator of its own."""
    dataset, collate = rows.dataset, rows.source.collate_fn
    items = dataset.__getitems__(places)
    if isinstance(items, list) and len(items) == len(places):
        return lambda picked: collate([_copy(items[index]) for index in picked])
    return lambda picked: collate(dataset.__getitems__([places[index] for index in picked]))  # it batches by itself


def _copy(item: Any) -> Any:
    """New containers and tensors, which collating may change. `deepcopy` would copy the data set behind a view."""
    return apply_to_collection(item, Tensor, torch.clone, allow_frozen=True)


def _tolerance(trainer: Trainer) -> float:
    """How far rounding may move a row's gradient between two batches. CUDA convolutions use TF32 by default."""
    if "16" in trainer.precision:
        return 5e-2
    return 1e-2 if trainer.strategy.root_device.type != "cpu" else 1e-3
