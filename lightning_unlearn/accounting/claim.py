"""What a bound sees of a certificate, and the words in which it states what must hold of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_unlearn.errors import check_count, check_number

ANCHORS = {
    "fresh": "a fresh initialisation",
    "zero": "zero",
    "initial": "the weights from before the first fit",
    "supplied": "the supplied anchor",
}


@dataclass(frozen=True)
class Claim:
    """A certificate's statements about its run. Each helper raises `ValueError` on one that cannot be true.

    Attributes:
        method: The shipped method whose code wrote the parameters, perhaps for a subclass of another name.
        first: No certificate came before it, so its request is the only one that removed rows.
        early: Release 0.1.0 issued it.
    """

    method: str
    parameters: Mapping[str, Any]
    forgotten: int
    retained: int | None
    first: bool
    early: bool
    reference: str

    def number(self, name: str, *, allow_zero: bool = False) -> float:
        """A finite parameter above 0."""
        return check_number(name, self.parameters[name], allow_zero=allow_zero)

    def count(self, name: str, *, least: int = 1) -> int:
        """A parameter that is a whole number."""
        return check_count(name, self.parameters[name], least=least)

    def derived(self, name: str, value: float, source: str) -> None:
        """The parameter was computed from others, which give `value`."""
        stated = self.number(name, allow_zero=True)
        require(math.isclose(stated, value, rel_tol=1e-9), f"`{name}` is {stated!r}, against {value!r} from {source}.")

    def refers_to(self, opening: str) -> None:
        """The reference begins so, with the `anchor` for any `{}`."""
        if "{}" in opening:
            anchor = self.parameters["anchor"]
            require(anchor in tuple(ANCHORS), f"There is no anchor {anchor!r}.")
            opening = opening.format(ANCHORS[anchor])
        require(self.reference.startswith(opening), f"Its method and parameters call for the reference {opening!r}.")

    def kept(self) -> int:
        """The retained rows, for a method that always knows them."""
        return check_count("num_retained", self.retained)


def require(holds: bool, contradiction: str) -> None:
    """Raise `ValueError` with that sentence, unless the condition holds."""
    if not holds:
        raise ValueError(contradiction)
