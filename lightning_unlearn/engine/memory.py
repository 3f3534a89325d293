"""What a Trainer keeps from one call to the next."""

from dataclasses import dataclass, field

from lightning.pytorch import Callback, Trainer

from lightning_unlearn._lightning.callbacks import callbacks_of, reset_copy
from lightning_unlearn._lightning.host import Sources
from lightning_unlearn.engine.method import Method


@dataclass
class Memory:
    """The data of the latest fit or request, and each callback beside a copy from before it saw any row."""

    sources: Sources | None = None
    pristine: list[tuple[Callback, Callback]] = field(default_factory=list)

    @classmethod
    def of(cls, trainer: Trainer) -> "Memory":
        """The Trainer's memory, with copies of any callbacks that are new to it."""
        memory: Memory = vars(trainer).setdefault("_unlearning_memory", cls())
        copies = {id(callback): twin for callback, twin in memory.pristine}
        memory.pristine = [
            (callback, copies.get(id(callback)) or reset_copy(callback))
            for callback in callbacks_of(trainer)
            if not isinstance(callback, Method)
        ]
        return memory
