"""Both runs solve the retained rows' problem to a tolerance, and add Gaussian noise."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.gaussian import epsilon_for
from lightning_unlearn.accounting.losses import loss_of
from lightning_unlearn.errors import check_number

KIND = "certified"
METHODS = dict.fromkeys(("Newton", "DescentToDelete"), ("loss", "weight_decay", "tolerance", "noise_scale"))
REFERENCES = ("Training on the cached features of the retained rows to the same tolerance",)


def strong_convexity(weight_decay: float, tolerance: float, least_eigenvalue: float = 0.0) -> float:
    """λ, plus what the retained rows add for a single logit (Heinzler et al., 2026).

    `least_eigenvalue` is that of XᵀX/n. No logit between the optimum and a solution exceeds `radius`.
    """
    radius = math.sqrt(2 * math.log(2) / weight_decay) + tolerance / weight_decay
    return weight_decay + least_eigenvalue * math.exp(-radius) / (1 + math.exp(-radius)) ** 2


def distance(parameters: Mapping[str, Any]) -> float:
    """How far apart two points with ‖∇F‖ ≤ t can be: 2t/λ."""
    tolerance = check_number("tolerance", parameters["tolerance"])
    weight_decay = check_number("weight_decay", parameters["weight_decay"])
    least = check_number("least_eigenvalue", parameters.get("least_eigenvalue", 0.0), allow_zero=True, below=1)
    if least and parameters["loss"] != "logistic":
        raise ValueError("Retain sensitivity holds for a single logit only.")
    return 2 * tolerance / strong_convexity(weight_decay, tolerance, least)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of one Gaussian mechanism at that distance."""
    return epsilon_for(distance(parameters) / check_number("noise_scale", parameters["noise_scale"]), delta)


def check(claim: Claim) -> None:
    """The loss is one of the convex ones, on rows that were counted."""
    loss_of(claim.parameters)
    claim.kept()
