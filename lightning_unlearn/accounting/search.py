"""Searches and rounding that always end on the safe side of a condition."""

import math
from bisect import bisect_left
from collections.abc import Callable
from decimal import ROUND_CEILING, Context


def boundary(holds: Callable[[float], bool], *, safe: float, unsafe: float, tolerance: float = 1e-13) -> float:
    """The point nearest to `unsafe` at which a monotone condition holds, given that it holds at `safe`.

    Both ends are positive and the tolerance is relative. A root finder could land on either side.
    """
    while abs(unsafe - safe) > tolerance * safe:
        middle = math.sqrt(safe) * math.sqrt(unsafe)
        if holds(middle):
            safe = middle
        else:
            unsafe = middle
    return safe


def least_count(holds: Callable[[int], bool], first: int, last: int) -> int | None:
    """The least of `first`, ..., `last` from which a monotone condition holds, if there is one."""
    found = first + bisect_left(range(first, last + 1), True, key=holds)
    return found if found <= last else None


def rounded_up(value: float) -> str:
    """Four digits for a message, so that a noise scale or an ε copied from it still suffices."""
    return f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(value)):g}"
