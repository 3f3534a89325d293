"""What other Trainers have fitted a module on. Lightning drops the old Trainer before any hook of the new one runs."""

from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning.host import last_trainer
from lightning_unlearn._namespaces import either
from lightning_unlearn.store.checkpoints import Stamp

_DATA: WeakKeyDictionary[LightningModule, list[Any]] = WeakKeyDictionary()


def watch_trainers(kind: type[LightningModule]) -> None:
    """From now on, note the training data of the Trainer that a module of this namespace leaves."""
    original: Any = vars(kind)["trainer"]

    def change(model: LightningModule, trainer: Trainer | None) -> None:
        old = model._trainer
        trained = old is not None and old is last_trainer(model) and old is not trainer and old.global_step
        if trained and old is not None and not vars(old).get("_unlearning_inner") and Stamp.of(model) is None:
            _DATA.setdefault(model, []).append(old.train_dataloader)
        original.fset(model, trainer)

    kind.trainer = original.setter(change)  # type: ignore[method-assign]


def earlier_data(model: LightningModule) -> list[Any]:
    """The training data of this process's earlier fits of the module or of a part, each `None` if it is gone."""
    parts = [part for part in model.modules() if isinstance(part, either(LightningModule))]
    take = _DATA.get if Stamp.of(model) is None else _DATA.pop  # a fit that is refused may be tried again
    return [data for part in parts for data in take(part, [])]
