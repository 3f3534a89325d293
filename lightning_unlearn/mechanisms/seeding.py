"""The global random generators, seeded for a while. Stored stages rest on these seeds, so they never change."""

import hashlib
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_CPU = torch.device("cpu")
_PINNED: ContextVar[random.Random | None] = ContextVar("pinned", default=None)


def derive_seed(*context: object) -> int:
    """A 64-bit seed for one purpose."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, context)).encode()).digest()[:8], "little")


def fresh_seed() -> int:
    """A 64-bit seed from the operating system, which depends on nothing that this process has done."""
    pinned = _PINNED.get()
    return secrets.randbits(64) if pinned is None else pinned.getrandbits(64)


@contextmanager
def pinned_seeds(seed: int) -> Iterator[None]:
    """Make `fresh_seed` repeat itself, so that an audit can tell it from the noise, whose keys stay secret."""
    token = _PINNED.set(random.Random(seed))
    try:
        yield
    finally:
        _PINNED.reset(token)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed Python, NumPy and torch, on the host and on `device`, and give the caller's random state back after."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            seed_host(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_host(seed: int) -> None:
    """Seed Python, NumPy and torch on the host, from 64 bits."""
    random.seed(seed)
    # Both are Mersenne Twisters, which would draw the same bits from the same seed.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
