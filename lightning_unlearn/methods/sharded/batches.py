"""Batches, augmentation included, that depend on nothing but a seed and the rows."""

from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import Indices
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.mechanisms.seeding import derive_seed, seed_host, seeded
from lightning_unlearn.store.state import digest

_WORKER_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")


class SeededBatches:
    """Full batches, cut from one shuffle of the rows after another. Each iteration serves the next `per_epoch`.

    Every batch is read under a seed of its own, and every step starts from another. So it does not matter which
    worker reads a batch, or how many there are.
    """

    def __init__(self, rows: Rows, batch_size: int, per_epoch: int, seed: int) -> None:
        self.dataset = rows.dataset
        self.batch_size = batch_size
        self._per_epoch = per_epoch
        self._stream = _stream(rows, batch_size, seed)

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[Any]:
        return islice(self._stream, self._per_epoch)

    def close(self) -> None:
        """Stop the workers."""
        self._stream.close()


def reads_repeatably(rows: Rows) -> bool:
    """Whether a few rows come out the same twice. They do not if the data set keeps a generator of its own."""
    indices = np.resize(rows.indices, min(rows.batch_size or 1, 16))
    workers = min(rows.source.num_workers, 1)  # some data sets work nowhere but in a worker
    with seeded(0):
        loader = _loader(rows, [(0, indices)] * 2, 0, _worker_settings(rows) | {"num_workers": workers})
        first, second = map(digest, loader)
    return first == second


class _Reader(Dataset[Any]):
    """Reads and collates one batch at a time."""

    def __init__(self, rows: Rows) -> None:
        self.dataset, self.collate, self.batched = rows.source.dataset, rows.source.collate_fn, bool(rows.batch_size)

    def __getitem__(self, order: tuple[int, Indices]) -> Any:
        seed_host(order[0])
        indices = order[1].tolist()
        if not self.batched:
            return self.collate(self.dataset[indices[0]])
        read_many = getattr(self.dataset, "__getitems__", None)
        return self.collate(read_many(indices) if read_many else [self.dataset[index] for index in indices])


def _stream(rows: Rows, batch_size: int, seed: int) -> Generator[Any]:
    for step, batch in enumerate(_loader(rows, _orders(rows.indices, batch_size, seed), seed, _worker_settings(rows))):
        seed_host(derive_seed(seed, "step", step))
        yield batch


def _orders(indices: Indices, batch_size: int, seed: int) -> Iterator[tuple[int, Indices]]:
    generator = np.random.default_rng(seed)
    queue = indices[:0]
    for step in count():
        while len(queue) < batch_size:
            queue = np.concatenate([queue, generator.permutation(indices)])
        yield derive_seed(seed, "batch", step), queue[:batch_size].copy()
        queue = queue[batch_size:]


def _worker_settings(rows: Rows) -> dict[str, Any]:
    return {name: getattr(rows.source, name) for name in _WORKER_SETTINGS} | {"worker_init_fn": rows.start_worker}


def _loader(rows: Rows, orders: Any, seed: int, settings: dict[str, Any]) -> DataLoader[Any]:
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(_Reader(rows), None, sampler=orders, collate_fn=_as_it_is, generator=generator, **settings)


def _as_it_is(batch: Any) -> Any:
    return batch
