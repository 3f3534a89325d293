"""Watches a request's training for ways by which the old model could come back."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_unlearn._lightning.checkpoint_io import Watcher
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.scrub import held_optimizers
from lightning_unlearn.engine.stamping import record_checkpoint
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.state import Digests, digest_each

OLD_OPTIMIZER = (
    "`configure_optimizers` returned the optimizer that trained the old model, whose state carries the forgotten rows. "
    "Have it build a new one on each call."
)


class Guard(Callback, Watcher):
    """Fails the run if a hook swaps in other weights before or after training, or an old optimizer comes back."""

    def __init__(self, run: Run) -> None:
        self.model, self.lineage = run.model, run.lineage
        self.used = [o for o in (*run.trainer.optimizers, *held_optimizers(run.model)) if o.state]
        self.start = self._parameters()
        self.ends: list[dict[str, str]] = []  # the weights that this training itself produced
        self.stepped: dict[str, str] = {}  # those that the latest epoch's last step left
        self._resumed = False
        self._outdone: list[Path] = []

    def resume(self, ends: list[dict[str, str]]) -> None:
        """The training goes on from an earlier attempt's, whose optimizers passed this guard."""
        self.ends, self._resumed = ends, True

    def _parameters(self) -> dict[str, str]:
        return digest_each(dict(self.model.named_parameters(remove_duplicate=False)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(o in self.used or (_has_stepped(o) and not self._resumed) for o in trainer.optimizers):
            raise UnlearningError(OLD_OPTIMIZER)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.check_start()

    def check_start(self) -> None:
        """Once, after the hooks that begin a training."""
        if self.start and self._parameters() != self.start:
            raise _swapped("before its first step", "`on_fit_start` or `on_train_start`")
        self.start = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps:
            self.stepped = self._parameters()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ends.append(self._parameters())

    def saving(self, checkpoint: dict[str, Any], path: str) -> None:
        self.ends.append(digest_each(checkpoint["state_dict"]))
        record_checkpoint(self.lineage, path, {})  # one that a hook saves elsewhere is a leftover of the next request

    def may_remove(self, path: str) -> bool:
        """Not yet: the progress that is kept may name it as the best."""
        owned = self.lineage.owns(Path(path))
        self._outdone += [Path(path)] * owned
        return not owned

    def remove_checkpoints(self, trainer: Trainer) -> None:
        """Those that were outdone, unless one has been written again since."""
        named = [vars(callback) for callback in trainer.checkpoint_callbacks]
        used = {Path(p) for own in named for p in (*own.get("best_k_models", ()), *_paths(own))}
        while self._outdone:
            if (path := self._outdone.pop()) not in used:
                path.unlink(missing_ok=True)

    def check_end(self) -> None:
        """On rank 0, once the inner `fit` has returned."""
        if self.start:
            raise UnlearningError("The training took no step. Check the Trainer's limits, and that batches are left.")
        final = self._parameters()
        # A callback may put in other weights, as averaging does, but none that the ledger knows from before.
        old = final != self.stepped and self.lineage.ledger.requests_behind(Digests.of(self.model).weights) is not None
        if old or not any(final.items() <= end.items() for end in self.ends):
            raise _swapped("after its last step", "`on_train_end` or `on_fit_end`")


def _paths(attributes: dict[str, Any]) -> list[str]:
    return [attributes.get(name) or "" for name in ("best_model_path", "last_model_path")]


def _has_stepped(optimizer: Optimizer) -> bool:
    return any(state.get("step", 0) > 0 or "momentum_buffer" in state for state in optimizer.state.values())


def _swapped(when: str, hooks: str) -> UnlearningError:
    return UnlearningError(
        f"The weights were replaced {when}, perhaps by the old model's, so no certificate is issued. Look for a "
        f"checkpoint being loaded in {hooks}, and skip that while unlearning."
    )
