"""A full-batch Langevin chain on a strongly convex loss."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.langevin import ConvexLangevin

KIND = "certified"
_FIELDS = ("lr", "strong_convexity", "smoothness", "lipschitz", "train_steps", "num_samples", "num_forgotten", "since")


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of the last iterate, against the same number of steps on the retained rows alone."""
    accountant = RenyiAccountant(ConvexLangevin(*(parameters[name] for name in _FIELDS)))
    return accountant.epsilon(delta=delta, noise_scale=parameters["noise_scale"], steps=parameters["steps"])
