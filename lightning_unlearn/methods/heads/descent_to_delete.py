"""Descent on the retained rows' loss, then Gaussian noise (after Neel et al., 2021)."""

import os
from typing import Any

from torch import Tensor

from lightning_unlearn.accounting.bounds import descent_steps
from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.errors import UnlearningError, check_count
from lightning_unlearn.methods.heads.solved import DEFAULT_NOISE, FIXED_REFERENCE, SolvedHead
from lightning_unlearn.methods.heads.solvers import LEAST_TOLERANCE, minimise
from lightning_unlearn.methods.heads.task import Release, Task


class DescentToDelete(SolvedHead):
    """Refits a logistic or softmax `LinearProbe` from its released weights, and stores nothing that saw a deleted row.

    Each request descends until ‖∇F_R‖ ≤ t = σλμ*/2 and adds noise, so there is no limit on requests or their size.
    It takes more passes than `Newton`, and has no leftovers.

    Args:
        epsilon: With `delta`, the guarantee of each certificate.
        weight_decay: λ, against the mean loss.
        noise_scale: σ, on each weight. By default 0.05, or with `steps` the least that reaches ε.
        retain_sensitivity: For a single logit, lower σ by the curvature that the retained rows guarantee.
        max_forget: Take the published fixed gradient steps instead, for at most this many rows over all requests.
        steps: With `max_forget`: k, for each request. By default the least that reach ε.
        max_passes: Over the features, before a solve gives up and nothing is certified.
        noise_seed: For tests. It is listed on the certificate.
    """

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        weight_decay: float = 1e-5,
        noise_scale: float | None = None,
        retain_sensitivity: bool = False,
        max_forget: int | None = None,
        steps: int | None = None,
        max_passes: int = 2000,
        noise_seed: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        ids: IdSource = None,
        purge_checkpoints: bool = False,
    ) -> None:
        super().__init__(
            epsilon=epsilon,
            delta=delta,
            weight_decay=weight_decay,
            noise_scale=noise_scale,
            retain_sensitivity=retain_sensitivity,
            max_forget=max_forget,
            max_passes=max_passes,
            noise_seed=noise_seed,
            dirpath=dirpath,
            ids=ids,
            purge_checkpoints=purge_checkpoints,
        )
        if steps is not None and max_forget is None:
            raise ValueError("A fixed number of `steps` needs `max_forget`, the most rows that will ever be forgotten.")
        self.steps = None if steps is None else check_count("steps", steps)

    def fit_head(self, task: Task) -> Release:
        if self.max_forget is None:
            return self.solve_to_tolerance(task)
        parameters = self.fixed_parameters(task.outputs, len(task.rows))
        trained = minimise(self.objective(task), self.start(task), parameters["tolerance"], self.max_passes)
        return self._noised(task, trained.weights, parameters)

    def unlearn_head(self, task: Task) -> Release:
        if self.max_forget is None:
            return self.solve_to_tolerance(task)
        objective, weights, parameters = self.objective(task), self.start(task), dict(task.notes)
        for _ in range(parameters["steps"]):
            weights -= descent_steps.step_size(parameters) * objective.gradient(weights)
        return self._noised(task, weights, parameters)

    def calibrate(self, problem: dict[str, Any]) -> dict[str, Any]:
        allowed = (self.noise_scale or DEFAULT_NOISE) * self.mu
        error = max(allowed / 100, LEAST_TOLERANCE / self.weight_decay)  # e₀
        parameters = {"bound": "descent_steps", **problem, "tolerance": self.weight_decay * error}
        if error >= allowed:
            raise UnlearningError(
                f"float64 cannot train closely enough. Use `noise_scale` ≥ {2 * error / self.mu:.3g}."
            )
        enough = descent_steps.least_steps(parameters, allowed)
        if self.steps is None and enough > self.max_passes:
            raise UnlearningError(
                f"Each request would take {enough:,} steps, and `max_passes` is {self.max_passes:,}. Raise "
                "`weight_decay`, or leave out `max_forget` to solve to a tolerance."
            )
        parameters["steps"] = self.steps or enough
        least = descent_steps.distance(parameters) / self.mu
        if self.noise_scale is not None and parameters["steps"] < enough:
            raise UnlearningError(
                f"These values do not reach ε = {self.epsilon:g}. Use `steps` ≥ {enough:,}, or `noise_scale` ≥ "
                f"{1.001 * least:.4g}."
            )
        return parameters | {"noise_scale": self.noise_scale or (DEFAULT_NOISE if self.steps is None else least)}

    def _noised(self, task: Task, weights: Tensor, parameters: dict[str, Any]) -> Release:
        return Release(
            task.noised(weights, parameters["noise_scale"]),
            parameters,
            FIXED_REFERENCE,
            keep={"weights": {"weights": weights}},  # the next request goes on without the noise
            leftovers=["weights"],
            notes=parameters,
        )
