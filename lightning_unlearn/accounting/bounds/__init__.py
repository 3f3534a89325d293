"""The bounds that certificates rest on, one module each, found by the name in `parameters["bound"]`.

Stored certificates name these modules and their parameters, so neither is ever renamed.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any, Protocol, cast

from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.errors import UnlearningError


class Bound(Protocol):
    """What a module of this package defines.

    Attributes:
        METHODS: The shipped methods that rest on it, each with the parameters that mark its certificates. All of them
            must be there, and none that is listed for other methods only. Any that no method lists may be added.
        REFERENCES: How those methods' `reference` begins.
    """

    KIND: str
    METHODS: Mapping[str, tuple[str, ...]]
    REFERENCES: tuple[str, ...]

    def epsilon(self, parameters: Mapping[str, Any], delta: Any) -> float | None:
        """The ε that a certificate's parameters support at its δ."""

    def check(self, claim: Claim) -> None:
        """Raise `ValueError` unless one of `METHODS` could have stated this. Its ε has been recomputed already."""


@cache
def all_bounds() -> Mapping[str, Bound]:
    """Every bound, by its name."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: cast(Bound, importlib.import_module(f"{__name__}.{name}")) for name in names}


def find_bound(name: object) -> Bound:
    """The bound of that name. A certificate is outside input, so only this package's modules are imported."""
    if not isinstance(name, str) or name not in all_bounds():
        raise UnlearningError(f"This release knows no bound named {name!r}. A later lightning_unlearn may.")
    return all_bounds()[name]
