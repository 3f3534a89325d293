"""An inner training that can be kept between epochs, and taken up there by another Trainer."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.utilities import _parse_loop_limits

from lightning_unlearn._lightning.inner import quiet, training_flags
from lightning_unlearn._lightning.shadows import ignore, shadowed
from lightning_unlearn._namespaces import like
from lightning_unlearn.store.checkpoints import plain
from lightning_unlearn.store.state import digest

_RESTORES = ("restore_datamodule", "restore_callbacks", "restore_training_state")
_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")


class CannotResume(Exception):
    """What was kept does not fit the training in hand. No step has been taken."""


def settled_flags(trainer: Trainer) -> dict[str, Any]:
    """The flags that shape a training, the same before a Trainer's first `fit` as after it."""
    flags = training_flags(trainer)
    with quiet():
        limits = (flags[name] for name in ("min_steps", "max_steps", "min_epochs", "max_epochs"))
        parse = like(trainer, _parse_loop_limits)
        flags["min_epochs"], flags["max_epochs"] = parse(*limits, trainer)  # type: ignore[call-arg]
    del flags["log_every_n_steps"], flags["detect_anomaly"]
    return flags | {"precision": trainer.precision}


class Resumable:
    """The state of a Trainer's loop, optimizers and callbacks. That of the module is the caller's to keep."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self._optimizers = trainer, ""

    @contextmanager
    def pausing(self, pause: Callable[[], None], epoch_batches: int | None) -> Iterator[None]:
        """Call `pause` between epochs. If only steps end the training, a stream's epoch is `epoch_batches` at most."""
        trainer, loop = self.trainer, self.trainer.fit_loop
        setup, end_epoch, end_batch = trainer.strategy.setup, loop.on_advance_end, loop.epoch_loop.on_advance_end
        since = 0

        def set_up(trainer: Trainer) -> None:
            setup(trainer)
            self._optimizers = _describe_optimizers(trainer)

        def after_epoch() -> None:
            nonlocal since
            end_epoch()
            since = 0
            if not loop.done:
                pause()

        def after_batch(*args: Any) -> None:
            nonlocal since
            end_batch(*args)
            since += 1
            endless = trainer.max_epochs == -1 and trainer.num_training_batches == float("inf")
            due = endless and epoch_batches is not None and since >= epoch_batches
            if due and not (loop.epoch_loop._should_accumulate() or loop.done):
                since = 0
                pause()

        with (
            shadowed(trainer.strategy, setup=set_up),
            shadowed(loop, on_advance_end=after_epoch),
            shadowed(loop.epoch_loop, on_advance_end=after_batch),
        ):
            yield

    def state(self) -> dict[str, Any]:
        """During a pause. Every rank must call it, since an optimizer may be sharded."""
        trainer, model = self.trainer, self.trainer.lightning_module
        with shadowed(model, on_save_checkpoint=ignore):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint = {key: part for key, part in checkpoint.items() if not re.search("hyper_param|hparams", key)}
        if "current_model_state" not in checkpoint:  # with it, this is a callback's average of the weights
            del checkpoint["state_dict"]
        checkpoint["loops"]["fit_loop"]["state_dict"] = {}  # a loader's own state is rank 0's alone
        return {
            "checkpoint": checkpoint,
            "optimizers": self._optimizers,
            "metrics": dict(trainer.callback_metrics),  # a scheduler may go by one of an earlier epoch
            "stop": trainer.should_stop,  # which `min_epochs` has put off
        }

    @contextmanager
    def resuming(self, state: dict[str, Any], restore: Callable[[], None]) -> Iterator[None]:
        """Have `fit` go on from a `state`, with a new epoch. `restore` follows the hooks that begin a training."""
        trainer, connector, loop = self.trainer, self.trainer._checkpoint_connector, self.trainer.fit_loop
        start = loop.on_run_start

        def load(*_: Any, **__: Any) -> None:
            connector._loaded_checkpoint = {"state_dict": trainer.lightning_module.state_dict()} | state["checkpoint"]

        def begin() -> None:
            if self._optimizers != state["optimizers"]:
                raise CannotResume("the optimizers or their schedulers have changed")
            start()
            trainer.callback_metrics.update(state["metrics"])
            trainer.should_stop = state["stop"]
            restore()

        def restore_loops(original: Callable[[], None]) -> None:
            original()
            # Lightning would first finish the epoch that it takes the checkpoint to be from.
            epoch = loop.epoch_loop
            for part in (loop, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
                vars(part).update(dict.fromkeys(_FLAGS, False))
            for counts in (loop.epoch_progress.total, loop.epoch_progress.current):
                counts.ready = counts.started = counts.completed  # type: ignore[attr-defined]

        fitting = {name: partial(unless_unfit, getattr(connector, name)) for name in _RESTORES}
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
            stack.enter_context(shadowed(connector, resume_start=load, restore_model=ignore, **fitting))
            stack.enter_context(shadowed(connector, restore_loops=partial(restore_loops, connector.restore_loops)))
            stack.enter_context(shadowed(loop, on_run_start=begin))
            yield


def unless_unfit(restore: Callable[[], None]) -> None:
    """Restore something. A failure would come back at every attempt, so it means a new beginning."""
    try:
        restore()
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CannotResume(f"it does not fit ({type(error).__name__}: {error})") from error


def _describe_optimizers(trainer: Trainer) -> str:
    """Loading their state would put the earlier settings in place of the user's new ones, unnoticed."""
    optimizers = [
        [type(optimizer).__name__, [group | {"params": len(group["params"])} for group in optimizer.param_groups]]
        for optimizer in trainer.optimizers
    ]
    schedulers = [
        [type(config.scheduler).__name__, config.interval, config.frequency, config.scheduler.state_dict()]
        for config in trainer.lr_scheduler_configs
    ]
    return digest(repr(plain([optimizers, schedulers], [])))
