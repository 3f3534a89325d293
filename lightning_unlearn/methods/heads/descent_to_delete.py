"""Descent on the retained rows' loss, then Gaussian noise (after Neel et al., 2021)."""

from typing import Any, Unpack

from torch import Tensor

from lightning_unlearn.accounting.bounds import descent_steps
from lightning_unlearn.engine.method import Common
from lightning_unlearn.errors import UnlearningError, check_count
from lightning_unlearn.methods.heads.solved import DEFAULT_NOISE, FixedSteps, SolvedHead
from lightning_unlearn.methods.heads.solvers import LEAST_TOLERANCE, minimise
from lightning_unlearn.methods.heads.task import Release, Task


class DescentSteps(FixedSteps["DescentToDelete"]):
    """The published update: k gradient steps for each request, from the last weights without their noise."""

    def fit_head(self, task: Task) -> Release:
        method, parameters = self.method, self.method.fixed_parameters(task.outputs, len(task.rows))
        trained = minimise(method.objective(task), method.start(task), parameters["tolerance"], method.max_passes)
        return self._release(task, trained.weights, parameters)

    def unlearn_head(self, task: Task) -> Release:
        objective, weights, parameters = self.method.objective(task), self.method.start(task), dict(task.notes)
        for _ in range(parameters["steps"]):
            weights -= descent_steps.step_size(parameters) * objective.gradient(weights)
        return self._release(task, weights, parameters)

    def calibrate(self, problem: dict[str, Any]) -> dict[str, Any]:
        method = self.method
        allowed = (method.noise_scale or DEFAULT_NOISE) * method.mu
        error = max(allowed / 100, LEAST_TOLERANCE / method.weight_decay)  # e₀
        parameters = {"bound": "descent_steps", **problem, "tolerance": method.weight_decay * error}
        if error >= allowed:
            raise UnlearningError(
                f"float64 cannot train closely enough. Use `noise_scale` ≥ {2 * error / method.mu:.3g}."
            )
        enough = descent_steps.least_steps(parameters, allowed)
        if method.steps is None and enough > method.max_passes:
            raise UnlearningError(
                f"Each request would take {enough:,} steps, and `max_passes` is {method.max_passes:,}. Raise "
                "`weight_decay`, or leave out `max_forget` to solve to a tolerance."
            )
        parameters["steps"] = method.steps or enough
        least = descent_steps.distance(parameters) / method.mu
        if method.noise_scale is not None and parameters["steps"] < enough:
            raise UnlearningError(
                f"These values do not reach ε = {method.epsilon:g}. Use `steps` ≥ {enough:,}, or `noise_scale` ≥ "
                f"{1.001 * least:.4g}."
            )
        return parameters | {"noise_scale": method.noise_scale or (DEFAULT_NOISE if method.steps is None else least)}

    def _release(self, task: Task, weights: Tensor, parameters: dict[str, Any]) -> Release:
        return self.noised(task, weights, parameters, keep={"weights": {"weights": weights}}, leftovers=["weights"])


class DescentToDelete(SolvedHead):
    """Refits a logistic or softmax `LinearProbe` from its released weights, and stores nothing that saw a deleted row.

    Each request descends until ‖∇F_R‖ ≤ t = σλμ*/2 and adds noise, so there is no limit on requests or their size.
    It takes more passes than `Newton`, and has no leftovers.

    Args:
        epsilon: How far the model may be told from one that never saw the rows. Raising it weakens the guarantee,
            and needs less noise.
        delta: The chance that `epsilon` fails to hold. Keep it well below one over the number of rows.
        weight_decay: λ, the penalty λ‖w‖²/2 on top of the mean loss. Raising it makes requests quicker, and costs
            accuracy.
        noise_scale: σ, the standard deviation of the noise on each weight, and so on a logit. Raising it saves passes,
            and costs accuracy. By default 0.05, or with `steps` the least that reaches `epsilon`.
        retain_sensitivity: For a single logit, use less noise where the retained rows guarantee enough curvature.
            That takes one more pass.
        max_forget: Take the published fixed gradient steps instead, for at most this many rows over all requests.
            Raising it needs more steps or more noise.
        steps: With `max_forget`, the gradient steps of each request, at one pass each. Raising it needs less noise. By
            default the least that reach `epsilon`.
        max_passes: The most passes over the cached features before a solve gives up, and nothing is certified.
        noise_seed: For tests. Whoever knows it can remove the noise, so the certificate lists it as an assumption.
    """

    fixed_steps = DescentSteps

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
        **common: Unpack[Common],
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
            **common,
        )
        if steps is not None and max_forget is None:
            raise ValueError("A fixed number of `steps` needs `max_forget`, the most rows that will ever be forgotten.")
        self.steps = None if steps is None else check_count("steps", steps)

    def fit_head(self, task: Task) -> Release:
        return self.solve_to_tolerance(task)

    def unlearn_head(self, task: Task) -> Release:
        return self.solve_to_tolerance(task)
