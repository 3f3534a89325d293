"""What happens when a scheduler sends a signal.

Lightning's handlers talk to the other ranks, which may be waiting in another collective and so never answer. Those here
never do.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePath
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_unlearn._lightning.shadows import ignore, shadowed

_TERMINATED = 128 + signal.SIGTERM  # Lightning exits with 0, after which a script's caller would go on
_stopped = threading.Event()


def is_requeue_checkpoint(path: object) -> bool:
    """Whether it is what SLURM's requeue signal saves. Every later `fit` or `test` under SLURM loads that unasked."""
    return PurePath(str(path)).match("hpc_ckpt_*.ckpt")


def checkpoint_in_hand(trainer: Trainer) -> dict[str, Any]:
    """A checkpoint of the Trainer's model as it stands, whose loading changes nothing."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
    del checkpoint["loops"]
    return checkpoint


def stop_if_asked() -> None:
    """After SIGTERM the ranks are out of step, so nothing may go on, even if the first exception was swallowed."""
    if _stopped.is_set():
        raise SIGTERMException(_TERMINATED)


@contextmanager
def stopping_at_once(trainer: Trainer) -> Iterator[None]:
    """For work that keeps its own progress: SIGTERM ends it, and the requeue signal requeues without a checkpoint."""
    connector, environment = trainer._signal_connector, trainer._accelerator_connector.cluster_environment
    own = signal.getsignal(signal.SIGTERM)

    def terminate(number: int, frame: FrameType | None) -> None:
        _stopped.set()
        _pass_on(trainer, number)
        if callable(own):
            own(number, frame)
        stop_if_asked()

    def requeue(number: int, frame: FrameType | None) -> None:
        with shadowed(trainer, save_checkpoint=ignore):
            connector._slurm_sigusr_handler_fn(number, frame)  # type: ignore[arg-type]

    with ExitStack() as stack:
        stack.enter_context(shadowed(connector, register_signal_handlers=ignore))
        if threading.current_thread() is threading.main_thread():
            stack.callback(_stopped.clear)
            stack.enter_context(_handling(signal.SIGTERM, terminate))
            number = getattr(environment, "auto_requeue", False) and getattr(environment, "requeue_signal", None)
            if number and not connector._has_already_handler(number):
                stack.enter_context(_handling(number, requeue))
        yield


@contextmanager
def handling_alone(trainer: Trainer) -> Iterator[None]:
    """For Lightning's own loop: each rank does its part of Lightning's handlers, and waits for no other."""
    connector = trainer._signal_connector
    save_and_requeue = connector._slurm_sigusr_handler_fn

    def note(number: int, frame: FrameType | None) -> None:
        if not connector.received_sigterm:
            _pass_on(trainer, number)
        connector.received_sigterm = True

    def requeue(number: int, frame: FrameType) -> None:
        with shadowed(trainer.strategy, barrier=ignore):
            save_and_requeue(number, frame)

    handlers = {"_sigterm_notifier_fn": note, "_slurm_sigusr_handler_fn": requeue}
    with shadowed(connector, **handlers if trainer.world_size > 1 else {}):
        yield


def _pass_on(trainer: Trainer, number: int) -> None:
    """To the ranks that this one started."""
    if trainer.strategy.launcher is not None:
        with suppress(AssertionError):  # a forked rank has its parent's list, of processes that are not its children
            trainer.strategy.launcher.kill(number)


@contextmanager
def _handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    before, owner = signal.getsignal(number), os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() == owner:
            handler(number, frame)
        elif number == signal.SIGTERM:  # a forked helper, which its pool is ending
            os._exit(_TERMINATED)

    signal.signal(number, handle)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)
