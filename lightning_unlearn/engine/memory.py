"""What a Trainer keeps from one call to the next."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_unlearn._lightning.callbacks import callbacks_of, is_lightnings, reset_copy
from lightning_unlearn._lightning.host import Sources
from lightning_unlearn.data.ids import Roots
from lightning_unlearn.engine.method import Method
from lightning_unlearn.store.state import Digests

# By id, since a callback may go on to another Trainer, and need not be hashable.
_UNUSED: dict[int, Callback] = {}


@dataclass
class Memory:
    """The data of the latest fit or request, and each callback beside a copy from before it saw any row.

    `roots` are the data sets of this Trainer's fit or adoption, in which positions surely mean what the ledger's do.
    """

    sources: Sources | None = None
    roots: Roots | None = None
    before_checkpoint: Callable[[], None] | None = None  # during a fit
    on_checkpoint: Callable[[Digests, list[str]], None] | None = None  # likewise, with what it holds
    pristine: list[tuple[Callback, Callback]] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"before_checkpoint": None, "on_checkpoint": None}

    @classmethod
    def held_by(cls, trainer: Trainer) -> "Memory":
        """The Trainer's memory as it stands."""
        memory: Memory = vars(trainer).setdefault("_unlearning_memory", cls())
        return memory

    @classmethod
    def of(cls, trainer: Trainer) -> "Memory":
        """The Trainer's memory, with copies of any callbacks that are new to it."""
        memory = cls.held_by(trainer)
        copies = {id(callback): twin for callback, twin in memory.pristine}  # these also reach a spawned process
        memory.pristine = [
            (callback, copies.get(id(callback)) or _unused(callback, trainer))
            for callback in callbacks_of(trainer)
            if not isinstance(callback, Method)
        ]
        return memory


def _unused(callback: Callback, trainer: Trainer) -> Callback:
    if is_lightnings(callback):  # it can be reset at any time, with its settings of today
        return reset_copy(callback)
    if id(callback) not in _UNUSED:
        _UNUSED[id(callback)] = reset_copy(callback, trainer)
        weakref.finalize(callback, _UNUSED.pop, id(callback))
    return _UNUSED[id(callback)]
