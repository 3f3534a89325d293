"""Lazy layers, which must have their weights before the chain has a start."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.seeding import derive_seed, seeded
from lightning_unlearn.methods.private.rehearsal import batch_loss, rehearsal
from lightning_unlearn.store.state import Bindings, named_tensors


def initialise_lazy(trainer: Trainer, model: LightningModule, rows: Rows, seed: int) -> bool:
    """Give lazy layers their shapes from a batch, and values from the seed alone. Say whether there were any.

    Their own first values come from a generator that has served that batch, or from the batch itself.
    """
    unset = {name: tensor for name, tensor in named_tensors(model).items() if nn.parameter.is_lazy(tensor)}
    own = {layer: [*layer.parameters(recurse=False), *layer.buffers(recurse=False)] for layer in model.modules()}
    empty = [layer for layer, tensors in own.items() if any(map(nn.parameter.is_lazy, tensors))]
    layers = [layer for layer in own if layer in empty or isinstance(layer, LazyModuleMixin)]
    if not layers:
        return False
    with rehearsal(trainer, model, set()):
        batch_loss(trainer, model, rows.source.collate_fn(rows.dataset.__getitems__([0, len(rows) - 1])), 0)
        shaped = [Bindings(layer) for layer in layers if layer is not model]
    for bindings in shaped:
        bindings.restore()
    if not any(map(nn.parameter.is_lazy, unset.values())):
        for tensor in unset.values():
            tensor.detach().fill_(math.nan)
        with seeded(derive_seed(seed, "lazy"), trainer.strategy.root_device):
            for layer in empty:
                getattr(layer, "reset_parameters", lambda: None)()
    if left := [name for name, tensor in unset.items() if nn.parameter.is_lazy(tensor) or tensor.isnan().any()]:
        raise UnlearningError(
            f"The lazy tensors {first_few(left)} are not used by `training_step`, or not set by their layer's "
            "`reset_parameters`. Call each lazy layer once on made-up input before `fit`."
        )
    return True


def shape_lazy(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Make room in a new model's lazy tensors for stored values."""
    for name, tensor in named_tensors(model).items():
        if nn.parameter.is_lazy(tensor) and isinstance(state.get(name), Tensor):
            tensor.materialize(state[name].shape)
