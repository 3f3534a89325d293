"""Batches in which a row's random augmentation comes from a seed of its own, whichever rows are read with it."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import Indices
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.mechanisms.seeding import derive_seed, seed_host
from lightning_unlearn.methods.heads.collating import order_checked
from lightning_unlearn.records.idsets import Counts, Ids

_WORKER_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")


@dataclass(frozen=True)
class Order:
    """Some rows to read. `turns[i]` counts the earlier rows of the id `ids[i]`. `alone` collates each on its own."""

    indices: Indices
    ids: Ids
    turns: Counts
    seed: int
    alone: bool = False

    @classmethod
    def of(cls, rows: Rows, seed: int) -> Self:
        """All of `rows`, in their order."""
        places, turns = np.argsort(rows.ids, kind="stable"), np.empty(len(rows), np.int64)
        turns[places] = np.arange(len(rows)) - np.searchsorted(rows.ids[places], rows.ids[places])
        return cls(rows.indices, rows.ids, turns, seed)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: Any) -> Self:
        return replace(self, indices=self.indices[which], ids=self.ids[which], turns=self.turns[which])

    def cut(self, size: int) -> list[Self]:
        """Batches of that size."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def seeds(self, stage: str) -> list[int]:
        """Each row's seed for one stage of its way."""
        pairs = zip(self.ids.tolist(), self.turns.tolist(), strict=True)
        return [derive_seed(self.seed, stage, name.hex(), turn) for name, turn in pairs]


def random_state(device: torch.device | None = None) -> tuple[Any, ...]:
    """A value that changes whenever one of the global generators is drawn from."""
    states = [torch.get_rng_state()]
    if device is not None and device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], [state.numpy().tobytes() for state in states]


def read(rows: Rows, orders: Iterable[Order], *, one_worker: bool = False) -> DataLoader[Any]:
    """For each order, its one batch or its batches of one row; or `None` if it must be read again `alone`."""
    settings = {name: getattr(rows.source, name) for name in _WORKER_SETTINGS}
    if one_worker:
        settings["num_workers"] = min(settings["num_workers"], 1)
    settings |= {"worker_init_fn": rows.start_worker, "generator": torch.Generator().manual_seed(0)}
    return DataLoader(_Reader(rows), None, sampler=orders, collate_fn=_as_it_is, **settings)


class _Reader(Dataset[Any]):
    """Seeding every row costs more than reading a light one, so it starts only once the data set is seen to draw."""

    def __init__(self, rows: Rows) -> None:
        self.dataset, self.collate, self.draws = rows.source.dataset, rows.source.collate_fn, False

    def __getitem__(self, order: Order) -> list[Any] | None:
        if order.alone:
            return [self.collate(samples) for samples in self._one_by_one(order)]
        if not self.draws:
            before, samples = random_state(), self._fetch(order.indices.tolist())
            self.draws = random_state() != before
        if self.draws:
            parts = list(self._one_by_one(order))
            if not all(isinstance(part, list) for part in parts):  # the data set makes the batch itself
                return None
            samples = [sample for part in parts for sample in part]
        before, batch = random_state(), order_checked(self.collate)(samples)
        return [batch] if random_state() == before else None

    def _one_by_one(self, order: Order) -> Iterable[Any]:
        for index, seed in zip(order.indices.tolist(), order.seeds("read"), strict=True):
            seed_host(seed)
            yield self._fetch([index])

    def _fetch(self, indices: list[int]) -> Any:
        read_many = getattr(self.dataset, "__getitems__", None)
        return read_many(indices) if read_many else [self.dataset[index] for index in indices]


def _as_it_is(batch: Any) -> Any:
    return batch
