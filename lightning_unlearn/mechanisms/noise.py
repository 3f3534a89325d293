"""Gaussian noise that nobody can predict without the key, and that every rank can draw alike."""

import hashlib
import json
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn.errors import check_number
from lightning_unlearn.mechanisms import chacha
from lightning_unlearn.mechanisms.clipping import working_device
from lightning_unlearn.mechanisms.ziggurat import Ziggurat

KEY_BYTES = 32
# Values per stream. These are constants so that the bits do not depend on how many threads share the streams.
HOST_STREAM = 1 << 17
DEVICE_STREAM = 1 << 21
_BATCH = 1 << 23

_Pair = tuple[Tensor, Tensor | None]  # flat values, and the direction in which they move


def new_key(seed: int | None = None, *context: int | str) -> bytes:
    """A secret key from the operating system or, for tests, a key that follows from `seed` and `context`."""
    if seed is None:
        return secrets.token_bytes(KEY_BYTES)
    parts = [part if isinstance(part, str) else int(part) for part in (seed, *context)]
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=KEY_BYTES).digest()


def describe_generator(device: torch.device | str) -> str:
    """Name the source of the noise for tensors on `device`, for a certificate."""
    if torch.device(device).type == "cuda":
        return "ChaCha20 on the device, through the float64 inverse normal CDF"
    return "AES-256 in counter mode on the host, through a float64 ziggurat sampler"


class GaussianNoise:
    """Adds independent Gaussian noise to tensors.

    Two instances with one key, given the same shapes in the same calls, add the same bits. Use a key for one run
    only. No global random state is read or changed.
    """

    def __init__(self, key: bytes) -> None:
        if not isinstance(key, bytes) or len(key) != KEY_BYTES:
            raise ValueError(f"`key` must be {KEY_BYTES} bytes. Make one with `new_key()`.")
        self._keyed_hash = hashlib.blake2b(key=key, digest_size=KEY_BYTES)
        self._keys_used = 0

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "GaussianNoise cannot be pickled or copied: that would store its secret key, or repeat its noise. "
            "Build it in the process that uses it."
        )

    def add_(self, tensors: Sequence[Tensor], std: float) -> None:
        """Add fresh N(0, `std`²) noise to every value, in float64, and round the sum once."""
        self.step_(tensors, std, keep=1.0, directions=[None] * len(tensors), rate=torch.zeros(()))

    def step_(
        self, tensors: Sequence[Tensor], std: float, *, keep: float, directions: Sequence[Tensor | None], rate: Tensor
    ) -> None:
        """Set each tensor to `keep` · tensor + `rate` · direction + noise, in float64, and round the sum once.

        A direction has its tensor's shape, or is None for zero. If the scalar `rate` is 0, directions may hold NaN.
        """
        std = check_number("std", std, allow_zero=True)
        for tensor in tensors:
            if tensor.dtype not in (torch.float32, torch.float64):
                raise ValueError(f"Noise needs float32 or float64 tensors, not {tensor.dtype}: it would round away.")
        for batch in _batches(tensors):
            targets = [tensors[index].detach() for index in batch]
            # The streams run along the logical order of the values, whatever the layout in memory.
            values = [target.to(working_device(target.device)).contiguous() for target in targets]
            pairs = [_flat_pair(value, directions[index]) for value, index in zip(values, batch, strict=True)]
            if values[0].is_cuda:
                # A host scalar stays put: kernels take it as an argument, and copying it would wait for the device.
                self._step_on_device(pairs, std, keep, rate.to(values[0].device) if rate.is_cuda else rate)
            else:
                self._step_on_host(pairs, std, keep, float(rate))
            for target, value in zip(targets, values, strict=True):
                if value is not target:
                    target.copy_(value)

    def _step_on_host(self, pairs: Sequence[_Pair], std: float, keep: float, rate: float) -> None:
        streams = [(self._next_key(), stream) for stream in _streams(pairs, HOST_STREAM)]
        capacity = min(HOST_STREAM, sum(values.numel() for values, _ in pairs))
        threads = min(torch.get_num_threads(), len(streams))

        def work(thread: int) -> None:  # in NumPy, which frees the GIL and starts no threads of its own
            sampler = Ziggurat(std, capacity)
            for key, stream in streams[thread::threads]:
                rest = sampler.draw(key, sum(values.numel() for values, _ in stream))
                for values, direction in stream:
                    total, rest = rest[: values.numel()], rest[values.numel() :]
                    term, scratch = values.numpy(), sampler.scratch[: total.size]
                    if direction is not None and rate != 0:
                        total += np.multiply(direction.numpy(), rate, dtype=np.float64, out=scratch)
                    if keep != 1:
                        term = np.multiply(term, keep, dtype=np.float64, out=scratch)
                    np.add(total, term, out=values.numpy(), casting="same_kind")

        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, range(threads)))
        elif streams:
            work(0)
        torch.autograd.graph.increment_version([values for values, _ in pairs])  # autograd cannot see NumPy's writes

    def _step_on_device(self, pairs: Sequence[_Pair], std: float, keep: float, rate: Tensor) -> None:
        for stream in _streams(pairs, DEVICE_STREAM):
            sizes = [values.numel() for values, _ in stream]
            noise = chacha.standard_normal(self._next_key(), sum(sizes), pairs[0][0].device).mul_(std)
            for (values, direction), total in zip(stream, noise.split(sizes), strict=True):
                if direction is not None:
                    total += (direction.double() * rate).nan_to_num_(0.0, 0.0, 0.0)
                values.copy_(total.add_(values, alpha=keep))

    def _next_key(self) -> bytes:
        """Each stream has a key of its own, so no two calls, layers or threads share any noise."""
        digest = self._keyed_hash.copy()
        digest.update(self._keys_used.to_bytes(16, "little"))
        self._keys_used += 1
        return digest.digest()


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Group neighbours on one device. Tensors in need of a dense copy then get it a batch at a time."""
    batch: list[int] = []
    size = 0
    for index, tensor in enumerate(tensors):
        if batch and (size + tensor.numel() > _BATCH or tensor.device != tensors[index - 1].device):
            yield batch
            batch, size = [], 0
        batch.append(index)
        size += tensor.numel()
    if batch:
        yield batch


def _flat_pair(values: Tensor, direction: Tensor | None) -> _Pair:
    if direction is not None:
        direction = direction.detach().to_dense().to(values.device)
        direction = direction.to(torch.promote_types(direction.dtype, torch.float32)).reshape(values.numel())
    return values.view(-1), direction


def _streams(pairs: Sequence[_Pair], size: int) -> Iterator[list[_Pair]]:
    """Lay the pairs end to end, and cut them into runs of `size` values."""
    stream: list[_Pair] = []
    room = size
    for values, direction in pairs:
        start = 0
        while start < values.numel():
            stop = min(start + room, values.numel())
            stream.append((values[start:stop], None if direction is None else direction[start:stop]))
            room, start = room - (stop - start), stop
            if room == 0:
                yield stream
                stream, room = [], size
    if stream:
        yield stream
