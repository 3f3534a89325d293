"""Batches that hold each row independently and secretly, which is what amplifies privacy."""

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lightning_unlearn.data.ids import Indices
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.mechanisms.seeding import derive_seed
from lightning_unlearn.methods.private.draws import Draw, ReseedsWorkers, drawing_from, generators_of

_CPU = torch.device("cpu")


def poisson_draw(key: bytes, count: int, rate: float) -> Indices:
    """Each of `range(count)` with chance `rate`, by geometric gaps from a cryptographic stream."""
    if rate == 1:
        return np.arange(count)
    size = int(2 * count * rate) + 16
    while True:  # a longer read of the stream starts with the shorter one, so trying again biases nothing
        words = np.frombuffer(hashlib.shake_256(key).digest(8 * size), "<u8")
        gaps = np.floor(np.log(((words >> 11) + 1) * 2.0**-53) / math.log1p(-rate)) + 1
        places = np.cumsum(gaps) - 1
        if places[-1] >= count:
            return np.asarray(places[places < count], dtype=np.int64)
        size *= 2


@dataclass
class PoissonSampler:
    """One rank's share of the batches of `steps` steps an epoch.

    Under gradient accumulation, a step's `groups` batches draw from disjoint rows. Any `groups` successive batches,
    wherever a resumed epoch starts, then hold each row once with chance `rate`, and fewer batches hold less.
    Every rank makes the same draw and takes a part, so the steps do not depend on the number of ranks.
    """

    rows: int
    rate: float
    steps: int
    key: bytes = field(repr=False)
    groups: int = 1
    rank: int = 0
    ranks: int = 1
    epochs: int = 0
    shares: deque[list[int]] = field(default_factory=deque)  # the batches drawn and not yet trained on

    def __len__(self) -> int:
        return self.steps * self.groups

    def __iter__(self) -> Iterator[Draw]:
        # Workers draw ahead. With a key for each epoch and batch, how far they got changes no later draw.
        self.shares.clear()
        for number in range(len(self)):
            group, key = number % self.groups, self.key + f"{self.epochs} {number}".encode()
            drawn = group + self.groups * poisson_draw(key, len(range(group, self.rows, self.groups)), self.rate)
            share = drawn[self.rank :: self.ranks].tolist()
            self.shares.append(share)
            draw = Draw(share or [0])  # a module cannot take an empty batch; this row's gradient is dropped
            draw.seed = self.seed(number, "worker")
            yield draw

    def seed(self, number: int, purpose: str) -> int:
        """A secret seed for what else this rank draws for a batch of this epoch."""
        return derive_seed(self.key.hex(), self.epochs, number, self.rank, purpose)


class PoissonLoader:
    """Serves a `PoissonSampler`'s batches. It is no DataLoader, so Lightning does not shard it again.

    From the reading of a batch until `rest()`, the global generators run on a secret seed of that batch. So do those
    that the data set, the `collate_fn` and the other `holders` have.

    Attributes:
        size: How many rows were drawn for the batch that was served last. If 0, it holds one stand-in.
    """

    def __init__(
        self, rows: Rows, sampler: PoissonSampler, holders: Sequence[Any] = (), device: torch.device = _CPU
    ) -> None:
        self.rows, self.sampler, self._device = rows, sampler, device
        self.size = self._unclaimed = 0
        self._share: list[int] = []
        self._loader = loader = rows.loader(batch_sampler=sampler, in_order=True, generator=None)
        vars(loader)["dataset"] = ReseedsWorkers(rows.dataset, loader.collate_fn)
        self._holders = [rows.source.dataset, loader.collate_fn, *holders]
        self._epochs, self._secret = itertools.count(), ExitStack()

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.sampler.epochs = next(self._epochs)
        self.rest()
        generators = generators_of(self._holders)  # anew, since a hook may make new ones for each epoch

        def prepare(number: int) -> None:
            self.rest()
            self._secret.enter_context(drawing_from(self.sampler.seed(number, "step"), generators, self._device))

        prepare(0)
        for following, batch in enumerate(self._loader, 1):
            self._share = self.sampler.shares.popleft()
            self.size = len(self._share)
            self._unclaimed += 1
            yield batch
            prepare(following)
        self.rest()

    def one_by_one(self) -> Iterator[Any]:
        """Each row of the batch that was served last, read again and collated as a batch of its own."""
        return (self._loader.collate_fn(self.rows.dataset.__getitems__([place])) for place in self._share)

    def rest(self) -> None:
        """Put the generators back as they were before the batch, which hides how much it drew."""
        self._secret.close()

    def claim(self) -> bool:
        """Whether exactly one batch was served since the last call, so that `size` is that of the batch in hand."""
        served, self._unclaimed = self._unclaimed, 0
        return served == 1
