"""Stamps on the checkpoints that the user's Trainer writes, and the ledger's list of them."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.checkpoint_io import Watcher
from lightning_unlearn._lightning.signals import checkpoint_in_hand, is_requeue_checkpoint
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.files import local_path
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import STAMP, Stamp, check_intact, lineage_of
from lightning_unlearn.store.state import Digests, combine, digest_each


@dataclass
class Stamper(Watcher):
    """Watches one Trainer's checkpoints."""

    trainer: Trainer

    def loaded(self, checkpoint: dict[str, Any], path: str) -> None:
        """Follow a clean checkpoint to its lineage's folder, wherever that has been moved, and warn of an old one."""
        lineage = Lineage(Path(path).parent)
        if lineage.owns(Path(path)) and lineage.ledger.exists():
            check_intact(Path(path))  # Lightning reads it unchecked
            if STAMP in checkpoint:
                checkpoint[STAMP]["folder"] = str(lineage.folder)
        if self.trainer.state.fn == TrainerFn.FITTING:  # a fit refuses an old one, and a request mends it
            return
        stamp, held = Stamp.of(checkpoint), Stamp.of(self.trainer.lightning_module)
        newer = held is not None and held.requests > (stamp.requests if stamp else 0)
        newer &= held is not None and (held.lineage == stamp.lineage if stamp else is_requeue_checkpoint(path))
        if newer and is_requeue_checkpoint(path):
            rank_zero_warn(
                f"Under SLURM, Lightning loads {path} unasked. It is from before a request, and was skipped."
            )
            checkpoint.clear()
            checkpoint.update(checkpoint_in_hand(self.trainer), **{STAMP: held and held.as_dict()})
        elif newer or self._overtaken(checkpoint, path):
            if is_requeue_checkpoint(path):
                raise UnlearningError(
                    f"Under SLURM, Lightning loads {path} unasked, and it is from before a request. Delete it, or "
                    "pass the clean checkpoint as `ckpt_path`."
                )
            rank_zero_warn("This checkpoint is from before a request. The model carries the forgotten rows again.")

    def _overtaken(self, checkpoint: dict[str, Any], path: str) -> bool:
        """Whether a later request has a certificate. The folder may have moved, and an adopted model has no stamp."""
        stamp = Stamp.of(checkpoint)
        folders = [Path(stamp.folder)] if stamp else []
        if is_requeue_checkpoint(path):
            if digest_each(checkpoint["state_dict"]) == digest_each(self.trainer.lightning_module.state_dict()):
                return False
            folders += filter(None, (getattr(c, "given_dirpath", None) for c in callbacks_of(self.trainer)))
        return any(Lineage(folder).has_request_after(stamp.requests if stamp else 0) for folder in folders)

    def saving(self, checkpoint: dict[str, Any], path: str) -> None:
        """Stamp the checkpoint, and record it before it exists, so that no kill can hide it from `leftovers`."""
        model = self.trainer.lightning_module
        stamp = Stamp.of(model)
        if stamp is None or "pytorch-lightning_version" not in checkpoint:  # the spawn launcher saves bare weights
            return
        if note := Memory.held_by(self.trainer).before_checkpoint:
            note()
        held = digest_each(checkpoint["state_dict"])
        digests = Digests.of(model, known=held)
        lineage = Lineage(Path(stamp.folder))
        if lineage.ledger.exists():
            behind = lineage.ledger.requests_behind(digests.weights)
            stamp = stamp if behind is None else replace(stamp, requests=behind)
            weights = [digests.weights]
            if "current_model_state" in checkpoint:  # weight averaging saves two models
                weights.append(combine(digest_each(checkpoint["current_model_state"])))
            record_checkpoint(lineage, path, dict.fromkeys(weights, stamp.requests))
            if mark := Memory.held_by(self.trainer).on_checkpoint:
                mark(digests, weights)
        stamp.mark(checkpoint, digests)

    def may_remove(self, path: str) -> bool:
        """ModelCheckpoint takes the clean checkpoint for its own last one, and would delete it."""
        stamp = Stamp.of(self.trainer.lightning_module)
        return stamp is None or not Lineage(Path(stamp.folder)).owns(Path(path))


def record_checkpoint(lineage: Lineage, path: str, weights: dict[str, int]) -> None:
    """Enter one of the user's checkpoints in the ledger."""
    if (file := local_path(path)) is None:
        lineage.ledger.record_checkpoint(path, path, weights)
    elif not lineage.owns(file):
        lineage.ledger.record_checkpoint(str(file.absolute()), relative_to(lineage, file), weights)


def relative_to(lineage: Lineage, path: Path) -> str:
    """A path as certificates give it. A link is named itself, and not by its target."""
    path = path.parent.resolve() / path.name
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = Path(os.path.relpath(path, lineage.folder.resolve()))
    return path.as_posix()


def old_checkpoints(run: Run) -> dict[str, bool]:
    """The user's known checkpoints of this model, by relative path, and whether each bears this lineage's stamp."""
    lineage, found, paths = run.lineage, {}, []
    for place, relative in lineage.ledger.checkpoints():
        if "://" in place:
            found[place] = False
        else:
            paths += [Path(place), lineage.folder / relative]
    folders = {path.parent for path in paths}
    folders |= {
        Path(c.dirpath) for c in callbacks_of(run.trainer) if isinstance(c, either(ModelCheckpoint)) and c.dirpath
    }
    neighbours = {path for folder in folders for path in folder.glob("*.ckpt")}
    neighbours |= {*Path(run.trainer.default_root_dir).glob("hpc_ckpt_*.ckpt")}
    for path in sorted({*paths, *neighbours}):
        if path.is_file() and not lineage.owns(path):
            owner = lineage_of(path)
            # An adopted model's checkpoints have no stamp, so all that lie beside a known one are listed.
            if owner == run.history.facts.lineage or (owner is None and (path in paths or run.history.facts.adopted)):
                found[relative_to(lineage, path)] = owner is not None
    return found
