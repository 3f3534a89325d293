"""Lightning's loop with another optimizer in place of the module's own, and what steers that loop."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._lightning.callbacks import reset_copy
from lightning_unlearn._lightning.fit_loop import without_ddp_wrapper
from lightning_unlearn._lightning.inner import MutedLogger, fit_inner, inner_trainer
from lightning_unlearn._lightning.shadows import ignore, shadowed, without_hooks


@contextmanager
def own_optimizer(model: LightningModule, make: Callable[[], torch.optim.Optimizer]) -> Iterator[None]:
    """Set aside the module's optimizer and schedulers, its hooks for them, and the Trainer's gradient clipping."""

    def configure_optimizers() -> Any:
        optimizer = make()
        return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)]  # for `self.lr_schedulers()`

    with (
        without_hooks(model, "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
        shadowed(model, configure_optimizers=configure_optimizers, configure_gradient_clipping=ignore),
    ):
        yield


def training_metrics(trainer: Trainer, updated: Collection[str]) -> set[str]:
    """The names logged from any hook of training so far, and in validation from the `updated` torchmetrics objects."""
    loop = trainer.fit_loop.epoch_loop
    shared = [result for result in loop.val_loop._results.values() if result.meta.metric_attribute in updated]
    return {result.meta.name for result in (*loop._results.values(), *shared)}


def validation_loaders(trainer: Trainer) -> list[Any]:
    """Those of a running fit, once it has built them."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else combined.flattened


def run_steps(outer: Trainer, model: LightningModule, root: Path, batches: Any, driver: Callback, groups: int) -> None:
    """One epoch over sized `batches`, `groups` to a step, under no callback but `driver` and with no metrics."""
    bar = outer.progress_bar_callback
    inner = inner_trainer(
        outer,
        root,
        [driver, reset_copy(bar)] if bar else [driver],
        max_epochs=1,
        limit_val_batches=0,
        accumulate_grad_batches=groups,
        logger=MutedLogger(root) if outer.loggers else False,
    )
    start_batch = model.on_train_batch_start
    with (
        without_ddp_wrapper(inner),
        without_hooks(model, "on_train_end", "on_fit_end"),  # they might load the old model's best checkpoint
        shadowed(model, log=ignore, log_dict=ignore),
        shadowed(model, on_train_batch_start=lambda *args: ignore(start_batch(*args))),  # -1 would end the epoch
        shadowed(inner.fit_loop.epoch_loop, min_steps=2**63),  # so that `should_stop` is not heeded
    ):
        fit_inner(inner, outer, model, batches)
