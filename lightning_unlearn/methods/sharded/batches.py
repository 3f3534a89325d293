"""Batches, augmentation included, that depend on nothing but a seed and the rows."""

from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import Indices
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.mechanisms.generators import reseed, reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, seed_host, seeded
from lightning_unlearn.methods.sharded.recipe import Schedule
from lightning_unlearn.methods.sharded.user_code import UserCode
from lightning_unlearn.store.state import digest

_WORKER_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")


class SeededBatches:
    """Full batches, cut from one shuffle of the rows after another. Each iteration serves an epoch's worth.

    Every batch is read under a seed of its own, and every step starts from another. So it does not matter which
    worker reads a batch, or how many there are. A step's seed reaches the member's own `generators` too.
    """

    def __init__(self, rows: Rows, schedule: Schedule, seed: int, generators: list[Any]) -> None:
        self.dataset = rows.dataset
        self.batch_size = schedule.batch_size
        self._per_epoch = schedule.batches_per_epoch
        self._stream = _stream(rows, schedule, seed, generators)

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[Any]:
        return islice(self._stream, self._per_epoch)

    def close(self) -> None:
        """Stop the workers."""
        self._stream.close()


class NoBatches:
    """A loader that has a length and no rows, for a `configure_optimizers` that asks."""

    def __init__(self, batch_size: int, length: int) -> None:
        self.batch_size, self.dataset = batch_size, range(length * batch_size)

    def __len__(self) -> int:
        return len(self.dataset) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Reader(Dataset[Any]):
    """Reads and collates one batch at a time."""

    def __init__(self, rows: Rows) -> None:
        self.dataset, self.collate, self.batched = rows.source.dataset, rows.source.collate_fn, bool(rows.batch_size)
        self._has_read = False

    def __getitem__(self, order: tuple[int, Indices]) -> Any:
        self.seed(order[0])
        items = self.items(order[1].tolist())
        batch = self.collate(items if self.batched else items[0])
        return self[order] if self.made_generators() else batch

    def made_generators(self) -> bool:
        """Whether the first read has made any, as Hugging Face's collators do. It was then not seeded."""
        if self._has_read:
            return False
        self._has_read, before = True, self.generators
        del self.generators
        return list(map(id, self.generators)) != list(map(id, before))

    @cached_property
    def generators(self) -> list[Any]:
        """Those that the data set and the collation hold. Each worker finds its own, after its `worker_init_fn`."""
        return UserCode([self.dataset, self.collate]).generators()

    def seed(self, seed: int) -> None:
        """Seed all that a read may draw from."""
        seed_host(seed)
        reseed(self.generators, seed)

    def items(self, indices: list[int]) -> Any:
        """Some rows, not yet collated."""
        read_many = getattr(self.dataset, "__getitems__", None) if self.batched else None
        return read_many(indices) if read_many else [self.dataset[index] for index in indices]


def read_through(reader: Reader, rows: Rows, orders: list[Any], keep: Callable[[Any], Any] = lambda x: x) -> list[Any]:
    """What is kept of the reader's answer to each order. The caller's generators stay as they were."""
    workers = min(rows.source.num_workers, len(orders))  # some data sets work nowhere but in a worker
    with seeded(0), reseeded(Reader(rows).generators, 0):
        return list(map(keep, _loader(reader, orders, 0, _worker_settings(rows) | {"num_workers": workers})))


def reads_repeatably(rows: Rows) -> bool:
    """Whether a few rows come out the same twice. They do not if the data set draws on the system's entropy."""
    indices = np.resize(rows.indices, min(rows.batch_size or 1, 16))
    first, second = read_through(Reader(rows), rows, [(0, indices)] * 2, digest)
    return bool(first == second)


def _stream(rows: Rows, schedule: Schedule, seed: int, generators: list[Any]) -> Generator[Any]:
    orders = _orders(rows.indices, schedule.batch_size, schedule.course.new_rows if schedule.course else 0, seed)
    for step, batch in enumerate(_loader(Reader(rows), orders, seed, _worker_settings(rows))):
        seed_host(step_seed := derive_seed(seed, "step", step))
        reseed(generators, step_seed)
        yield batch


def _orders(indices: Indices, batch_size: int, new_rows: int, seed: int) -> Iterator[tuple[int, Indices]]:
    """The last `new_rows` rows have a shuffle of their own, before those of all rows."""
    generator = np.random.default_rng(seed)
    queue = generator.permutation(indices[-new_rows:]) if new_rows else indices[:0]
    for step in count():
        while len(queue) < batch_size:
            queue = np.concatenate([queue, generator.permutation(indices)])
        yield derive_seed(seed, "batch", step), queue[:batch_size].copy()
        queue = queue[batch_size:]


def _worker_settings(rows: Rows) -> dict[str, Any]:
    return {name: getattr(rows.source, name) for name in _WORKER_SETTINGS} | {"worker_init_fn": rows.start_worker}


def _loader(reader: Reader, orders: Any, seed: int, settings: dict[str, Any]) -> DataLoader[Any]:
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(reader, None, sampler=orders, collate_fn=_as_it_is, generator=generator, **settings)


def _as_it_is(batch: Any) -> Any:
    return batch
