"""Noisy fine-tuning from a clipped model, with clipped gradients."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.iterations import GradientClipping

KIND = "certified"
_FIELDS = ("model_clip", "grad_clip", "lr", "weight_decay")
METHODS = {"NoisyFinetune": (*_FIELDS, "noise_scale", "steps", "anchor", "surviving_signal")}
REFERENCES = ("The same clipping toward ",)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of the last iterate, against the same steps from a model that never saw the forgotten rows."""
    return _accountant(parameters).epsilon(
        delta=delta, noise_scale=parameters["noise_scale"], steps=parameters["steps"]
    )


def check(claim: Claim) -> None:
    """The surviving signal is μ/(2√d), for a whole number d of weights."""
    claim.refers_to(REFERENCES[0] + "{},")
    mu = _accountant(claim.parameters).mu(noise_scale=claim.number("noise_scale"), steps=claim.count("steps"))
    weights = max(round((mu / (2 * claim.number("surviving_signal"))) ** 2), 1)
    claim.derived("surviving_signal", mu / (2 * math.sqrt(weights)), "the clips and the noise")


def _accountant(parameters: Mapping[str, Any]) -> RenyiAccountant:
    return RenyiAccountant(GradientClipping(*(parameters[name] for name in _FIELDS)))
