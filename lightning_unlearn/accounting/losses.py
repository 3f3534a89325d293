"""What the proofs need to know of a linear head's loss, on feature rows of norm at most 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from lightning_unlearn.accounting.claim import Claim, require
from lightning_unlearn.errors import check_count, check_number


@dataclass(frozen=True)
class LossConstants:
    """Bounds on the first three derivatives of one row's loss in the weights, without the weight decay."""

    gradient: float  # G
    smoothness: float
    hessian_lipschitz: float  # M

    def optimum_shift(self, weight_decay: float, forgotten: int, rows: int) -> float:
        """D(m, n) = 2Gm/(λn): how far removing m of n rows can move the optimum."""
        return 2 * self.gradient * forgotten / (weight_decay * rows)


LOSSES = {
    "logistic": LossConstants(gradient=1.0, smoothness=1 / 4, hessian_lipschitz=1 / (6 * math.sqrt(3))),
    "softmax": LossConstants(gradient=math.sqrt(2), smoothness=1 / 2, hessian_lipschitz=math.sqrt(6) / 9),
}


def loss_of(parameters: Mapping[str, Any]) -> LossConstants:
    """The constants of the loss that a certificate names, or `ValueError`."""
    require(parameters["loss"] in list(LOSSES), f"`loss` must be one of {list(LOSSES)}.")
    return LOSSES[parameters["loss"]]


@dataclass(frozen=True)
class FixedSteps:
    """What the fixed-step bounds read from a certificate. All of it is settled before training."""

    loss: LossConstants
    weight_decay: float
    training_error: float  # e₀ = t/λ
    num_samples: int
    max_forget: int

    PARAMETERS: ClassVar = ("loss", "weight_decay", "tolerance", "noise_scale", "num_samples", "max_forget")
    REFERENCE: ClassVar = "Training on the cached features of the retained rows, with the same tolerance and noise"

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        """Read the parameters, or raise `ValueError`."""
        weight_decay = check_number("weight_decay", parameters["weight_decay"])
        max_forget = check_count("max_forget", parameters["max_forget"])
        return cls(
            loss_of(parameters),
            weight_decay,
            check_number("tolerance", parameters["tolerance"]) / weight_decay,
            check_count("num_samples", parameters["num_samples"], least=max_forget + 1),
            max_forget,
        )

    def check_rows(self, claim: Claim) -> None:
        """The cap counts from the latest fit, which may have come after other requests."""
        removed = self.num_samples - claim.kept()
        require(
            (claim.forgotten if claim.first else 1) <= removed <= min(claim.forgotten, self.max_forget),
            f"It counts {claim.forgotten:,} rows forgotten and {claim.retained:,} retained, but its bound is for at "
            f"most {self.max_forget:,} of {self.num_samples:,}.",
        )
