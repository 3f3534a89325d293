"""What a source of rows can do. A method asks for abilities, and never for a kind of loader."""

from collections.abc import Iterator
from enum import Flag, auto
from typing import Any

from torch.utils.data import Dataset, WeightedRandomSampler

from lightning_unlearn.data.rows import why_opaque
from lightning_unlearn.data.samplers import custom_sampler, sampler_of, survey


class Ability(Flag):
    """Combine them with `|`."""

    NONE = 0
    REPLAY = auto()  # its batches can be read more than once
    COUNT = auto()  # its rows and their ids are known before any is read
    POSITION = auto()  # any of its items can be read, in any order
    REBATCH = auto()  # an item is a single row, which can be put in a batch with any others
    EVEN = auto()  # every row counts the same, in batches of one size


def why_unable(loader: Any, wanted: Ability) -> str | None:
    """What keeps a source from doing all that is wanted, with the remedy, or `None`."""
    return next((problem for lacking, problem in _shortfalls(loader) if lacking & wanted), None)


def _shortfalls(loader: Any) -> Iterator[tuple[Ability, str]]:
    if isinstance(loader, Dataset | str) or not hasattr(loader, "__iter__") or hasattr(loader, "__next__"):
        yield Ability.REPLAY, f"it is a {type(loader).__name__}. Pass a DataLoader"
    if cause := why_opaque(loader):
        yield ~Ability.REPLAY, f"{cause}. Pass one DataLoader over a map-style data set, whose sampler serves every row"
        return
    if isinstance(sampler_of(loader), WeightedRandomSampler):
        yield Ability.EVEN, "a WeightedRandomSampler favours some. Use `shuffle=True`, with fixed weights in the loss"
    if (sampler := custom_sampler(loader)) is not None:
        if not ((found := survey(loader)) and found.even):
            yield Ability.EVEN, f"a {type(sampler).__name__} serves some twice. Use `shuffle=True`"
        if loader.batch_sampler is not None and not isinstance(getattr(loader.batch_sampler, "batch_size", None), int):
            yield Ability.EVEN, f"a {type(sampler).__name__} has no `batch_size`. Use `shuffle=True`, with one"
    if loader.batch_sampler is None:
        yield Ability.REBATCH, "its data set serves whole batches. Serve single rows, with a `batch_size`"
