"""What Lightning does when a scheduler sends a signal."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException


def is_requeue_checkpoint(path: object) -> bool:
    """Whether it is what SLURM's requeue signal saves. Every later `fit` or `test` under SLURM loads that unasked."""
    return PurePath(str(path)).match("hpc_ckpt_*.ckpt")


def checkpoint_in_hand(trainer: Trainer) -> dict[str, Any]:
    """A checkpoint of the Trainer's model as it stands, whose loading changes nothing."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
    del checkpoint["loops"]
    return checkpoint


@contextmanager
def failing_on_sigterm() -> Iterator[None]:
    """Lightning turns SIGTERM into an exit with status 0, after which a script's caller would go on."""
    try:
        yield
    except SIGTERMException as stop:
        stop.code = 128 + signal.SIGTERM
        raise
