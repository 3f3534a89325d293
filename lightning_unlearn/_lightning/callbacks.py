"""What Lightning's own callbacks, and the Trainer itself, remember of a model."""

import copy
import math
from collections import deque
from collections.abc import Mapping
from enum import Enum
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch import callbacks as known
from lightning.pytorch.trainer.states import RunningStage

from lightning_unlearn._lightning.fit_loop import drop_loaders
from lightning_unlearn._lightning.loss_scale import reset_loss_scale
from lightning_unlearn._namespaces import PACKAGES, either, from_lightning
from lightning_unlearn.store.attributes import ELSEWHERE
from lightning_unlearn.store.objects import fields_of, is_plain, reachable

# These belong to the user's call of `fit`, and not to training itself.
_ONE_OFF = either(known.BatchSizeFinder, known.LearningRateFinder, known.ModelSummary, known.BasePredictionWriter)
# Their objects hold no figures of a callback's.
_LIBRARIES = tuple(f"{package}." for package in (*PACKAGES, "lightning_unlearn", "fsspec", "rich"))
_DEPTH = 6  # of containers within containers, which may also hold themselves


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """`trainer.callbacks`, which Lightning's annotations leave out."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def is_lightnings(callback: Callback) -> bool:
    """Whether it is one of Lightning's own, whose state is known."""
    return from_lightning(type(callback)) and not isinstance(callback, either(known.LambdaCallback))


def has_stopped(stopper: known.EarlyStopping) -> bool:
    """Whether it ended the fit. Before 2.6, a stop in the first epoch leaves no trace."""
    reason = getattr(stopper, "stopping_reason", None)
    return stopper.stopped_epoch > 0 if reason is None else reason.name != "NOT_STOPPED"


def _unused_state(callback: Callback) -> dict[str, Any]:
    if isinstance(callback, either(known.ModelCheckpoint)):
        paths = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
        return dict.fromkeys(paths, "") | {
            **dict.fromkeys(("current_score", "best_model_score", "_last_time_checked")),
            **{"best_k_models": {}, "kth_value": _worst(callback.mode), "_last_global_step_saved": 0},
        }
    if isinstance(callback, either(known.EarlyStopping)):
        state = {"wait_count": 0, "stopped_epoch": 0, "best_score": _worst(callback.mode)}
        if hasattr(callback, "stopping_reason"):  # since 2.6
            state |= {"stopping_reason": type(callback.stopping_reason).NOT_STOPPED, "stopping_reason_message": None}
        return state
    if isinstance(callback, either("WeightAveraging")):
        return {"_average_model": None, "_latest_update_step": 0, "_latest_update_epoch": -1}
    if isinstance(callback, either(known.StochasticWeightAveraging)):
        return dict.fromkeys(("n_averaged", "_average_model", "_swa_scheduler", "_scheduler_state")) | {
            **{"_initialized": False, "_init_n_averaged": 0, "_latest_update_epoch": -1, "momenta": {}}
        }
    if isinstance(callback, either(known.Timer)):
        return {"_start_time": dict.fromkeys(RunningStage), "_end_time": dict.fromkeys(RunningStage), "_offset": 0}
    return {}


def _worst(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def unknown_state(callback: Callback) -> dict[str, Any]:
    """A callback's attributes, but for those that can be reset."""
    resettable = _unused_state(callback)
    return {name: value for name, value in vars(callback).items() if name not in resettable}


def reset_copy(callback: Callback, trainer: Trainer | None = None) -> Callback:
    """A copy with containers of its own. One of Lightning's is also as if it had never run."""
    return reset_copies([callback], trainer=trainer)[0]


def reset_copies(
    callbacks: list[Callback], earlier: Mapping[int, Callback] | None = None, trainer: Trainer | None = None
) -> list[Callback]:
    """Reset copies that refer to each other wherever the callbacks do, or to their `earlier` selves, by id.

    With a `trainer`, each also gets its own helper objects, but for those that it shares with the model or the data.
    """
    shared = set() if trainer is None or all(map(is_lightnings, callbacks)) else _held_by(trainer)
    twins = {id(callback): copy.copy(callback) for callback in callbacks}
    others: dict[int, Any] = twins | {key: twins[id(later)] for key, later in (earlier or {}).items()}

    def copied(value: Any, depth: int) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in others:
            return MethodType(value.__func__, others[id(value.__self__)])
        if shared and depth < _DEPTH and id(value) not in others and id(value) not in shared and _holds_figures(value):
            others[id(value)] = helper = copy.deepcopy(value) if isinstance(value, torch.Tensor) else copy.copy(value)
            if is_plain(value):
                for name, part in copied(fields_of(value), depth + 1).items():
                    object.__setattr__(helper, name, part)
        if depth >= _DEPTH or not isinstance(value, list | dict | set | deque):
            return others.get(id(value), value)
        duplicate: Any = copy.copy(value)
        if not isinstance(value, set):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                if (new := copied(part, depth + 1)) is not part:
                    duplicate[key] = new
        return duplicate

    for twin in twins.values():
        vars(twin).pop("_find_last_checkpoints", None)
        vars(twin).update(copied(vars(twin), 0) | _unused_state(twin))
    return [twins[id(callback)] for callback in callbacks]


def _held_by(trainer: Trainer) -> set[int]:
    model = trainer.lightning_module
    holders = [*(model.modules() if model else ()), trainer.fit_loop._data_source.instance]
    return set(map(id, reachable(holders, (either(Trainer, Callback),))))


def _holds_figures(value: object) -> bool:
    """Whether a callback may keep a statistic in it. A larger tensor is the model's own, or is refused."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.requires_grad
    if isinstance(value, (*ELSEWHERE, torch.nn.Module, Enum, dict)):
        return False
    return isinstance(value, np.ndarray) or (is_plain(value) and not type(value).__module__.startswith(_LIBRARIES))


def training_copies(
    pristine: list[tuple[Callback, Callback]], root: Path, trainer: Trainer | None = None
) -> list[Callback]:
    """From callbacks and their unused copies to new ones of those that shape a training. They save under `root`."""
    copies = []
    earlier = {id(callback): unused for callback, unused in pristine}
    for number, twin in enumerate(reset_copies([unused for _, unused in pristine], earlier, trainer)):
        if isinstance(twin, either(known.ModelCheckpoint)):
            twin.dirpath = str(root / f"checkpoints-{number}")
        elif isinstance(twin, (_ONE_OFF, either(known.Checkpoint))):
            continue
        copies.append(twin)
    return copies


def forget_old_model(trainer: Trainer, clean: Path) -> None:
    """Drop all that the Trainer holds of the old model, and point "best" and "last" at the clean checkpoint."""
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    reset_loss_scale(trainer.precision_plugin)
    trainer._logger_connector.reset_metrics()
    for loop in (trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop._results.clear()
    drop_loaders(trainer)
    for callback in callbacks_of(trainer):
        if not isinstance(callback, either(known.Timer)):
            vars(callback).update(_unused_state(callback))
        if isinstance(callback, either(known.ModelCheckpoint)):
            callback.best_model_path = callback.last_model_path = str(clean)
            vars(callback)["_find_last_checkpoints"] = partial(_latest, callback)


def _latest(callback: known.ModelCheckpoint, trainer: Trainer) -> set[str]:
    return {callback.last_model_path}  # and not an older last.ckpt on disk
