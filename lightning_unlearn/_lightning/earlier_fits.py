"""What other Trainers have fitted a module on. Lightning drops the old Trainer before any hook of the new one runs."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn.store.checkpoints import Stamp

_DATA: WeakKeyDictionary[LightningModule, list[Any]] = WeakKeyDictionary()


@cache
def watch_trainers() -> None:
    """From now on, note the training data of the Trainer that a module leaves."""
    original: Any = vars(LightningModule)["trainer"]

    def change(model: LightningModule, trainer: Trainer | None) -> None:
        old = model._trainer
        trained = isinstance(old, Trainer) and old is not trainer and old.lightning_module is model and old.global_step
        if trained and old is not None and not vars(old).get("_unlearning_inner") and Stamp.of(model) is None:
            _DATA.setdefault(model, []).append(old.train_dataloader)
        original.fset(model, trainer)

    LightningModule.trainer = original.setter(change)  # type: ignore[method-assign]


def earlier_data(model: LightningModule) -> list[Any]:
    """The training data of this process's earlier fits of the module or of a part, each `None` if it is gone."""
    return [data for part in model.modules() if isinstance(part, LightningModule) for data in _DATA.pop(part, [])]
