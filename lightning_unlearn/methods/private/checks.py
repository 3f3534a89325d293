"""The steps that a Trainer will take, and the tensors that they must leave alone."""

import math

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.store.state import Digests, named_tensors


def trainer_steps(trainer: Trainer, epoch_steps: int, groups: int) -> int:
    """The `global_step` at which the Trainer will stop, when `epoch_steps` steps of `groups` batches make an epoch."""
    limit, batches = trainer.limit_train_batches, epoch_steps * groups
    batches = min(limit, batches) if isinstance(limit, int) else int(limit * batches)
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs * -(-batches // groups)
    steps = min(epochs, math.inf if trainer.max_steps == -1 else trainer.max_steps)
    if not 0 < steps < math.inf:
        raise UnlearningError("The noise depends on the number of steps. Give the Trainer `max_epochs` or `max_steps`.")
    return int(steps)


def check_finite(model: LightningModule) -> None:
    """Refuse weights that hold NaN or infinity."""
    trained = {name: tensor for name, tensor in named_tensors(model).items() if tensor.requires_grad}
    if broken := [name for name, tensor in trained.items() if not tensor.isfinite().all()]:
        raise UnlearningError(
            f"The weights {first_few(broken)} are not finite, so they cannot be certified. Lower the learning rate, "
            "and start again from fresh weights."
        )


def untrained_digests(model: LightningModule, digests: Digests) -> dict[str, str]:
    """The digests of all but the trainable parameters."""
    tensors = named_tensors(model)
    return {name: text for name, text in digests.each.items() if not (name in tensors and tensors[name].requires_grad)}


def check_untouched(before: dict[str, str], now: dict[str, str]) -> None:
    """Refuse a model in which training changed what gets no noise."""
    if moved := [name for name, text in before.items() if now.get(name) != text]:
        raise UnlearningError(
            f"Training changed {first_few(moved)}. Only trainable parameters get noise, so a buffer, extra state or a "
            "frozen parameter could keep a trace of the rows. Keep them constant, as `.eval()` does for spectral norm "
            "and running statistics, and start again from fresh weights."
        )
