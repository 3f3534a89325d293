"""Digests of what rows hold, which no augmentation changes."""

import hashlib
import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.mechanisms.seeding import derive_seed, seed_host
from lightning_unlearn.methods.sharded.batches import Reader, read_through
from lightning_unlearn.store.objects import DEPTH, is_plain

_CHUNK = 256
_PROBED = 32
_Row = tuple[int, bytes, int]  # its index, its id, and how many rows with that id come before it


@dataclass(frozen=True)
class Contents:
    """Some rows as they were read.

    Attributes:
        digests: Of each row's id and values, in 64 bits.
        whole: False if some part of a row is never the same twice, and so was left out.
    """

    digests: NDArray[np.int64]
    whole: bool

    def among(self, recorded: Tensor, count: int | None = None) -> bool:
        """Whether the first `count` rows are all in a stage's record, unchanged."""
        return bool(np.isin(self.digests[:count], recorded.numpy()).all())


def read_contents(rows: Rows) -> Contents:
    """Read each row once, under a seed that depends on its id alone. Rows with one id must lie together."""
    places = np.arange(len(rows))
    first = np.maximum.accumulate(places * np.concatenate([[False], rows.ids[1:] != rows.ids[:-1]]))
    listed = list(zip(rows.indices.tolist(), rows.ids.tolist(), (places - first).tolist(), strict=True))
    chunks = [listed[start : start + _CHUNK] for start in range(0, len(listed), _CHUNK)]
    results = read_through(_Digester(rows, listed[:_PROBED]), rows, chunks)
    digests = np.frombuffer(b"".join(part for part, _ in results), "<i8")
    return Contents(digests.copy(), all(whole for _, whole in results))


class _Digester(Reader):
    """Serves the digests of a chunk of rows, in a worker if the loader has any."""

    def __init__(self, rows: Rows, probed: list[_Row]) -> None:
        super().__init__(rows)
        self._probed = probed
        self._copies = min(rows.batch_size or 1, 2)  # a collation may mix rows, but gets no other row here
        self._unsteady: set[str] | None = None
        self._draws = False

    def __getitem__(self, chunk: Any) -> tuple[bytes, bool]:
        if self._unsteady is None:
            self._unsteady = self._probe()
            if self.made_generators():
                self._unsteady = self._probe()
            self._draws = bool(self.generators)
        if not self._draws:  # seeding takes longer than reading a row from memory, so first see whether any draws
            seed_host(0)
            digests, draws = self._digests(chunk), _next_draws()
            seed_host(0)
            self._draws = draws != _next_draws()
        return self._digests(chunk) if self._draws else digests, not self._unsteady

    def _probe(self) -> set[str]:
        unsteady = set()
        for row in self._probed:
            first, second = (dict(self._read(row, seeded=True)) for _ in range(2))
            unsteady |= {path for path in first | second if first.get(path) != second.get(path)}
        return unsteady

    def _digests(self, chunk: list[_Row]) -> bytes:
        digests = []
        for row in chunk:
            hasher = hashlib.sha256(b"%s\0%d" % row[1:])
            for path, content in self._read(row, self._draws):
                if path not in (self._unsteady or ()):
                    hasher.update(b"\0%s\0%d\0" % (path.encode(errors="replace"), len(content)))
                    hasher.update(content)
            digests.append(hasher.digest()[:8])
        return b"".join(digests)

    def _read(self, row: _Row, seeded: bool) -> Iterator[tuple[str, bytes]]:
        if seeded:
            self.seed(derive_seed("row", row[1]))
        (item,) = self.items([row[0]])
        if self.collate not in (default_collate, default_convert):
            with suppress(Exception):  # it may insist on a whole batch
                item = self.collate([item] * self._copies if self.batched else item)
        return _parts(item, "", 0)


def _next_draws() -> tuple[float, ...]:
    # A normal draw may come from a spare one that the generator keeps, without advancing it.
    normal = random.gauss(), np.random.standard_normal()
    return *normal, random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


def _parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, bytes]]:
    if isinstance(value, Tensor):
        dense = value.detach().to_dense() if value.is_sparse or value.requires_grad else value
        array = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)
        yield path, f"{value.dtype}{array.shape}".encode() + array.tobytes()
    elif isinstance(value, int | float | str | bytes | None):
        yield path, repr(value).encode()
    elif isinstance(value, list | tuple | Mapping) and depth < DEPTH:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(part, f"{path}.{key}", depth + 1)
    elif hasattr(type(value), "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        yield path, f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif is_plain(value) and depth < DEPTH:
        yield from _parts(vars(value), path, depth + 1)
    else:
        try:
            yield path, pickle.dumps(value, 5)
        except (pickle.PicklingError, TypeError, AttributeError):
            yield path, random.SystemRandom().randbytes(8)  # never the same, so that it counts as not read
