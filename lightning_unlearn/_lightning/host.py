"""The user's own Trainer as the host of a request: its processes, its set-up hooks and its data."""

import copy
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loops.utilities import _parse_loop_limits
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource, _request_dataloader
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.compile import _maybe_unwrap_optimized
from torch.utils._pytree import tree_leaves, tree_map

from lightning_unlearn._lightning.bases import overrides
from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.compiling import however_compiled
from lightning_unlearn._lightning.loader_patches import unpatched_on_error
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn._lightning.trainers import loading_options
from lightning_unlearn._namespaces import PACKAGES, either, like


@dataclass
class Sources:
    """Where a fit got its data. A later `test` makes the Trainer forget this, so it is kept apart.

    `train` and `val` are loaders, or the modules that make them. `built` and `built_val` are what they last made.
    """

    train: Any = None
    val: Any = None
    datamodule: LightningDataModule | None = None
    built: Any = None
    built_val: Any = None
    model: LightningModule | None = None  # the one whose `setup` has run

    @classmethod
    def of(cls, trainer: Trainer) -> "Sources":
        """What the Trainer is attached to now."""
        loop = trainer.fit_loop
        train, val = loop._data_source.instance, loop.epoch_loop.val_loop._data_source.instance
        return cls(train, val, train if isinstance(train, either(LightningDataModule)) else None)

    def train_loader(self) -> Any:
        """The user's training data, or `None`."""
        if self.built is None:
            self.built = _build(self.train, "train_dataloader")
        return self.built

    def val_loaders(self) -> Any:
        """The user's validation data, or `None`."""
        return _build(self.val, "val_dataloader") if self.built_val is None else self.built_val


def _build(instance: Any, hook: str) -> Any:
    source = like(instance, _DataLoaderSource)(instance, hook)
    with unpatched_on_error():
        return _request_dataloader(source) if instance is not None and source.is_defined() else None


def map_loaders(function: Callable[[Any], Any], loaders: Any) -> Any:
    """Apply a function to each loader in anything that Lightning takes as data."""
    if isinstance(loaders, either(CombinedLoader)):
        return like(loaders, CombinedLoader)(tree_map(function, loaders.iterables), loaders._mode)
    return tree_map(function, loaders)


def loaders_in(loaders: Any) -> list[Any]:
    """Those that `map_loaders` would visit."""
    return loaders.flattened if isinstance(loaders, either(CombinedLoader)) else tree_leaves(loaders)


def epoch_length(loaders: Any) -> int:
    """The number of batches that Lightning takes from sized training data."""
    shortest = isinstance(loaders, either(CombinedLoader)) and loaders._mode == "min_size"
    return (min if shortest else max)(map(len, loaders_in(loaders)))


def unwrap(model: object) -> LightningModule:
    """The LightningModule itself, if `model` is a compiled one."""
    return like(getattr(model, "_orig_mod", model), _maybe_unwrap_optimized)(model)


def has_comm_hook(trainer: Trainer) -> bool:
    """Whether DDP would hand the gradients to a communication hook."""
    strategy = trainer.strategy
    return isinstance(strategy, either(DDPStrategy)) and bool(strategy._ddp_comm_hook or strategy._ddp_comm_state)


def has_budget(trainer: Trainer) -> bool:
    """Whether the user limited training, by epochs, steps or time."""
    # `fit` writes its fallback of 1000 epochs into the Trainer. Only its identity tells it from a user's 1000.
    fallback = trainer.max_epochs == 1000 and any(
        trainer.max_epochs is c for c in like(trainer, _parse_loop_limits).__code__.co_consts
    )
    timed = any(getattr(callback, "_duration", None) for callback in callbacks_of(trainer))
    return timed or trainer.max_steps != -1 or not (trainer.max_epochs in (None, -1) or fallback)


def casts(trainer: Trainer) -> bool:
    """Whether the Trainer changes the type of the model's weights."""
    return trainer.precision.endswith(("16-true", "64-true"))


