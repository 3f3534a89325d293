"""The nearest class mean on frozen features, from integer sums."""

import torch
from torch import Tensor

from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads.summaries import Sums, Terms, by_class
from lightning_unlearn.methods.heads.summed import ABSENT, EXACT, REFERENCE, SummedHead
from lightning_unlearn.methods.heads.task import Release
from lightning_unlearn.modules.linear_head import Form


class NearestCentroid(SummedHead):
    """Gives a `LinearProbe` each class's mean as weights, and forgets rows by subtracting them from their class."""

    def terms(self, features: Tensor, targets: Tensor, outputs: int) -> Terms:
        yield "counts", by_class(torch.ones_like(targets), targets, outputs)
        yield "classes", by_class(features, targets, outputs)

    def solve(self, sums: Sums, outputs: int) -> Release:
        means = sums["classes"].double() / (UNIT * sums["counts"].clamp_min(1)[:, None])
        log_prior = torch.where(sums["counts"] > 0, 0.0, ABSENT)
        return Release(means, dict(EXACT), REFERENCE, Form.GAUSSIAN, log_prior=log_prior)
