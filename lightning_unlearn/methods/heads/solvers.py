"""Solvers that return a point only once its residual has been measured and is within the tolerance."""

import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads.curvature import Curvature, inverse_energy, kronecker_curvature, precondition
from lightning_unlearn.methods.heads.objectives import Objective

LEAST_TOLERANCE = 1e-12  # float64 computes these gradients to about 1e-15
_MARGIN = 0.99  # of the tolerance; the rest is for that rounding
_HISTORY_BYTES = 2**29
_PATIENCE = 15  # passes before the curvature is first rebuilt; it doubles each time


@dataclass(frozen=True)
class Solution:
    """A solver's point, and the norm of its residual. The norm depends on forgotten rows, so no certificate has it."""

    weights: Tensor
    residual: float


def minimise(
    objective: Objective, start: Tensor, tolerance: float, max_passes: int, curvature: Curvature | None = None
) -> Solution:
    """Weights with ‖∇F‖ ≤ `tolerance`, by L-BFGS on top of `curvature`, or `UnlearningError`.

    With the dense curvature of a nearby problem the steps are Newton's. With none, or one that proves too stale,
    Kronecker factors are built on the way.
    """
    rows, weights = objective.rows, start
    first = rows.passes
    patience = _PATIENCE if curvature is None else 4 * _PATIENCE
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=min(50, max(5, _HISTORY_BYTES // (2 * start.nbytes))))
    value, gradient = objective.value_and_gradient(weights)
    while not (residual := float(gradient.norm())) <= _MARGIN * tolerance:  # NaN stays in the loop, and is refused
        if rows.passes - first >= max_passes or not math.isfinite(residual):
            raise _missed(residual, tolerance, rows.passes - first)
        if curvature is None or rows.passes - first >= patience:
            curvature = kronecker_curvature(objective, weights)
            patience = max(patience, 2 * (rows.passes - first))
        step = -_inverse_hessian(history, curvature, gradient)
        while True:
            new_value, new_gradient = objective.value_and_gradient(weights + step)
            slope, new_slope = _dot(gradient, step), _dot(new_gradient, step)
            # Near the optimum F changes by less than its rounding, and only the slopes tell an overshoot.
            flat = abs(new_value - value) <= 1e-13 * (1 + abs(value))
            if (
                new_slope <= -slope if flat else new_value <= value + 1e-4 * slope
            ) or rows.passes - first >= max_passes:
                break
            step *= max(0.1, min(0.5, slope / (slope - new_slope))) if new_slope > slope else 0.5
        if new_slope > slope:
            history.append((step, new_gradient - gradient, new_slope - slope))
        weights, value, gradient = weights + step, new_value, new_gradient
    return Solution(weights, residual)


def solve_hessian(
    objective: Objective, weights: Tensor, right: Tensor, tolerance: float, max_passes: int, curvature: Curvature
) -> Solution:
    """u with ‖∇²F(weights) u − right‖ ≤ `tolerance`, by preconditioned conjugate gradients, or `UnlearningError`."""
    rows, solution, remainder = objective.rows, torch.zeros_like(right), right
    first = rows.passes
    while not (residual := float(remainder.norm())) <= _MARGIN * tolerance:
        if rows.passes - first >= max_passes or not math.isfinite(residual):
            raise _missed(residual, tolerance, rows.passes - first)
        direction, energy = torch.zeros_like(right), 1.0
        while float(remainder.norm()) > tolerance / 2 and rows.passes - first < max_passes:
            steered = precondition(curvature, remainder)
            previous, energy = energy, _dot(remainder, steered)
            direction = steered + energy / previous * direction
            bent = objective.hessian_product(weights, direction)
            length = energy / _dot(direction, bent)
            solution, remainder = solution + length * direction, remainder - length * bent
        remainder = right - objective.hessian_product(weights, solution)  # the recurrence drifts, so measure it
    return Solution(solution, residual)


def _inverse_hessian(history: deque[tuple[Tensor, Tensor, float]], curvature: Curvature, gradient: Tensor) -> Tensor:
    """The two-loop recursion, over triples of a step, the gradient's change, and their inner product."""
    result, shares = gradient.clone(), []
    for step, change, product in reversed(history):
        shares.append(_dot(step, result) / product)
        result.sub_(change, alpha=shares[-1])
    result = precondition(curvature, result)
    if history and "factor" not in curvature:  # a dense curvature has the right scale already
        _, change, product = history[-1]
        result *= product / inverse_energy(curvature, change)
    for step, change, product in history:
        result.add_(step, alpha=shares.pop() - _dot(change, result) / product)
    return result


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


def _missed(residual: float, tolerance: float, passes: int) -> UnlearningError:
    return UnlearningError(
        f"The solver reached a residual of {residual:.3g} in {passes:,} passes over the features, and the bound needs "
        f"{tolerance:.3g}, so nothing is certified. Raise `max_passes`, or fit with a larger `weight_decay` or "
        "`noise_scale`."
    )
