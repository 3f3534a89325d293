"""What the proofs need to know of a linear head's loss, on feature rows of norm at most 1."""

import math
from dataclasses import dataclass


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
