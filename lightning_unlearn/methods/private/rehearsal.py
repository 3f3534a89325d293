"""Runs a module's own `training_step` outside Lightning's loop, and undoes what it did."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_unlearn._lightning.probes import batch_on_device
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.state import Bindings


def batch_loss(trainer: Trainer, model: LightningModule, batch: Any, index: int) -> Tensor:
    """The loss of a collated batch, with the transfer hooks and the precision of a real step."""
    batch = batch_on_device(trainer, batch)
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    with trainer.precision_plugin.train_step_context():
        output = model.training_step(batch, index) if takes_index else model.training_step(batch)
    value = output.get("loss") if isinstance(output, Mapping) else output
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise UnlearningError(f"`training_step` must return the mean loss of its batch, but gave {value!r:.80}.")
    return value


@contextmanager
def rehearsal(trainer: Trainer, model: LightningModule, logged: set[str]) -> Iterator[Callable[[], None]]:
    """Put the module, its optimizer's settings and its schedulers back at the end, and add to `logged` what it logs.

    It yields a function that puts them back sooner.
    """
    parameters = [tensor for tensor in model.parameters() if not nn.parameter.is_lazy(tensor)]
    buffers = [tensor for tensor in model.buffers() if not nn.parameter.is_lazy(tensor)]
    values = {tensor: tensor.detach().clone() for tensor in (*(p for p in parameters if p.requires_grad), *buffers)}
    gradients = {parameter: parameter.grad for parameter in parameters}
    holders = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    holders += [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
    settings = [(holder, dict(holder)) for holder in holders]

    with (
        shadowed(trainer, should_stop=trainer.should_stop),
        shadowed(model, log=lambda name, *_, **__: logged.add(name)),
    ):
        bindings, watch = Bindings(model), Watch(model)

        def undo() -> None:
            for holder, kept in settings:
                holder.update(kept)
            bindings.restore()
            watch.undo()
            for tensor, kept_values in values.items():
                if tensor.requires_grad:
                    tensor.detach().copy_(kept_values)
                elif not (tensor.shape == kept_values.shape and tensor.to_dense().equal(kept_values.to_dense())):
                    tensor.data = kept_values.clone()  # an expanded buffer takes no `copy_`

        model.zero_grad()
        try:
            yield undo
        finally:
            undo()
            model.zero_grad()
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
