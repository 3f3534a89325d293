"""Gaussian noise that nobody can predict without the key, and that every rank can draw alike."""

import hashlib
import json
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import numpy as np
import torch
from randomgen import AESCounter
from torch import Tensor

from lightning_unlearn.errors import check_number
from lightning_unlearn.mechanisms import chacha

KEY_BYTES = 32
# Values per stream. These are constants so that the bits do not depend on how many threads share the streams.
HOST_STREAM = 1 << 17
DEVICE_STREAM = 1 << 21


def new_key(seed: int | None = None, *context: int | str) -> bytes:
    """A secret key from the operating system or, for tests, a key that follows from `seed` and `context`."""
    if seed is None:
        return secrets.token_bytes(KEY_BYTES)
    parts = [part if isinstance(part, str) else int(part) for part in (seed, *context)]
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=KEY_BYTES).digest()


def describe_generator(device: torch.device | str) -> str:
    """Name the source of the noise for tensors on `device`, for a certificate."""
    if _draws_on_device(torch.device(device)):
        return "ChaCha20 on the device, through the float64 inverse normal CDF"
    return "AES-128 in counter mode on the host, through NumPy's float64 ziggurat sampler"


class GaussianNoise:
    """Adds independent Gaussian noise to tensors.

    Two instances with one key, given the same shapes in the same calls, add the same bits. Use a key for one run
    only. No global random state is read or changed.
    """

    def __init__(self, key: bytes) -> None:
        if not isinstance(key, bytes) or len(key) != KEY_BYTES:
            raise ValueError(f"`key` must be {KEY_BYTES} bytes. Make one with `new_key()`.")
        self._keyed_hash = hashlib.blake2b(key=key, digest_size=KEY_BYTES)
        self._streams = 0

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "GaussianNoise cannot be pickled or copied: that would store its secret key, or repeat its noise. "
            "Build it in the process that uses it."
        )

    def add_(self, tensors: Sequence[Tensor], std: float) -> None:
        """Add fresh N(0, `std`²) noise to every value, in float64, and round the sum once."""
        std = check_number("std", std, allow_zero=True)
        for tensor in tensors:
            if tensor.dtype not in (torch.float32, torch.float64):
                raise ValueError(
                    f"Noise needs float32 or float64 tensors, but got {tensor.dtype}: it would round away."
                )
        targets = [tensor.detach() for tensor in tensors]
        # The streams run along the logical order of the values, whatever the layout in memory.
        dense = [(target if _draws_on_device(target.device) else target.cpu()).contiguous() for target in targets]
        self._add_on_host([values for values in dense if not _draws_on_device(values.device)], std)
        self._add_on_device([values for values in dense if _draws_on_device(values.device)], std)
        for target, values in zip(targets, dense, strict=True):
            if values is not target:
                target.copy_(values)

    def _add_on_host(self, tensors: Sequence[Tensor], std: float) -> None:
        def add(pieces: list[Tensor], key: bytes) -> None:  # NumPy only: it frees the GIL and starts no threads
            generator = np.random.Generator(AESCounter(key=int.from_bytes(key[:16], "little")))
            for piece in pieces:
                values = piece.numpy()
                np.add(values, generator.normal(0.0, std, values.size), out=values, casting="same_kind")

        streams = list(runs(tensors, HOST_STREAM))
        keys = [self._next_key() for _ in streams]
        threads = min(torch.get_num_threads(), len(streams))
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(add, streams, keys))
        else:
            list(map(add, streams, keys))
        torch.autograd.graph.increment_version(tensors)  # autograd cannot see a write through NumPy

    def _add_on_device(self, tensors: Sequence[Tensor], std: float) -> None:
        for pieces in runs(tensors, DEVICE_STREAM):
            sizes = [piece.numel() for piece in pieces]
            draws = chacha.standard_normal(self._next_key(), sum(sizes), pieces[0].device)
            for piece, part in zip(pieces, draws.split(sizes), strict=True):
                piece.add_(part, alpha=std)

    def _next_key(self) -> bytes:
        """Each stream has a key of its own, so no two calls, layers or threads share any noise."""
        digest = self._keyed_hash.copy()
        digest.update(self._streams.to_bytes(16, "little"))
        self._streams += 1
        return digest.digest()


def runs(tensors: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Cut contiguous tensors, laid end to end, into runs of flat views: at most `size` values, on one device."""
    run: list[Tensor] = []
    room = size
    for tensor in tensors:
        rest = tensor.view(-1)
        while rest.numel():
            if run and (room == 0 or rest.device != run[0].device):
                yield run
                run, room = [], size
            run.append(rest[:room])
            rest = rest[room:]
            room -= run[-1].numel()
    if run:
        yield run


def _draws_on_device(device: torch.device) -> bool:
    """Other accelerators take their noise from the host, since some, such as Apple's, have no float64."""
    return device.type == "cuda"
