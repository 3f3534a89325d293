"""What a source of rows can do. A method asks for abilities, and never for a kind of loader."""

from collections.abc import Iterator
from enum import Flag, auto
from typing import Any

from torch.utils.data import Dataset, WeightedRandomSampler

from lightning_unlearn.data.rows import sampler_of, why_opaque


class Ability(Flag):
    """Combine them with `|`."""

    NONE = 0
    REPLAY = auto()  # its batches can be read more than once
    COUNT = auto()  # its rows and their ids are known before any is read
    POSITION = auto()  # any of its items can be read, in any order
    REBATCH = auto()  # an item is a single row, which can be put in a batch with any others
    EVEN = auto()  # every row counts the same


def why_unable(loader: Any, wanted: Ability) -> str | None:
    """What keeps a source from doing all that is wanted, with the remedy, or `None`."""
    return next((problem for lacking, problem in _shortfalls(loader) if lacking & wanted), None)


def _shortfalls(loader: Any) -> Iterator[tuple[Ability, str]]:
    if isinstance(loader, Dataset | str) or not hasattr(loader, "__iter__") or hasattr(loader, "__next__"):
        yield Ability.REPLAY, f"it is a {type(loader).__name__}. Pass a DataLoader"
    if cause := why_opaque(loader):
        yield ~Ability.REPLAY, f"{cause}. Pass one DataLoader over a map-style data set, with a sampler of torch's own"
        return
    if isinstance(sampler_of(loader), WeightedRandomSampler):
        yield Ability.EVEN, "a WeightedRandomSampler favours some. Use `shuffle=True`, with fixed weights in the loss"
    if loader.batch_sampler is None:
        yield Ability.REBATCH, "its data set serves whole batches. Serve single rows, with a `batch_size`"
