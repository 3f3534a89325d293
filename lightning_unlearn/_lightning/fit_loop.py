"""Ways into a running `fit`. Each is undone when its context ends."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.combined_loader import CombinedLoader

from lightning_unlearn._lightning.loader_patches import unpatched_on_error
from lightning_unlearn._lightning.shadows import ignore, shadowed


def before_strategy_setup(trainer: Trainer, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Act once any checkpoint is in the model, and before the model is cast, moved or given its optimizers."""
    original = trainer.strategy.setup

    def setup(trainer: Trainer) -> None:
        action()
        original(trainer)

    return shadowed(trainer.strategy, setup=setup)


@contextmanager
def filtered_loaders(trainer: Trainer, train: Callable[[Any], Any], val: Callable[[Any], Any]) -> Iterator[None]:
    """Pass the user's loaders through these functions whenever the loop asks for them."""
    drop_loaders(trainer)  # a module's `setup` may have had them built already
    with ExitStack() as stack:
        for loop, function in ((trainer.fit_loop, train), (trainer.fit_loop.epoch_loop.val_loop, val)):
            source = loop._data_source
            stack.enter_context(shadowed(source, dataloader=partial(_filtered, function, source.dataloader)))
        yield


def _filtered(function: Callable[[Any], Any], build: Callable[[], Any]) -> Any:
    with unpatched_on_error():
        return function(build())


def drop_loaders(trainer: Trainer) -> None:
    """Make the loop ask for its loaders again, and end their workers."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
        if loop._data_fetcher is not None:
            loop._data_fetcher.teardown()
        loop._data_fetcher = loop._combined_loader = None


def without_ddp_wrapper(trainer: Trainer) -> AbstractContextManager[None]:
    """Leave the syncing of weights and gradients to the caller. Enter this before the strategy is set up."""
    return shadowed(trainer.strategy, configure_ddp=ignore)


@contextmanager
def own_loop(trainer: Trainer, work: Callable[[], None]) -> Iterator[None]:
    """Make `fit` one epoch of one step that does `work`. Validation, checkpoints and other callbacks follow as ever."""
    loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def run() -> None:
        loop._combined_loader, loop.max_batches, trainer.val_check_batch = CombinedLoader([[None]]), 1, 1
        loop.restarting = False
        loop.reset()
        loop.on_run_start()
        loop.on_advance_start()
        work()
        epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
        epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        if trainer.enable_validation:
            trainer.validating = True
            epoch_loop.val_loop.run()
            trainer.training = True
        epoch_loop._batches_that_stepped += 1
        loop.on_advance_end()
        loop.on_run_end()

    with (
        without_ddp_wrapper(trainer),
        shadowed(trainer.strategy, setup_optimizers=ignore),  # no step of the loop would use them
        shadowed(trainer, num_sanity_val_steps=0, check_val_every_n_epoch=1),
        shadowed(loop, run=run, setup_data=ignore, _warn_if_modules_in_eval_mode=ignore),
    ):
        yield
