"""Steps on Poisson batches with each row's gradient clipped: DP-SGD, for all the forgotten rows together."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.sampled import SampledGaussian

KIND = "certified"


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε against the same steps with the forgotten rows never eligible."""
    run = SampledGaussian(parameters["sample_rate"], parameters["stretches"])
    return run.epsilon(delta=delta, noise_multiplier=parameters["noise_multiplier"])
