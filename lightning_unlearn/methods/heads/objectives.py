"""The strongly convex objectives of a linear head, in float64, one pass over the rows for each evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads.features import FeatureRows


@dataclass
class Objective(ABC):
    """F(W) = the mean loss over `rows` + λ‖W‖²/2 + ⟨tilt, W⟩, for W of shape (outputs, rows.width).

    The mean is unweighted and the bias is penalised like every other weight, as the proofs require.
    """

    rows: FeatureRows
    outputs: int
    weight_decay: float
    tilt: Tensor | None = None

    loss_name: ClassVar[str]

    @abstractmethod
    def loss_and_slopes(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A block's summed loss, and its gradient in the logits."""

    @abstractmethod
    def bend(self, logits: Tensor, change: Tensor) -> Tensor:
        """Each row's Hessian in its logits, applied to its row of `change`."""

    def zeros(self) -> Tensor:
        """Weights of the right shape, type and device."""
        return torch.zeros(self.outputs, self.rows.width, dtype=torch.float64, device=self.rows.device)

    def blocks(self, weights: Tensor, size: int | None = None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """One pass: features (times `UNIT`), labels and logits."""
        # On a CPU a block should stay in the cache between its two products.
        size = size or max(512, (2**25 if self.rows.device.type == "cuda" else 2**19) // self.rows.width)
        scaled = weights / UNIT
        for features, labels in self.rows.blocks(size):
            yield features, labels, (scaled @ features.T).T  # a third faster in MKL than the other way round

    def value_and_gradient(self, weights: Tensor) -> tuple[float, Tensor]:
        """F(W) and ∇F(W)."""
        loss, gradient = weights.new_zeros(()), torch.zeros_like(weights)
        for features, labels, logits in self.blocks(weights):
            block_loss, slopes = self.loss_and_slopes(logits, labels)
            loss += block_loss
            gradient.addmm_(slopes.T, features)
        value = loss / len(self.rows) + self.weight_decay * weights.square().sum() / 2
        gradient.div_(UNIT * len(self.rows)).add_(weights, alpha=self.weight_decay)
        if self.tilt is not None:
            value += (self.tilt * weights).sum()
            gradient += self.tilt
        return float(value), gradient

    def gradient(self, weights: Tensor) -> Tensor:
        """∇F(W)."""
        return self.value_and_gradient(weights)[1]

    def hessian_product(self, weights: Tensor, direction: Tensor) -> Tensor:
        """∇²F(W) applied to `direction`, without forming the Hessian."""
        product = torch.zeros_like(weights)
        for features, _, both in self.blocks(torch.cat([weights, direction])):
            product.addmm_(self.bend(*both.chunk(2, dim=1)).T, features)
        return product.div_(UNIT * len(self.rows)).add_(direction, alpha=self.weight_decay)


class Logistic(Objective):
    """Binary logistic loss: of labels 0 and 1 for one output, and of each class against the rest for several."""

    loss_name = "logistic"

    def loss_and_slopes(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        hits = (labels[:, None] if self.outputs == 1 else F.one_hot(labels, self.outputs)).double()
        return F.binary_cross_entropy_with_logits(logits, hits, reduction="sum"), logits.sigmoid() - hits

    def bend(self, logits: Tensor, change: Tensor) -> Tensor:
        chances = logits.sigmoid()
        return chances * (1 - chances) * change


class Softmax(Objective):
    """Cross-entropy over all classes."""

    loss_name = "softmax"

    def loss_and_slopes(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        # Classes run down the columns, as `blocks` lays them out, so that the kernels vectorise across rows.
        shifted, labels = logits.T - logits.T.amax(dim=0), labels[None]
        own = shifted.gather(0, labels)
        totals = shifted.exp_().sum(dim=0)
        slopes = shifted.div_(totals).scatter_add_(0, labels, torch.full_like(own, -1))
        return (totals.log() - own).sum(), slopes.T

    def bend(self, logits: Tensor, change: Tensor) -> Tensor:
        chances = logits.softmax(dim=1)
        return chances * (change - (chances * change).sum(dim=1, keepdim=True))


def head_objective(rows: FeatureRows, outputs: int, weight_decay: float) -> Objective:
    """Logistic for a single logit and softmax for more, so that `accounting.losses.LOSSES[loss_name]` holds."""
    return (Logistic if outputs == 1 else Softmax)(rows, outputs, weight_decay)
