"""What a step draws besides its rows and its noise, such as dropout and augmentation.

A row takes the numbers that follow those of the row before it. If they could be guessed, one added row would show in
all the others' gradients, far beyond its own clip. So each batch draws from secret seeds, and leaves no state behind.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import Dataset, Subset, get_worker_info

from lightning_unlearn._namespaces import either
from lightning_unlearn.mechanisms.generators import held_generators, reseed, reseeded
from lightning_unlearn.mechanisms.seeding import seed_host, seeded


class Draw(list[int]):
    """The places of a batch's rows, with the seed for a worker that reads them."""

    seed: int


def generators_of(holders: Sequence[Any]) -> list[Any]:
    """Every generator that a step with these objects could draw from."""
    return held_generators(holders, (either(Trainer),), nearby=True)


@contextmanager
def drawing_from(seed: int, generators: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Seed the global generators and these, and put them all back as they were."""
    with seeded(seed, device), reseeded(generators, seed):
        yield


class ReseedsWorkers(Dataset[Any]):
    """Seeds a worker for each `Draw`, whatever its `worker_init_fn` did. The batch is collated right after."""

    def __init__(self, rows: Subset[Any], collate: Any) -> None:
        self.rows, self.dataset, self._collate = rows, rows.dataset, collate
        self._generators: list[Any] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, draw: Draw) -> Any:
        if get_worker_info() is not None:
            if self._generators is None:
                self._generators = generators_of([self.dataset, self._collate])
            seed_host(draw.seed)
            reseed(self._generators, draw.seed)
        return self.rows.__getitems__(draw)