def logged_steps(trainer: Trainer) -> int:
    """The step at which the Trainer's loggers stand."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def spawns(trainer: Trainer) -> bool:
    """Whether the work happens in new processes, while the caller waits."""
    return isinstance(trainer.strategy.launcher, either(_MultiProcessingLauncher))


def launch(trainer: Trainer, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function on every rank, starting the processes as `fit` would."""
    launcher = trainer.strategy.launcher
    if launcher is None:
        return function(*args)
    try:
        return launcher.launch(function, *args, trainer=None)
    except (KeyboardInterrupt, SystemExit):  # an inner Trainer turns Ctrl-C into an exit, and knows no workers
        launcher.kill(signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
        raise


def last_trainer(model: LightningModule) -> Trainer | None:
    """The Trainer that last ran this model, unless it has gone on to another."""
    trainer = model._trainer
    return trainer if isinstance(trainer, either(Trainer)) and trainer.lightning_module is model else None


def has_run(model: LightningModule) -> bool:
    """Whether a Trainer or a checkpoint may have left something in its plain attributes."""
    own = type(model).on_load_checkpoint.__module__.partition(".")[0] in (*PACKAGES, "lightning_unlearn")
    return model._trainer is not None or not own


def share_hyperparameters(model: LightningModule) -> None:
    """`save_hyperparameters` keeps a deep copy, which has the old weights of any module among them."""
    for module in model.modules():
        if "_hparams_initial" in vars(module):
            vars(module)["_hparams_initial"] = copy.copy(vars(module)["_hparams"])


def attach(trainer: Trainer, model: LightningModule) -> None:
    """Make `model` the Trainer's model."""
    trainer.strategy.connect(model)
    model.trainer = trainer


def attach_callbacks(trainer: Trainer, model: LightningModule) -> None:
    """Add those of the model's `configure_callbacks`, unless the Trainer has run this model before."""
    if trainer.lightning_module is not model:
        attach(trainer, model)
        with shadowed(trainer, _pending_litmodels_tip=False):
            trainer._callback_connector._attach_model_callbacks()


@contextmanager
def staged(trainer: Trainer, model: LightningModule, sources: Sources, *, with_data: bool) -> Iterator[None]:
    """Run the set-up hooks that `fit` would, but for those whose work still stands.

    A second `setup` could split the data anew, or rebuild trained layers.
    """
    datamodule = sources.datamodule if with_data else None
    attach(trainer, model)
    vars(trainer)["datamodule"] = sources.datamodule
    trainer._data_connector.attach_datamodule(model, sources.datamodule)
    trainer.fit_loop._data_source.instance = sources.train
    due = {
        "model": sources.model is not model or overrides("teardown", model),
        "data": datamodule is not None and (sources.built is None or overrides("teardown", datamodule)),
    }
    with ExitStack() as stack:
        stack.enter_context(shadowed(trainer.state, fn=TrainerFn.FITTING))
        if with_data and any(due.values()):
            trainer._data_connector.prepare_data()
        trainer.strategy.barrier()
        epochs = -1 if trainer.max_epochs is None else trainer.max_epochs  # for `estimated_stepping_batches`
        with shadowed(trainer.fit_loop, max_epochs=epochs):
            if due["data"]:
                call._call_lightning_datamodule_hook(trainer, "setup", stage=TrainerFn.FITTING)
                stack.callback(call._call_lightning_datamodule_hook, trainer, "teardown", stage=TrainerFn.FITTING)
            if due["model"]:
                call._call_lightning_module_hook(trainer, "setup", stage=TrainerFn.FITTING)
                stack.callback(call._call_lightning_module_hook, trainer, "teardown", stage=TrainerFn.FITTING)
                like(trainer, call._call_configure_model)(trainer)
        if due["data"] or (due["model"] and sources.train is model):
            sources.built = sources.built_val = None
        sources.model = model
        yield


def resolve_checkpoint(trainer: Trainer, ckpt_path: str | os.PathLike[str]) -> str | None:
    """The file that a `ckpt_path` such as "best" stands for."""
    path = trainer._checkpoint_connector._parse_ckpt_path(TrainerFn.FITTING, os.fspath(ckpt_path), True, True)
    return None if path is None else str(path)


def restore_checkpoint(trainer: Trainer, path: str, weights_only: bool | None) -> dict[str, Any]:
    """Load a checkpoint into the model and the DataModule, and into nothing else."""
    connector = trainer._checkpoint_connector
    with shadowed(connector, _loaded_checkpoint={}, _ckpt_path=None), however_compiled(trainer):
        connector.resume_start(path, **loading_options(trainer, weights_only))
        connector.restore_model()
        connector.restore_datamodule()
        return connector._loaded_checkpoint


def resumed_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint that a starting `fit` has loaded, or an empty one."""
    return trainer._checkpoint_connector._loaded_checkpoint


def model_hyperparameters(model: LightningModule) -> dict[str, Any]:
    """The entries of a checkpoint from which `load_from_checkpoint` builds the model."""
    if not model.hparams:
        return {}
    name = {model.CHECKPOINT_HYPER_PARAMS_NAME: model._hparams_name} if hasattr(model, "_hparams_name") else {}
    return name | {model.CHECKPOINT_HYPER_PARAMS_KEY: dict(model.hparams)}
