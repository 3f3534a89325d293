"""A random linear term in the objective hides the gradient that deletions leave (Guo et al., 2020).

That gradient depends on the random term, so a bound on its norm does not prove a bound on the density ratio.
"""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.gaussian import epsilon_for
from lightning_unlearn.errors import check_number

KIND = "conditional"
METHODS = {"CertifiedRemoval": ("weight_decay", "noise_scale", "budget")}
REFERENCES = ("Training on the cached features of the retained rows, with a random linear term",)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of a Gaussian mechanism whose sensitivity is the whole budget, however much of it is spent."""
    budget = check_number("budget", parameters["budget"])
    return epsilon_for(budget / check_number("noise_scale", parameters["noise_scale"]), delta)


def check(claim: Claim) -> None:
    """The objective is strongly convex, on rows that were counted."""
    claim.number("weight_decay")
    claim.kept()
