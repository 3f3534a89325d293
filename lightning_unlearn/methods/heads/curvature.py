"""Approximate Hessians of a head's objective. They only steer a solver: no bound depends on their being right."""

from itertools import combinations

import torch
from torch import Tensor

from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads.objectives import Objective, Softmax

Curvature = dict[str, Tensor]

DENSE_LIMIT = 8192  # weights; the Hessian and its factor then take 1 GB while they are built
_DENSE_OUTPUTS = 128  # building it takes a product for each pair of classes
_BLOCK = 4096
_PANEL = 512
_WIDE = 1025  # columns, past which the products are worth taking in float32


def best_curvature(objective: Objective, weights: Tensor) -> Curvature:
    """The dense curvature of a small head, and Kronecker factors of a large one."""
    small = weights.numel() <= DENSE_LIMIT and len(weights) <= _DENSE_OUTPUTS
    return (dense_curvature if small else kronecker_curvature)(objective, weights)


def dense_curvature(objective: Objective, weights: Tensor) -> Curvature:
    """The Cholesky factor of the whole Hessian at `weights`, of a softmax head or a single logit."""
    outputs, width = weights.shape
    hessian = weights.new_zeros(outputs, width, outputs, width)
    softmax = isinstance(objective, Softmax)
    # diag(p) − ppᵀ is the sum over pairs of p_a p_b (e_a − e_b)(e_a − e_b)ᵀ, and most rows matter to few pairs.
    pairs = list(combinations(range(outputs), 2)) if softmax else [(0, 1)]
    for features, _, logits in objective.blocks(weights, _BLOCK):
        chances = logits.softmax(dim=1) if softmax else torch.cat([logits, -logits], dim=1).sigmoid()
        for a, b in pairs:
            shares = chances[:, a] * chances[:, b]
            matter = shares > objective.weight_decay
            scaled = features[matter].mul_(shares[matter, None].sqrt())
            block = scaled.T @ scaled
            hessian[a, :, a] += block
            if softmax:
                hessian[b, :, b] += block
                hessian[b, :, a] -= block
    matrix = hessian.view(weights.numel(), -1).div_(UNIT**2 * len(objective.rows))
    matrix.diagonal().add_(objective.weight_decay)
    return {"factor": torch.linalg.cholesky(matrix).float()}


def kronecker_curvature(objective: Objective, weights: Tensor) -> Curvature:
    """The Hessian as (outputs × outputs) ⊗ (width × width) + λI, in the eigenvectors of the two."""
    outputs, width = weights.shape
    across, within = weights.new_zeros(outputs, outputs), weights.new_zeros(width, width)
    for features, _, logits in objective.blocks(weights, _BLOCK):
        chances = logits.softmax(dim=1) if isinstance(objective, Softmax) else logits.sigmoid()
        variances = chances * (1 - chances)
        if isinstance(objective, Softmax):
            across += chances.sum(dim=0).diag() - chances.T @ chances
        else:
            across += variances.sum(dim=0).diag()
        scaled = features * variances.sum(dim=1, keepdim=True).sqrt()  # rows that the head is sure of do not bend it
        scaled = scaled.float() if width > _WIDE else scaled
        for start in range(0, width, _PANEL):  # `eigh` reads the lower triangle alone
            within[start:, start : start + _PANEL] += scaled[:, start:].T @ scaled[:, start : start + _PANEL]
    across_values, left = torch.linalg.eigh(across / across.trace().clamp_min(1e-300))
    within_values, right = torch.linalg.eigh(within / (UNIT**2 * len(objective.rows)))
    values = torch.outer(across_values.clamp_min(0), within_values.clamp_min(0)) + objective.weight_decay
    return {"left": left.float(), "right": right.float(), "values": values.float()}


def precondition(curvature: Curvature, gradient: Tensor) -> Tensor:
    """Apply the inverse of either kind of curvature."""
    if "factor" in curvature:
        factor = curvature["factor"]
        half = torch.linalg.solve_triangular(factor, gradient.float().view(-1, 1), upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True).view_as(gradient).double()  # type: ignore[no-any-return]
    return (curvature["left"] @ (_rotated(curvature, gradient) / curvature["values"]) @ curvature["right"].T).double()


def inverse_energy(curvature: Curvature, change: Tensor) -> float:
    """⟨change, precondition(change)⟩ for Kronecker factors, in half the products."""
    return float((_rotated(curvature, change).double().square() / curvature["values"]).sum())


def _rotated(curvature: Curvature, matrix: Tensor) -> Tensor:
    return curvature["left"].T @ matrix.float() @ curvature["right"]
