"""Inner Trainers. A second `fit` on the user's own would take no steps, and raises under spawn."""

import copy
import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy

from lightning_unlearn._lightning.callbacks import callbacks_of, reset_copy
from lightning_unlearn._lightning.fit_loop import without_ddp_wrapper
from lightning_unlearn._lightning.loss_scale import note_loss_scale, reset_loss_scale
from lightning_unlearn._lightning.shadows import ignore, shadowed, without_hooks
from lightning_unlearn._lightning.trainers import trainer_like
from lightning_unlearn._namespaces import either, like

_TRAINING_FLAGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "overfit_batches"),
    *("limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "log_every_n_steps"),
    *("reload_dataloaders_every_n_epochs", "max_epochs", "min_epochs", "max_steps", "min_steps"),
)
_LOGGING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_CHATTY = ("utilities.rank_zero", "utilities.seed", "accelerators.cuda")
_CHANGED = "_unlearning_changed_flags"
# During bare steps, these could change the update, cut the run short, or keep something of an iterate.
_BARRED_HOOKS = (
    *("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step", "configure_gradient_clipping"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    *("on_train_batch_end", "on_train_epoch_end", "on_train_end", "on_fit_end"),
)


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the banners and tips that the user's own Trainer has given already."""

    def important(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    names = [f"{package}.{name}" for package in _LOGGING for name in _CHATTY]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=either(PossibleUserWarning)))
        for name in names:
            logger = logging.getLogger(name)
            logger.addFilter(important)
            stack.callback(logger.removeFilter, important)
        yield


@contextmanager
def noting_changed_flags(trainer: Trainer) -> Iterator[None]:
    """A hook may change the Trainer's limits by what it sees. Later trainings get those that the user set."""
    first = training_flags(trainer)
    try:
        yield
    finally:
        last = {name: getattr(trainer, name) for name in _TRAINING_FLAGS}
        vars(trainer)[_CHANGED] = {name: (first[name], value) for name, value in last.items() if value != first[name]}


def training_flags(outer: Trainer) -> dict[str, Any]:
    """The arguments that make another Trainer train as the user's does."""
    flags = {name: getattr(outer, name) for name in _TRAINING_FLAGS}
    flags |= {name: first for name, (first, last) in vars(outer).get(_CHANGED, {}).items() if flags[name] == last}
    if any(isinstance(callback, either(GradientAccumulationScheduler)) for callback in callbacks_of(outer)):
        flags["accumulate_grad_batches"] = 1  # it wrote its last value there, and refuses to start from another
    seconds = vars(outer).get("_val_check_time_interval")  # since 2.6
    return flags | {
        "val_check_interval": outer.val_check_interval if seconds is None else timedelta(seconds=seconds),
        "use_distributed_sampler": outer._accelerator_connector.use_distributed_sampler,
        "inference_mode": outer.validate_loop.inference_mode,
        "detect_anomaly": outer._detect_anomaly,
    }


def unused_precision(outer: Trainer) -> Any:
    """A copy of the precision plugin, without the loss scale that it learnt from the old data."""
    note_loss_scale(outer)
    plugin = copy.deepcopy(outer.precision_plugin)
    reset_loss_scale(plugin)
    return plugin


@contextmanager
def never_resuming(trainer: Trainer) -> Iterator[None]:
    """Leave signals to the fit or request that this Trainer serves, and keep it from any requeue checkpoint."""
    with (
        shadowed(trainer._signal_connector, register_signal_handlers=ignore),
        shadowed(trainer._checkpoint_connector, _select_ckpt_path=ignore),
    ):
        yield


def inner_trainer(outer: Trainer, root: Path, callbacks: list[Callback], first_step: int = 0, **flags: Any) -> Trainer:
    """A Trainer on the ranks and devices of `outer`, whose loggers start at `first_step`."""
    strategy = copy.copy(outer.strategy)
    strategy.optimizers, strategy.lr_scheduler_configs = [], []
    strategy._accelerator = None
    strategy._precision_plugin, strategy._checkpoint_io = unused_precision(outer), like(outer, TorchCheckpointIO)()
    if isinstance(strategy, either(ParallelStrategy)):
        strategy.parallel_devices = None
    with quiet():
        inner = trainer_like(
            outer,
            Trainer,
            strategy=strategy,
            accelerator=outer.accelerator,
            devices=outer.num_devices if outer.strategy.root_device.type == "cpu" else outer.device_ids,
            num_nodes=outer.num_nodes,
            plugins=getattr(outer.strategy, "_layer_sync", None),
            callbacks=callbacks,
            default_root_dir=root,
            enable_checkpointing=any(isinstance(callback, either(Checkpoint)) for callback in callbacks),
            enable_progress_bar=any(isinstance(callback, either(ProgressBar)) for callback in callbacks),
            enable_model_summary=False,
            enable_autolog_hparams=False,
            num_sanity_val_steps=0,
            **flags,
        )
    vars(inner)["_unlearning_inner"] = True
    strategy._launcher = None  # the ranks are running
    inner.fit_loop.epoch_loop._batches_that_stepped = first_step
    return inner


