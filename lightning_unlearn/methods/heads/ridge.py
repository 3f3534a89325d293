"""Ridge regression on frozen features, from integer sums."""

from typing import Unpack

from torch import Tensor

from lightning_unlearn.engine.method import Common
from lightning_unlearn.errors import check_number
from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads import summaries
from lightning_unlearn.methods.heads.summaries import Sums, Terms
from lightning_unlearn.methods.heads.summed import EXACT, REFERENCE, SummedHead
from lightning_unlearn.methods.heads.task import Release
from lightning_unlearn.modules.linear_head import Form


class Ridge(SummedHead):
    """Solves (XᵀX + λI) W = XᵀY for a `LinearProbe`, and forgets rows by subtracting them from both sums.

    Labels become targets of +1 for a row's class and −1 for the others. Floating-point targets are regressed on.

    Args:
        weight_decay: λ, against the summed squared error: scikit-learn's `alpha`. Raising it shrinks the weights, and
            costs no time. The bias is not penalised.
    """

    regresses = True
    least_outputs = 1

    def __init__(self, *, weight_decay: float = 0.01, **common: Unpack[Common]) -> None:
        super().__init__(**common)
        self.weight_decay = check_number("weight_decay", weight_decay)

    def terms(self, features: Tensor, targets: Tensor, outputs: int) -> Terms:
        yield from summaries.gram_terms(features, targets)
        if targets.is_floating_point():
            yield from summaries.target_terms(features, targets)
        else:
            yield "classes", summaries.by_class(features, targets, max(outputs, 2))

    def solve(self, sums: Sums, outputs: int) -> Release:
        if "classes" in sums:  # a class's own rows, less all the others
            classes, form = sums["classes"], Form.LINEAR
            right = (2 * classes[-outputs:]).sub_(classes.sum(dim=0)).double().div_(UNIT)
        else:
            right, form = summaries.target_matrix(sums), Form.REGRESSION
        system = summaries.gram_matrix(sums)
        system.diagonal()[:-1] += self.weight_decay
        system[-1, -1] += 1 / UNIT**2  # the bias entries of very long rows round to zero
        weights = summaries.solve_reproducibly(system, right)
        return Release(weights, EXACT | {"weight_decay": self.weight_decay}, REFERENCE, form)
