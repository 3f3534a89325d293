"""Gaussian naive Bayes on frozen features, from integer sums."""

from typing import Unpack

import torch
from torch import Tensor

from lightning_unlearn.engine.method import Common
from lightning_unlearn.errors import check_number
from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads.summaries import Sums, Terms, by_class
from lightning_unlearn.methods.heads.summed import ABSENT, EXACT, REFERENCE, SummedHead
from lightning_unlearn.methods.heads.task import Release
from lightning_unlearn.modules.linear_head import Form

_ROUNDING_VARIANCE = 1 / 12  # of one fixed-point step; it keeps every spread above zero


class NaiveBayes(SummedHead):
    """Fits each class a Gaussian with independent features, and forgets rows by subtracting them from their class.

    Args:
        var_smoothing: The share of the largest feature's variance that is added to all variances.
    """

    def __init__(self, *, var_smoothing: float = 1e-9, **common: Unpack[Common]) -> None:
        super().__init__(**common)
        self.var_smoothing = check_number("var_smoothing", var_smoothing, allow_zero=True)

    def terms(self, features: Tensor, targets: Tensor, outputs: int) -> Terms:
        yield "counts", by_class(torch.ones_like(targets), targets, outputs)
        yield "classes", by_class(features, targets, outputs)
        yield "squares", by_class(features.square(), targets, outputs)

    def solve(self, sums: Sums, outputs: int) -> Release:
        counts, classes, squares = sums["counts"], sums["classes"], sums["squares"]
        means, variances = _moments(counts.clamp_min(1)[:, None], classes, squares)
        _, overall = _moments(sums["rows"], classes.sum(dim=0), squares.sum(dim=0))
        spread = (variances + self.var_smoothing * overall.max() + _ROUNDING_VARIANCE).sqrt() / UNIT
        return Release(
            means / UNIT,
            EXACT | {"var_smoothing": self.var_smoothing},
            REFERENCE,
            form=Form.GAUSSIAN,
            spread=torch.where(counts[:, None] > 0, spread, 1.0),
            log_prior=torch.where(counts > 0, (counts.double() / sums["rows"]).log(), ABSENT),
        )


def _moments(count: Tensor, total: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    mean = total.double() / count
    return mean, (squares.double() / count - mean.square()).clamp_min(0)
