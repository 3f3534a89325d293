"""The history of a chain of noisy steps, as far as a bound depends on it."""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from lightning_unlearn.accounting.iterations import check_steps
from lightning_unlearn.errors import check_count

Stretches = tuple[tuple[int, int], ...]
"""In order, (steps, rows) for each part of a chain in which the rows stayed the same."""


def as_stretches(parts: Iterable[Sequence[int]]) -> Stretches:
    """Check pairs of (steps, rows), drop those without steps, and join neighbours with equal rows.

    Rows only ever leave, so their number alone says how many of a stretch's rows have been forgotten since.
    """
    checked = [(check_steps("steps", steps, least=0), check_count("rows", rows, least=0)) for steps, rows in parts]
    if any(before < after for (_, before), (_, after) in pairwise(checked)):
        raise ValueError("A later stretch has more rows than an earlier one, but no bound covers added rows.")
    groups = groupby((part for part in checked if part[0]), key=lambda part: part[1])
    return tuple((sum(steps for steps, _ in group), rows) for rows, group in groups)


def length(stretches: Stretches) -> int:
    """The number of steps."""
    return sum(steps for steps, _ in stretches)


def head(stretches: Stretches, count: int) -> Stretches:
    """The first `count` steps."""
    parts = []
    for steps, rows in stretches:
        parts.append((min(steps, count), rows))
        count -= parts[-1][0]
    return as_stretches(parts)


def forgotten_in(stretches: Stretches, retained: int) -> Stretches:
    """For each stretch, its steps and how many of its rows are now forgotten, whether or not a batch drew them."""
    return as_stretches((steps, rows - retained) for steps, rows in stretches)
