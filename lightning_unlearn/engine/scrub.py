"""What a Trainer keeps of the old model, and must drop."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_unlearn._lightning.callbacks import forget_old_model


def held_optimizers(model: LightningModule) -> list[Optimizer]:
    """The optimizers that the module keeps as attributes."""
    return [value for value in vars(model).values() if isinstance(value, Optimizer)]


def scrub_trainer(trainer: Trainer, model: LightningModule, clean: Path) -> None:
    """Close every way by which the Trainer could bring the old model back. The caller of a spawned run needs it too."""
    for optimizer in held_optimizers(model):
        optimizer.state.clear()
    forget_old_model(trainer, clean)
