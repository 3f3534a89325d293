"""What Lightning's own callbacks, and the Trainer itself, remember of a model."""

import copy
import math
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch import callbacks as known
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.trainer.states import RunningStage

from lightning_unlearn._lightning.fit_loop import drop_loaders

# These belong to the user's call of `fit`, and not to training itself.
_ONE_OFF = (known.BatchSizeFinder, known.LearningRateFinder, known.ModelSummary, known.BasePredictionWriter)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """`trainer.callbacks`, which Lightning's annotations leave out."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def _unused_state(callback: Callback) -> dict[str, Any]:
    if isinstance(callback, known.ModelCheckpoint):
        paths = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
        return dict.fromkeys(paths, "") | {
            **dict.fromkeys(("current_score", "best_model_score", "_last_time_checked")),
            **{"best_k_models": {}, "kth_value": _worst(callback.mode), "_last_global_step_saved": 0},
        }
    if isinstance(callback, known.EarlyStopping):
        reason = {"stopping_reason": EarlyStoppingReason.NOT_STOPPED, "stopping_reason_message": None}
        return {"wait_count": 0, "stopped_epoch": 0, "best_score": _worst(callback.mode), **reason}
    if isinstance(callback, known.WeightAveraging):
        return {"_average_model": None, "_latest_update_step": 0, "_latest_update_epoch": -1}
    if isinstance(callback, known.StochasticWeightAveraging):
        return dict.fromkeys(("n_averaged", "_average_model", "_swa_scheduler", "_scheduler_state")) | {
            **{"_initialized": False, "_init_n_averaged": 0, "_latest_update_epoch": -1, "momenta": {}}
        }
    if isinstance(callback, known.Timer):
        return {"_start_time": dict.fromkeys(RunningStage), "_end_time": dict.fromkeys(RunningStage), "_offset": 0}
    return {}


def _worst(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def unknown_state(callback: Callback) -> dict[str, Any]:
    """A callback's attributes, but for those that can be reset."""
    resettable = _unused_state(callback)
    return {name: value for name, value in vars(callback).items() if name not in resettable}


def reset_copy(callback: Callback) -> Callback:
    """A copy with containers of its own. One of Lightning's is also as if it had never run."""
    twin = copy.copy(callback)
    for name, value in vars(twin).items():
        if isinstance(value, list | dict | set | deque):
            vars(twin)[name] = copy.copy(value)
    vars(twin).update(_unused_state(twin))
    vars(twin).pop("_find_last_checkpoints", None)
    return twin


def training_copies(callbacks: list[Callback], root: Path) -> list[Callback]:
    """Reset copies of those callbacks that shape a training. Their checkpoints go under `root`."""
    copies = []
    for number, callback in enumerate(callbacks):
        if isinstance(callback, known.ModelCheckpoint) or not isinstance(callback, (*_ONE_OFF, known.Checkpoint)):
            copies.append(twin := reset_copy(callback))
            if isinstance(twin, known.ModelCheckpoint):
                twin.dirpath = str(root / f"checkpoints-{number}")
    return copies


def forget_old_model(trainer: Trainer, clean: Path) -> None:
    """Drop all that the Trainer holds of the old model, and point "best" and "last" at the clean checkpoint."""
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    trainer._logger_connector.reset_metrics()
    for loop in (trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop._results.clear()
    drop_loaders(trainer)
    for callback in callbacks_of(trainer):
        if not isinstance(callback, known.Timer):
            vars(callback).update(_unused_state(callback))
        if isinstance(callback, known.ModelCheckpoint):
            callback.best_model_path = callback.last_model_path = str(clean)
            vars(callback)["_find_last_checkpoints"] = partial(_latest, callback)


def _latest(callback: known.ModelCheckpoint, trainer: Trainer) -> set[str]:
    return {callback.last_model_path}  # and not an older last.ckpt on disk
