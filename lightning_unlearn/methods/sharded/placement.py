"""Which shard and slice a row belongs to. Stored stages rest on these functions, so their results never change."""

import hashlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.data.ids import Indices, as_ids
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.seeding import derive_seed
from lightning_unlearn.records.idsets import Ids, contains, name_some

Likelihood = Mapping[Any, float] | Callable[[str], float] | None
Hashes = NDArray[np.uint64]


def place(ids: Ids, shards: int, slices: int, seed: int, likelihood: Likelihood = None) -> tuple[Indices, Indices]:
    """Each id's shard and slice, counted from 0, from nothing but that id, its likelihood and the seed.

    An id of likelihood q falls evenly on the last share 1 − q of the slices. Ranking the ids by likelihood would make
    one row's place depend on the others.
    """
    shard = (_hash(ids, derive_seed(seed, "shard")) % np.uint64(shards)).astype(np.int64)
    depth = (_hash(ids, derive_seed(seed, "slice")) >> np.uint64(11)) / 2.0**53
    if likelihood is not None:
        depth += _likelihoods(ids, likelihood) * (1 - depth)
    return shard, (depth * slices).astype(np.int64).clip(max=slices - 1)


class Layout:
    """Rows sorted into shards and slices, in an order that the loader's order has no part in."""

    def __init__(self, rows: Rows, shards: int, slices: int, seed: int, likelihood: Likelihood) -> None:
        shard, slice_ = place(rows.ids, shards, slices, seed, likelihood)
        cells = shard * slices + slice_
        positions = rows.roots.positions(rows.source.dataset)[rows.indices]  # orders the rows that share an id
        self._rows = rows.select(np.lexsort((positions, _hash(rows.ids, derive_seed(seed, "order")), cells)))
        self._starts = np.concatenate([[0], np.bincount(cells, minlength=shards * slices).cumsum()])
        self._slices = slices

    def through(self, shard: int, last: int) -> Rows:
        """The rows of a shard's slices 0 to `last`."""
        return self._cells(shard * self._slices, shard * self._slices + last)

    def count_through(self, shard: int, last: int) -> int:
        """How many rows those are."""
        return int(self._starts[shard * self._slices + last + 1] - self._starts[shard * self._slices])

    def counts(self, shard: int) -> list[int]:
        """How many rows each of a shard's slices has."""
        counts: list[int] = np.diff(self._starts[shard * self._slices : (shard + 1) * self._slices + 1]).tolist()
        return counts

    def digest(self, shard: int, slice_: int) -> str:
        """A digest of one slice's ids, with one entry for each row."""
        cell = shard * self._slices + slice_
        return hashlib.sha256(b"".join(text + b"\0" for text in self._cells(cell, cell).ids.tolist())).hexdigest()

    def _cells(self, first: int, last: int) -> Rows:
        return self._rows.select(np.arange(self._starts[first], self._starts[last + 1]))


def check_likelihood(likelihood: object) -> None:
    """Raise `ValueError` unless this is `None`, a function, or a mapping to numbers from 0 to 1."""
    if isinstance(likelihood, Mapping):
        for name, value in likelihood.items():
            if not _is_likelihood(value):
                raise ValueError(f"`likelihood` must lie between 0 and 1, but got {value!r} for the id {name!r}.")
    elif not (likelihood is None or callable(likelihood)):
        raise ValueError(f"`likelihood` must be a mapping or a function from ids to numbers, not {likelihood!r:.60}.")


def _is_likelihood(value: Any) -> bool:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return isinstance(value, Real) and 0 <= float(value) <= 1


def _likelihoods(ids: Ids, likelihood: Mapping[Any, float] | Callable[[str], float]) -> NDArray[np.float64]:
    if isinstance(likelihood, Mapping):
        listed = as_ids(likelihood)
        order = np.argsort(listed)
        listed, values = listed[order], np.array(list(map(float, likelihood.values())))[order]
        found = contains(listed, ids)
        result = np.zeros(len(ids))
        result[found] = values[np.searchsorted(listed, ids[found])]
        return result
    distinct, inverse = np.unique(ids, return_inverse=True)
    given = [likelihood(text.decode(errors="surrogateescape")) for text in distinct.tolist()]
    if len(wrong := distinct[[not _is_likelihood(value) for value in given]]):
        raise UnlearningError(f"`likelihood` must give a number from 0 to 1, and does not for {name_some(wrong)}.")
    return np.array(list(map(float, given)))[inverse]


def _hash(ids: Ids, seed: int) -> Hashes:
    """SplitMix64's finaliser over an id's 8-byte words. Padding is skipped, since the longest other id sets it."""
    width = -(-ids.itemsize // 8)
    words = ids.astype(f"S{8 * width}").view("<u8").reshape(len(ids), width)
    hashes = np.full(len(ids), seed, np.uint64)
    for word in words.T:
        mixed = hashes ^ word
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        hashes = np.where(word == 0, hashes, mixed)
    return hashes
