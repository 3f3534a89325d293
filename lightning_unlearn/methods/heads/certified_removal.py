"""Newton updates under a budget, hidden by a random term in the training loss (Guo et al., 2020)."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from lightning_unlearn.engine.method import Common
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads import summaries
from lightning_unlearn.methods.heads.curvature import kronecker_curvature
from lightning_unlearn.methods.heads.objectives import Logistic
from lightning_unlearn.methods.heads.solved import NoisyHead, same_settings
from lightning_unlearn.methods.heads.solvers import LEAST_TOLERANCE, minimise, solve_hessian
from lightning_unlearn.methods.heads.summaries import Sums
from lightning_unlearn.methods.heads.task import Release, Task

_SOLVER_SHARE = 1e-4  # of the budget, for the residual of each solve
_LOGIT_NOISE = 0.25  # the most that the default σ moves a logit, as a standard deviation
_REFERENCE = "Training on the cached features of the retained rows, with a random linear term of the same scale."


class CertifiedRemoval(NoisyHead):
    """Trains each class against the rest on Σℓ + (λn/2)‖w‖² + bᵀw, for a secret b ~ N(0, σ²I).

    A request takes one Newton step and charges a bound on the gradient that it leaves. Before the charges would pass
    σμ*, the head is retrained from the cache with a fresh b. The certificate is `conditional`.

    Args:
        epsilon: How far the model may be told from one that never saw the rows. Raising it weakens the guarantee,
            and needs less noise.
        delta: The chance that `epsilon` fails to hold. Keep it well below one over the number of rows.
        weight_decay: λ, the penalty λ‖w‖²/2 on top of the mean loss. Raising it makes requests quicker, and costs
            accuracy.
        noise_scale: σ, the standard deviation of each entry of b. Raising it buys more deletions between retrainings,
            and costs accuracy. By default λn/4, for n rows.
        max_passes: The most passes over the cached features before a solve gives up, and nothing is certified.
        noise_seed: For tests. Whoever knows it can remove the noise, so the certificate lists it as an assumption.
    """

    subtracted = ("weights", "sums")

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        weight_decay: float = 1e-4,
        noise_scale: float | None = None,
        max_passes: int = 2000,
        noise_seed: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            epsilon=epsilon,
            delta=delta,
            weight_decay=weight_decay,
            noise_scale=noise_scale,
            max_passes=max_passes,
            noise_seed=noise_seed,
            **common,
        )

    def check_head(self, outputs: int, rows: int) -> None:
        if self._parameters(rows)["noise_scale"] < (least := 100 * LEAST_TOLERANCE * rows / self.mu):
            raise UnlearningError(f"float64 cannot train within the budget. Use `noise_scale` ≥ {1.01 * least:.3g}.")

    def check_request(self, notes: Mapping[str, Any], outputs: int, retained: int) -> None:
        if not same_settings(notes["parameters"], self._parameters(notes["trained_rows"])):
            raise UnlearningError(
                f"The head was trained with {notes['parameters']}, which other settings cannot certify. Use those of "
                "`fit`, or call `fit` again."
            )

    def fit_head(self, task: Task) -> Release:
        notes = {"parameters": self._parameters(len(task.rows)), "trained_rows": len(task.rows)}
        return self._train(task, summaries.accumulate({}, task.rows, summaries.gram_terms), notes)

    def unlearn_head(self, task: Task) -> Release:
        if not {"weights", "sums"} <= task.files.keys():
            return self._train(task, summaries.accumulate({}, task.rows, summaries.gram_terms), dict(task.notes))
        weights, notes, rows = task.load("weights")["weights"], dict(task.notes), len(task.rows)
        sums = summaries.accumulate(task.load("sums", on_device=False), task.removed, summaries.gram_terms, sign=-1)

        # u = H_R⁻¹ (Σ_U ∇ℓ + mλw), with both sides divided by the number of retained rows
        retained = Logistic(task.rows, task.outputs, self.weight_decay)
        pull = Logistic(task.removed, task.outputs, self.weight_decay).gradient(weights) * len(task.removed) / rows
        curvature = kronecker_curvature(retained, weights)
        update = solve_hessian(retained, weights, pull, _tolerance(notes, rows), self.max_passes, curvature)

        notes["spent"] += _charge(sums, update.weights.cpu()) + rows * update.residual
        if not notes["spent"] <= notes["parameters"]["budget"]:
            return self._train(task, sums, notes)
        return _release(weights + update.weights, sums, notes, retrained=False)

    def _train(self, task: Task, sums: Sums, notes: dict[str, Any]) -> Release:
        rows, objective = len(task.rows), Logistic(task.rows, task.outputs, self.weight_decay)
        objective.tilt = task.noised(objective.zeros(), notes["parameters"]["noise_scale"]) / rows  # b is never stored
        solution = minimise(objective, objective.zeros(), _tolerance(notes, rows), self.max_passes)
        return _release(solution.weights, sums, notes | {"spent": rows * solution.residual}, retrained=True)

    def _parameters(self, rows: int) -> dict[str, Any]:
        noise_scale = self.noise_scale or _LOGIT_NOISE * self.weight_decay * rows
        return {
            "bound": "certified_removal",
            "weight_decay": self.weight_decay,
            "noise_scale": noise_scale,
            "budget": noise_scale * self.mu,
        }


def _tolerance(notes: Mapping[str, Any], rows: int) -> float:
    return max(_SOLVER_SHARE * float(notes["parameters"]["budget"]) / rows, LEAST_TOLERANCE)


def _charge(sums: Sums, update: Tensor) -> float:
    """¼ ‖X_R‖₂ ‖u‖ ‖X_R u‖, summed over the classes, from XᵀX alone."""
    lower = summaries.gram_matrix(sums).tril()
    gram = lower + lower.tril(-1).T
    moved = ((update @ gram) * update).sum(dim=1).clamp_min(0).sqrt()
    return float(torch.linalg.eigvalsh(gram)[-1].sqrt() * (update.norm(dim=1) * moved).sum() / 4)


def _release(weights: Tensor, sums: Sums, notes: dict[str, Any], *, retrained: bool) -> Release:
    # What is spent, and so whether a request retrained, depends on the forgotten rows: it stays off the certificate.
    cost = {"budget_used": notes["spent"] / notes["parameters"]["budget"], "retrained": int(retrained)}
    keep = {"weights": {"weights": weights}, "sums": sums}
    return Release(weights, notes["parameters"], _REFERENCE, keep=keep, notes=notes, cost=cost)