def fit_inner(inner: Trainer, outer: Trainer, model: LightningModule, train: Any, val: Any = None) -> None:
    """Fit the user's model on these loaders alone. Its set-up has run already, and the DataModule lends its hooks."""
    loaders = {"train_dataloader": lambda: train} | ({} if val is None else {"val_dataloader": lambda: val})
    with lent(inner, outer, model, **loaders) as datamodule:
        inner.fit(model, datamodule=datamodule)


@contextmanager
def lent(inner: Trainer, outer: Trainer, model: LightningModule, **loaders: Callable[[], Any]) -> Iterator[Any]:
    """Ready the model for an inner Trainer, with these hooks for its data. This gives the DataModule, if any."""
    datamodule = vars(outer)["datamodule"]
    with ExitStack() as stack:
        stack.enter_context(quiet())
        stack.enter_context(never_resuming(inner))
        stack.enter_context(without_hooks(model, "configure_model", "configure_callbacks"))
        for holder in (model, datamodule) if datamodule else (model,):
            stack.enter_context(without_hooks(holder, "prepare_data", "setup", "teardown", "val_dataloader"))
            stack.enter_context(shadowed(holder, **loaders))
            stack.callback(setattr, holder, "trainer", outer)
        if threading.current_thread() is threading.main_thread():  # after Ctrl-C, Lightning ignores further ones
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        yield datamodule


class MutedLogger(DummyLogger):
    """Keeps nothing. What a hook writes to its folder goes with the rest of `root`."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = str(root)

    @property
    def log_dir(self) -> str:
        return self._root

    save_dir = root_dir = log_dir


class _Stepper(torch.optim.Optimizer):
    def __init__(self, parameters: Sequence[torch.Tensor], lr: float, action: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": lr})
        self._action = action

    def step(self, closure: Any = None) -> Any:
        loss = closure()
        self._action()
        return loss


class _ManualSteps(Callback):
    """The module's own optimizers only hand over their gradients, and `action` follows each `training_step`."""

    def __init__(self, stack: ExitStack, action: Callable[[], None]) -> None:
        self._stack, self._action = stack, action
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            self._stack.enter_context(shadowed(optimizer, step=partial(self._collect, optimizer)))
        for config in trainer.lr_scheduler_configs:
            self._stack.enter_context(shadowed(config.scheduler, step=ignore))

    def _collect(self, optimizer: torch.optim.Optimizer, closure: Any = None, **options: Any) -> Any:
        loss = closure and closure()
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.grad is not None:
                earlier = self._gradients.get(parameter)
                self._gradients[parameter] = parameter.grad.clone() if earlier is None else earlier + parameter.grad
        return loss

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        for parameter in pl_module.parameters():
            parameter.grad = self._gradients.pop(parameter, None)
        self._action()
        pl_module.zero_grad(set_to_none=True)


def run_bare_steps(
    outer: Trainer,
    model: LightningModule,
    root: Path,
    batches: Iterable[Any],
    *,
    lr: float,
    accumulate: int = 1,
    on_start: Callable[[], None] = ignore,
    on_step: Callable[[], None] | None = None,
) -> None:
    """Run `training_step` once over sized `batches`, with no optimizer, callback, limit or metric of the user's.

    `on_start` finds the model on its device. `on_step` finds this rank's gradients; without it there is no backward.
    Under manual optimisation, those are the gradients that the module's optimizers were to step with.
    """
    bar, manual, stack = outer.progress_bar_callback, not model.automatic_optimization, ExitStack()
    callbacks: list[Callback] = [_ManualSteps(stack, on_step or ignore)] if manual else []
    inner = inner_trainer(
        outer,
        root,
        [*callbacks, reset_copy(bar)] if bar else callbacks,
        max_epochs=1,
        limit_val_batches=0,
        accumulate_grad_batches=accumulate,
        logger=MutedLogger(root) if outer.loggers else False,
    )
    vars(inner.precision_plugin)["scaler"] = None  # it would skip the steps whose gradients overflow

    own_optimizers = model.configure_optimizers

    def configure_optimizers() -> Any:
        on_start()
        if manual:
            return own_optimizers()
        optimizer = _Stepper(list(model.parameters()), lr, on_step or ignore)
        return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)]  # for `self.lr_schedulers()`

    start_batch = model.on_train_batch_start
    with (
        stack,
        without_ddp_wrapper(inner),
        without_hooks(model, *_BARRED_HOOKS),
        shadowed(inner, save_checkpoint=ignore),  # an iterate may have less noise than the bound needs
        shadowed(model, configure_optimizers=configure_optimizers, log=ignore, log_dict=ignore),
        shadowed(model, on_train_batch_start=lambda *args: ignore(start_batch(*args))),  # -1 would end the epoch
        shadowed(model, **({} if on_step or manual else {"backward": ignore})),
        shadowed(inner.fit_loop.epoch_loop, min_steps=2**63),  # so that `should_stop` is not heeded
    ):
        fit_inner(inner, outer, model, batches)
