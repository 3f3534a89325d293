"""A view of every checkpoint that a Trainer writes. Callbacks do not see the weights-only ones."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO


class Watcher:
    """Told of a Trainer's checkpoints. By default it lets everything pass."""

    def loaded(self, checkpoint: dict[str, Any], path: str) -> None:
        """It may change the checkpoint."""

    def saving(self, checkpoint: dict[str, Any], path: str) -> None:
        """Called on rank 0 before the file is written. It may change the checkpoint."""

    def may_remove(self, path: str) -> bool:
        """Whether Lightning may delete this file."""
        return True


class _Watched(CheckpointIO):
    def __init__(self, inner: CheckpointIO, watcher: Watcher) -> None:
        self.inner, self.watcher = inner, watcher

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.watcher.saving(checkpoint, str(path))
        self.inner.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self.inner.load_checkpoint(path, *args, **kwargs)
        self.watcher.loaded(checkpoint, str(path))
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        if self.watcher.may_remove(str(path)):
            self.inner.remove_checkpoint(path)

    def teardown(self) -> None:
        self.inner.teardown()


def watch_checkpoints(trainer: Trainer, watcher: Watcher) -> None:
    """Install a watcher for the rest of the Trainer's life, in place of any earlier one."""
    current = trainer.strategy.checkpoint_io
    trainer.strategy.checkpoint_io = _Watched(current.inner if isinstance(current, _Watched) else current, watcher)
