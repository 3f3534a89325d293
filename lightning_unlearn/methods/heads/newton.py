"""Newton steps on the retained rows' loss, then Gaussian noise (after Sekhari et al., 2021)."""

from dataclasses import replace
from typing import Any, Unpack

from lightning_unlearn.accounting.bounds import newton_step
from lightning_unlearn.accounting.losses import LOSSES
from lightning_unlearn.engine.method import Common
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads.curvature import best_curvature
from lightning_unlearn.methods.heads.solved import FixedSteps, SolvedHead
from lightning_unlearn.methods.heads.solvers import LEAST_TOLERANCE, minimise, solve_hessian
from lightning_unlearn.methods.heads.task import Release, Task

_STALE = 0.75  # the curvature is rebuilt once less than this share of its rows is left


class NewtonStep(FixedSteps["Newton"]):
    """The published update, w − H_R(w)⁻¹ ∇F_R(w), always from the trained weights."""

    def fit_head(self, task: Task) -> Release:
        method, parameters = self.method, self.method.fixed_parameters(task.outputs, len(task.rows))
        objective = method.objective(task)
        trained = minimise(objective, method.start(task), parameters["tolerance"] / 2, method.max_passes).weights
        keep = {"weights": {"weights": trained}, "curvature": best_curvature(objective, trained)}
        return self.noised(task, trained, parameters, keep=keep)

    def unlearn_head(self, task: Task) -> Release:
        method, parameters, intact = self.method, dict(task.notes), "curvature" in task.files
        objective, trained = method.objective(task), method.start(task)
        curvature = task.load("curvature") if intact else best_curvature(objective, trained)
        gradient = objective.gradient(trained)
        step = solve_hessian(objective, trained, gradient, parameters["tolerance"] / 2, method.max_passes, curvature)
        keep = {"weights": None, "curvature": None if intact else curvature}
        return self.noised(task, trained - step.weights, parameters, keep=keep, leftovers=list(keep))

    def calibrate(self, problem: dict[str, Any]) -> dict[str, Any]:
        loss, decay, noise_scale = LOSSES[problem["loss"]], self.method.weight_decay, self.method.noise_scale
        shift = loss.optimum_shift(decay, problem["max_forget"], problem["num_samples"])
        error = min(1e-3, loss.hessian_lipschitz * shift**2 / (200 * decay))  # e₀: 1% of the step's own error
        parameters = {"bound": "newton_step", **problem, "tolerance": max(decay * error, 2 * LEAST_TOLERANCE)}
        least = newton_step.distance(parameters) / self.method.mu
        if (noise_scale or least) < least:
            raise UnlearningError(
                f"One Newton step for {self.max_forget:,} of {problem['num_samples']:,} rows needs `noise_scale` ≥ "
                f"{1.001 * least:.4g}. Raise it or `weight_decay`, or leave out `max_forget` to solve to a tolerance."
            )
        return parameters | {"noise_scale": noise_scale or least}


class Newton(SolvedHead):
    """Refits a logistic or softmax `LinearProbe` in a few passes, steered by the curvature that `fit` stored.

    Each request solves until ‖∇F_R‖ ≤ t = σλμ*/2 and adds noise, so there is no limit on requests or their size.

    Args:
        epsilon: How far the model may be told from one that never saw the rows. Raising it weakens the guarantee,
            and needs less noise.
        delta: The chance that `epsilon` fails to hold. Keep it well below one over the number of rows.
        weight_decay: λ, the penalty λ‖w‖²/2 on top of the mean loss. Raising it makes requests quicker, and costs
            accuracy.
        noise_scale: σ, the standard deviation of the noise on each weight, and so on a logit. Raising it saves passes,
            and costs accuracy. By default 0.05, or with `max_forget` the least that reaches `epsilon`.
        refresh_curvature: Rebuild the curvature from the retained rows at each request. That takes about as long as a
            `fit`, and leaves no leftover.
        retain_sensitivity: For a single logit, use less noise where the retained rows guarantee enough curvature.
            That takes one more pass.
        max_forget: Take the published single step instead, for at most this many rows over all requests. The noise
            grows with its square.
        max_passes: The most passes over the cached features before a solve gives up, and nothing is certified.
        noise_seed: For tests. Whoever knows it can remove the noise, so the certificate lists it as an assumption.
    """

    fixed_steps = NewtonStep

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        weight_decay: float = 1e-5,
        noise_scale: float | None = None,
        refresh_curvature: bool = False,
        retain_sensitivity: bool = False,
        max_forget: int | None = None,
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
        if not isinstance(refresh_curvature, bool):
            raise ValueError(f"`refresh_curvature` must be True or False, but got {refresh_curvature!r}.")
        if refresh_curvature and max_forget is not None:
            raise ValueError(
                "With `max_forget` the trained weights stay a leftover, so `refresh_curvature` gains nothing."
            )
        self.refresh_curvature = refresh_curvature

    def fit_head(self, task: Task) -> Release:
        return self._with_curvature(task, self.solve_to_tolerance(task))

    def unlearn_head(self, task: Task) -> Release:
        if "curvature" not in task.files or task.notes.get("weight_decay", self.weight_decay) != self.weight_decay:
            return self.fit_head(task)
        release = self.solve_to_tolerance(task, task.load("curvature"))
        # This choice shows in the certificate's leftovers, so it rests on counts of rows alone, which are public.
        built_on = task.notes.get("curvature_rows", task.notes.get("num_samples"))
        if self.refresh_curvature or len(task.rows) < _STALE * built_on:
            return self._with_curvature(task, release)
        keep = {**release.keep, "curvature": None}
        return replace(release, keep=keep, leftovers=["curvature"], notes=self._notes(built_on))

    def _with_curvature(self, task: Task, release: Release) -> Release:
        # At the released weights, so that it holds nothing but them and the retained rows.
        keep = {**release.keep, "curvature": best_curvature(self.objective(task), release.weight)}
        return replace(release, keep=keep, notes=self._notes(len(task.rows)))

    def _notes(self, rows: int) -> dict[str, Any]:
        return {"curvature_rows": rows, "weight_decay": self.weight_decay}
