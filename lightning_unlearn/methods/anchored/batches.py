"""A set number of batches, however small the data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch.utils.data import RandomSampler

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.errors import UnlearningError


class CountedBatches:
    """Exactly `count` batches, from as many calls of `read` as that takes. Lightning leaves it as it is."""

    def __init__(self, read: Callable[[], Iterable[Any]], count: int, like: Any = None) -> None:
        self._read, self._count = read, count
        # A module may read these from `trainer.train_dataloader`.
        self.dataset, self.batch_size = getattr(like, "dataset", None), getattr(like, "batch_size", None)

    @classmethod
    def drawn(cls, rows: Rows, count: int, rank: int) -> "CountedBatches":
        """Full batches of shuffled rows, other ones on each rank."""
        generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())) + rank)
        sampler = RandomSampler(range(len(rows)), num_samples=count * (rows.batch_size or 1), generator=generator)
        return cls(lambda: rows.loader(sampler=sampler), count, rows)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        left = self._count
        while left:
            before = left
            for _, batch in zip(range(before), self._read(), strict=False):
                left -= 1
                yield batch
            if left == before:
                raise UnlearningError("The retained data gave no batch. Pass a `retain` that holds some rows.")


class Together(CombinedLoader):
    """For Lightning's loop, in which a stream that fails on one rank ends all. A hook still reads `batches` alone."""

    def __init__(self, batches: CountedBatches, ranks: Ranks) -> None:
        super().__init__(batches, "max_size_cycle")
        self._ranks = ranks

    def __next__(self) -> Any:
        if (item := self._ranks.together(self._own)) is None:
            raise StopIteration
        return item

    def _own(self) -> Any:
        with suppress(StopIteration):
            return super().__next__()
