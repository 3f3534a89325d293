"""Noisy fine-tuning from a clipped model, with clipped gradients."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.iterations import GradientClipping

KIND = "certified"


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of the last iterate, against the same steps from a model that never saw the forgotten rows."""
    mechanism = GradientClipping(*(parameters[key] for key in ("model_clip", "grad_clip", "lr", "weight_decay")))
    return RenyiAccountant(mechanism).epsilon(
        delta=delta, noise_scale=parameters["noise_scale"], steps=parameters["steps"]
    )
