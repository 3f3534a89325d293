"""A command that does not finish must not look as if it had, or `unlearn && deploy` goes on with the old model.

Lightning answers SIGTERM with a `SystemExit` that has no code, which is status 0, and in some phases not at all.
"""

import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FrameType

from lightning_unlearn.errors import UnlearningError

_lightning_stops: ContextVar[Callable[[], bool]] = ContextVar("lightning_stops", default=lambda: False)


class Stopped(Exception):
    """A signal ended the command. `status` is what a shell reports for that signal."""

    def __init__(self, number: int) -> None:
        cause = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
        super().__init__(f"Stopped by {cause} before it had finished.")
        self.status = 128 + number


@contextmanager
def stoppable() -> Iterator[None]:
    """Stop at SIGTERM or Ctrl-C, and raise `Stopped` whatever the code in between has made of the exception."""
    received: list[int] = []
    others = set(multiprocessing.active_children())

    def stop(number: int, frame: FrameType | None) -> None:
        first = not received
        received.append(number)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        # While a Trainer runs, its handler stands in front of this one, and has told the loop to stop.
        if not (first and signal.getsignal(number) is not stop and _lightning_stops.get()()):
            raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # a background job ignores Ctrl-C
                stack.callback(signal.signal, number, before)
                signal.signal(number, stop)
        try:
            yield
        except BaseException as error:
            if not received:
                raise
            for child in set(multiprocessing.active_children()) - others:  # Python would wait for spawned ranks
                child.kill()
            raise Stopped(received[0]) from error


@contextmanager
def between_batches(applies: Callable[[], bool]) -> Iterator[None]:
    """Leave a first SIGTERM to Lightning's loop, which stops where a checkpoint of the model is whole."""
    token = _lightning_stops.set(applies)
    try:
        yield
    finally:
        _lightning_stops.reset(token)


@contextmanager
def unfinished_exits() -> Iterator[None]:
    """Once the options are parsed, an exit with status 0 can only come from the middle of the work."""
    try:
        yield
    except SystemExit as error:
        if error.code:
            raise
        raise UnlearningError(f"{type(error).__name__} ended it before it had finished.") from error
