"""A full-batch Langevin chain on any loss, with constants that the user declared."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.langevin import DecayingRenyi, check_chain_settings

KIND = "conditional"
_FIELDS = ("lr", "temperature", "smoothness", "log_sobolev", "renyi")
METHODS = {"Langevin": (*_FIELDS, "steps", "noise_scale", "weight_decay", "grad_clip", "radius")}
REFERENCES = ("The same chain on the retained rows alone, run until it is stationary",)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε against the chain's stationary law on the retained rows."""
    bound = DecayingRenyi.non_convex(**{name: parameters[name] for name in _FIELDS})
    return bound.epsilon(delta=delta, steps=parameters["steps"])


def check(claim: Claim) -> None:
    """The noise is that of the temperature, on rows that were counted."""
    claim.kept()
    claim.number("grad_clip")
    check_chain_settings(claim)
