"""What a linear probe needs of Lightning's loop and loader without running them."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

if TYPE_CHECKING:
    class_only = classmethod
else:  # a classmethod that refuses instances, as `load_from_checkpoint` does
    from lightning.pytorch.utilities.model_helpers import _restricted_classmethod as class_only

__all__ = ["batch_on_device", "class_only"]


def batch_on_device(trainer: Trainer, batch: Any) -> Any:
    """A batch as `training_step` would get it: cast, and through the module's or the DataModule's transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
