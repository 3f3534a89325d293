"""The library's exception, and the checks of arguments that every layer shares."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real


class UnlearningError(RuntimeError):
    """A refusal or a failure. The message says what is wrong and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    r"""Text from outside, with escapes for all that could steer a terminal. Its lines stay.

    >>> print(printable("P1\x1b[2J"))
    P1\x1b[2J
    """
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def check_number(name: str, value: object, *, allow_zero: bool = False, below: float = math.inf) -> float:
    """Return `value` as a finite, positive float, or raise `ValueError`. NaN fails every comparison here."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if (number > 0 or (allow_zero and number == 0)) and number < below:
            return number
    expected = "at least 0" if allow_zero else "above 0"
    if below < math.inf:
        expected += f" and below {below:g}"
    raise ValueError(f"`{name}` must be a finite number {expected}, but got {value!r}.")


def check_count(name: str, value: object, *, least: int = 1) -> int:
    """Return `value` as an int of at least `least`, or raise `ValueError`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least:
        return int(value)
    raise ValueError(f"`{name}` must be a whole number of at least {least}, but got {value!r}.")


def first_few(names: Sequence[object], total: int | None = None) -> str:
    """Name the first five of `total` things for a message, and count the rest."""
    shown = names[:5]
    rest = (len(names) if total is None else total) - len(shown)
    return ", ".join(map(repr, shown)) + (f" and {rest:,} more" if rest > 0 else "")


@contextmanager
def explained() -> Iterator[None]:
    """Turn any failure of a request into an `UnlearningError`, with the original as its cause."""
    try:
        yield
    except UnlearningError:
        raise
    except Exception as error:
        raise UnlearningError(
            f"The request failed with {type(error).__name__}: {error}\nThe model is as it was. Mend the cause and call "
            "`unlearn` again, which also finishes a request that was recorded."
        ) from error
