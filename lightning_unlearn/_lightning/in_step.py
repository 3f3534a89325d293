"""Training data that gives every rank the same number of batches. A rank that ended early would hang the others."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities.combined_loader import CombinedLoader

from lightning_unlearn._namespaces import either, like
from lightning_unlearn.errors import UnlearningError

Gather = Callable[[Any], list[Any]]


def in_step(loaders: Any, gather: Gather) -> Any:
    """Anything that Lightning takes as training data, with epochs as long as the longest rank's."""
    if type(loaders) is like(loaders, CombinedLoader):
        return _InStep(loaders.iterables, loaders._mode, gather)
    return loaders if isinstance(loaders, either(CombinedLoader)) else _InStep(loaders, "max_size_cycle", gather)


class _InStep(CombinedLoader):
    """A rank that runs out starts over, as a DistributedSampler pads. Lightning still sees the loaders themselves."""

    def __init__(self, iterables: Any, mode: Any, gather: Gather) -> None:
        super().__init__(iterables, mode)
        self._gather = gather
        self._lengths: list[Any] = []
        self._given, self._ended = 0, False

    def __iter__(self) -> Self:
        super().__iter__()
        self._lengths = self._lengths or self._gather(sized_len(self._iterator))
        self._given, self._ended = 0, False
        return self

    def __len__(self) -> int:
        super().__len__()
        if None in self._lengths:
            raise NotImplementedError("Some rank has a stream.")
        return int(max(self._lengths))

    def __next__(self) -> Any:
        streams = None in self._lengths
        if not streams and self._given == len(self):
            raise StopIteration
        item = self._own()
        self._ended |= item is None
        ended = self._gather(self._ended) if streams else [self._ended, False]
        if all(ended):
            raise StopIteration
        if item is None:
            super().__iter__()
            item = self._own()
        if any(self._gather(item is None) if streams and any(ended) else [item is None]):
            raise UnlearningError("The retained data gives one rank no batch. Share the rows out among all ranks.")
        self._given += 1
        return item[0], self._given - 1, item[2]

    def _own(self) -> Any:
        with suppress(StopIteration):
            return super().__next__()
