"""Lightning's finders of a learning rate and a batch size, which choose from the rows."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._namespaces import either

RATE, BATCH_SIZE = "LearningRateFinder", "BatchSizeFinder"
_RATE_SETTINGS = ("min_lr", "max_lr", "num_training_steps", "mode", "early_stop_threshold", "update_attr", "attr_name")
# `Tuner` runs a fit of its own, and has taken its callback away by the time of the real one.
_SEEN: WeakKeyDictionary[LightningModule, dict[str, dict[str, Any]]] = WeakKeyDictionary()


def finders_of(trainer: Trainer, model: LightningModule) -> dict[str, dict[str, Any]]:
    """The settings of each kind of finder that is on this Trainer, or has run on this model."""
    found = dict(_SEEN.get(model, {}))
    for callback in callbacks_of(trainer):
        if isinstance(callback, either(LearningRateFinder)):
            found[RATE] = {name: getattr(callback, f"_{name}") for name in _RATE_SETTINGS}
        elif isinstance(callback, either(BatchSizeFinder)):
            found[BATCH_SIZE] = {}
    return found


def note_finders(trainer: Trainer, model: LightningModule) -> None:
    """This Trainer's finders are about to run."""
    _SEEN[model] = finders_of(trainer, model)


def rate_finder(settings: Mapping[str, Any]) -> Callback:
    """A finder that ends its `fit` once it has set the module's rate, as that of `Tuner.lr_find` does."""
    finder = LearningRateFinder(**settings)
    finder._early_exit = True
    return finder
