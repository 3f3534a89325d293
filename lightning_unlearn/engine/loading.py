"""The model that a call is about, with any checkpoint loaded into it."""

import os
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning import host
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import Stamp, check_intact
from lightning_unlearn.store.state import Digests, named_tensors


@dataclass(frozen=True)
class Loaded:
    """`weights` are the digests by which the ledger may know the model: as it came, and in the Trainer's precision."""

    stamp: Stamp | None
    digests: Digests
    weights: list[str]
    checkpoint: str | None


def load_model(
    trainer: Trainer, model: LightningModule, ckpt_path: str | os.PathLike[str] | None, weights_only: bool | None
) -> Loaded:
    """Load the checkpoint, if one is named, and cast the model as a `fit` would."""
    stamp, checkpoint = Stamp.of(model), None
    if ckpt_path is not None:
        checkpoint = host.resolve_checkpoint(trainer, ckpt_path)
        if checkpoint is None:
            raise UnlearningError(f"There is no checkpoint for `ckpt_path={ckpt_path!r}`. Give its path.")
        path = Path(checkpoint)
        if Lineage(path.parent).owns(path) and path.is_file():  # Lightning would read a clean one unchecked
            check_intact(path)
        stamp = Stamp.of(host.restore_checkpoint(trainer, checkpoint, weights_only))
    digests = Digests.of(model)
    weights = [digests.weights]
    if host.casts(trainer):
        types = [tensor.dtype for tensor in named_tensors(model).values()]
        trainer.precision_plugin.convert_module(model)
        if types != [tensor.dtype for tensor in named_tensors(model).values()]:
            digests = Digests.of(model)
            weights.append(digests.weights)
    return Loaded(stamp, digests, weights, checkpoint)
