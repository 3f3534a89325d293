"""The user's validation, run apart from their Trainer, its callbacks and its loggers."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning.inner import MutedLogger, inner_trainer, lent, training_flags
from lightning_unlearn._lightning.shadows import ignore, shadowed


def validate_inner(outer: Trainer, model: LightningModule, loaders: Any, root: Path) -> dict[str, float]:
    """What the module logs in one validation on these loaders."""
    flags = {name: training_flags(outer)[name] for name in ("limit_val_batches", "use_distributed_sampler")}
    logger = MutedLogger(root) if outer.loggers else False
    inner = inner_trainer(outer, root, [], logger=logger, inference_mode=False, **flags)
    with (
        lent(inner, outer, model, val_dataloader=lambda: loaders) as datamodule,
        shadowed(inner, save_checkpoint=ignore),
    ):
        results = inner.validate(model, datamodule=datamodule, verbose=False)
    return {name: value for result in results for name, value in result.items()}
