"""A full-batch Langevin chain on any loss, with constants that the user declared."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.langevin import DecayingRenyi

KIND = "conditional"
_FIELDS = ("lr", "temperature", "smoothness", "log_sobolev", "renyi")


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε against the chain's stationary law on the retained rows."""
    bound = DecayingRenyi.non_convex(**{name: parameters[name] for name in _FIELDS})
    return bound.epsilon(delta=delta, steps=parameters["steps"])
