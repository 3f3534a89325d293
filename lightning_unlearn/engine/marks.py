"""Digests of what some rows hold. Two data sets of one length may have other rows at the same positions."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.rows import start_worker
from lightning_unlearn.mechanisms.generators import held_generators, reseeded
from lightning_unlearn.mechanisms.seeding import seeded
from lightning_unlearn.store.attributes import ELSEWHERE
from lightning_unlearn.store.objects import leaves
from lightning_unlearn.store.state import digest

Marks = dict[str, list[str | None]]  # for each row, a digest of each field that comes out the same twice

_CLOSED = tuple(kind for kind in ELSEWHERE if kind is not Dataset)
_MOST = 0.75  # of the rows: a field agrees if it does in this many, and tells nothing if this many have one value


def read_marks(dataset: Dataset[Any], rows: dict[str, int], like: Any = None) -> Marks:
    """The marks of these rows, by name and index, or none if they cannot be read, as after a `teardown`.

    If the loader `like` has workers, they are read in one: a data set may open files there that must not be shared.
    """
    settings = {}
    if getattr(like, "num_workers", 0):
        settings = {"num_workers": 1, "worker_init_fn": start_worker(like), "timeout": like.timeout}
        settings["multiprocessing_context"] = like.multiprocessing_context
    try:
        with seeded(0):
            reader = _Reader(dataset, rows, getattr(like, "dataset", None))
            return dict(*DataLoader(reader, None, collate_fn=dict, **settings))
    except Exception:
        return {}


def share_a_field(first: Marks, second: Marks) -> bool | None:
    """Whether some telling field agrees, or `None` if none can tell. Two views of one row may differ in transforms."""
    names = [name for name in first if name in second]
    ours, theirs = (_varied(marks, names) for marks in (first, second))
    if any(_agreeing(one, other) > _MOST * len(names) for one in filter(_tells, ours) for other in theirs):
        return True
    rare_label_agrees = not set(ours).isdisjoint(theirs)
    return False if any(map(_tells, ours)) and any(map(_tells, theirs)) and not rare_label_agrees else None


def singling_out(marks: Marks) -> set[str]:
    """The digests in those fields that, unlike a label, differ from row to row."""
    fields = [column for column in _varied(marks, list(marks)) if len(set(column)) > _MOST * len(marks)]
    return {value for column in fields for value in column if value}


def same_fields(first: Marks, second: Marks) -> bool | None:
    """Whether every field that repeats agrees in every row, or `None` if some row has nothing to compare."""
    rows = [
        [one == other for one, other in zip(fields, second.get(name, ()), strict=False) if one and other]
        for name, fields in first.items()
    ]
    return all(map(all, rows)) and (True if rows and all(rows) else None)


def _varied(marks: Marks, names: list[str]) -> list[tuple[str | None, ...]]:
    """A mask that is the same in all rows, or the row's own index, would agree in any two data sets."""
    own = tuple(_digest(int(name)) if name.isdecimal() else None for name in names)
    fields = zip(*(marks[name] for name in names), strict=False)
    return [column for column in fields if len(set(column)) > 1 and column != own]


def _tells(column: Sequence[str | None]) -> bool:
    return max(Counter(column).values()) <= _MOST * len(column)


def _agreeing(one: Sequence[str | None], other: Sequence[str | None]) -> int:
    return sum(a is not None and a == b for a, b in zip(one, other, strict=True))


@dataclass
class _Reader(Dataset[Any]):
    source: Any
    rows: dict[str, int]
    dataset: Any = field(repr=False)  # the loader's own, where a `worker_init_fn` looks for it

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> list[tuple[str, list[str | None]]]:
        generators = held_generators([self.source], _CLOSED)
        first, second = self._read(generators), self._read(generators)
        return [
            (name, [a if a == b else None for a, b in zip(one, other, strict=False)])
            for name, one, other in zip(self.rows, first, second, strict=True)
        ]

    def _read(self, generators: list[Any]) -> list[list[str | None]]:
        marks = []
        for index in self.rows.values():  # each under one seed, so that a row's marks do not depend on its place
            with reseeded(generators, 0), seeded(0):
                marks.append([_digest(leaf) for leaf in leaves(self.source[index])])
        return marks


def _digest(leaf: Any) -> str | None:
    if isinstance(leaf, Tensor | np.generic) and leaf.ndim == 0:
        leaf = leaf.item()
    if isinstance(leaf, Tensor | str | bytes | int | float):
        return digest(leaf)[:12]
    array = np.asarray(leaf) if hasattr(leaf, "__array_interface__") else None  # also PIL's images
    return None if array is None or array.dtype.hasobject else hashlib.sha256(array.tobytes()).hexdigest()[:12]
