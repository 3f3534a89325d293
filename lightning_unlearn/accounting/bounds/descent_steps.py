"""A fixed number of gradient steps for each request, then Gaussian noise (Neel et al., 2021)."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.gaussian import epsilon_for
from lightning_unlearn.accounting.losses import FixedSteps
from lightning_unlearn.errors import check_count, check_number

KIND = "certified"
METHODS = {"DescentToDelete": ("steps", *FixedSteps.PARAMETERS)}
REFERENCES = (FixedSteps.REFERENCE,)


def step_size(parameters: Mapping[str, Any]) -> float:
    """2/(L + λ), where L includes λ."""
    run = FixedSteps.of(parameters)
    return 2 / (run.loss.smoothness + 2 * run.weight_decay)


def distance(parameters: Mapping[str, Any]) -> float:
    """Δ = e₀ + ρ^k (e₀ + D(cap, n − cap)), over any requests within the cap."""
    run = FixedSteps.of(parameters)
    return run.training_error + math.exp(-_rate(run) * check_count("steps", parameters["steps"])) * _start(run)


def least_steps(parameters: Mapping[str, Any], allowed: float) -> int:
    """The least k with Δ ≤ `allowed`, which must exceed e₀."""
    run = FixedSteps.of(parameters)
    return max(1, math.ceil(math.log(_start(run) / (allowed - run.training_error)) / _rate(run)))


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of one Gaussian mechanism at that distance."""
    return epsilon_for(distance(parameters) / check_number("noise_scale", parameters["noise_scale"]), delta)


def check(claim: Claim) -> None:
    """The rows removed since training are within the cap."""
    FixedSteps.of(claim.parameters).check_rows(claim)


def _rate(run: FixedSteps) -> float:
    """−ln ρ, for ρ = (L − λ)/(L + λ)."""
    return math.log1p(2 * run.weight_decay / run.loss.smoothness)


def _start(run: FixedSteps) -> float:
    shift = run.loss.optimum_shift(run.weight_decay, run.max_forget, run.num_samples - run.max_forget)
    return run.training_error + shift
