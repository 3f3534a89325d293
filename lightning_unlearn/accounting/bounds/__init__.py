"""The bounds that certificates rest on, one module each, found by the name in `parameters["bound"]`.

Stored certificates name these modules and their parameters, so neither is ever renamed.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, Protocol, cast

from lightning_unlearn.errors import UnlearningError


class Bound(Protocol):
    """What a module of this package defines."""

    KIND: str

    def epsilon(self, parameters: Mapping[str, Any], delta: Any) -> float | None:
        """The ε that a certificate's parameters support at its δ."""


def find_bound(name: object) -> Bound:
    """The bound of that name. A certificate is outside input, so only this package's modules are imported."""
    if name not in [module.name for module in pkgutil.iter_modules(__path__)]:
        raise UnlearningError(f"This release knows no bound named {name!r}. A later lightning_unlearn may.")
    return cast(Bound, importlib.import_module(f"{__name__}.{name}"))
