"""One Newton step from the trained weights, then Gaussian noise (Sekhari et al., 2021)."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.gaussian import epsilon_for
from lightning_unlearn.accounting.losses import FixedSteps
from lightning_unlearn.errors import check_number

KIND = "certified"
METHODS = {"Newton": FixedSteps.PARAMETERS}
REFERENCES = (FixedSteps.REFERENCE,)


def distance(parameters: Mapping[str, Any]) -> float:
    """Δ = M (D(cap, n) + e₀)²/(2λ) + e₀. Training and the step's linear system are each solved to e₀/2."""
    run = FixedSteps.of(parameters)
    start = run.loss.optimum_shift(run.weight_decay, run.max_forget, run.num_samples) + run.training_error
    return run.loss.hessian_lipschitz * start**2 / (2 * run.weight_decay) + run.training_error


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of one Gaussian mechanism at that distance."""
    return epsilon_for(distance(parameters) / check_number("noise_scale", parameters["noise_scale"]), delta)


def check(claim: Claim) -> None:
    """The rows removed since training are within the cap."""
    FixedSteps.of(claim.parameters).check_rows(claim)
