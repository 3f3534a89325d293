"""What a function that a stored file names can know of the `torch.load` that calls it."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_LOAD = inspect.unwrap(torch.serialization.load).__code__
LACKING: ContextVar[dict[str, str] | None] = ContextVar("lacking", default=None)


@dataclass(frozen=True)
class Call:
    """Is saved as a call, and loads as its result. Files name the function, so it is never moved or renamed."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def file_in_load() -> Path | None:
    """The file that is being loaded, if it has a name."""
    file = _arguments().get("f")
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return Path(name) if isinstance(name, str | os.PathLike) else None


def may_unpickle() -> bool:
    """Whether the caller of `torch.load` lets this file run code."""
    return _arguments().get("weights_only") is False


@contextmanager
def without_frozen_files() -> Iterator[dict[str, str]]:
    """Let a checkpoint load that was taken away from its frozen weights. This gives their digests, by name."""
    lacking: dict[str, str] = {}
    token = LACKING.set(lacking)
    try:
        yield lacking
    finally:
        LACKING.reset(token)


def _arguments() -> dict[str, Any]:
    frame = inspect.currentframe()  # pickle tells a function nothing of its reader
    while frame is not None and frame.f_code is not _LOAD:
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)
