"""What the heads share that minimise a strongly convex loss, and hide the solver's error in noise."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, Unpack

import torch
from torch import Tensor

from lightning_unlearn.accounting.bounds.tolerance import strong_convexity
from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.needs import Additions
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.methods.heads import summaries
from lightning_unlearn.methods.heads.base import HeadMethod
from lightning_unlearn.methods.heads.curvature import Curvature
from lightning_unlearn.methods.heads.objectives import Objective, head_objective
from lightning_unlearn.methods.heads.solvers import LEAST_TOLERANCE, minimise
from lightning_unlearn.methods.heads.task import Head, Release, Task

# Rows have norm 1, so this is also the standard deviation of the noise on a logit, at any width.
DEFAULT_NOISE = 0.05
_FIXED_REFERENCE = "Training on the cached features of the retained rows, with the same tolerance and noise scale."
Solved = TypeVar("Solved", bound="SolvedHead")


class NoisyHead(HeadMethod):
    """The arguments of a head with an (ε, δ) certificate. `mu` is μ*, the distance that unit noise can hide."""

    square_bytes = 16  # a Kronecker factor of the curvature, and its eigenvectors

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        weight_decay: float,
        noise_scale: float | None,
        max_passes: int,
        noise_seed: int | None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**common)
        self.mu = mu_for(epsilon, delta)
        self.epsilon, self.delta = float(epsilon), float(delta)
        self.weight_decay = check_number("weight_decay", weight_decay)
        self.noise_scale = None if noise_scale is None else check_number("noise_scale", noise_scale)
        self.max_passes = check_count("max_passes", max_passes)
        self.noise_seed = None if noise_seed is None else check_count("noise_seed", noise_seed, least=0)


class SolvedHead(NoisyHead):
    """Solves to a tolerance and adds noise. With `max_forget`, a subclass's `FixedSteps` is the head instead."""

    fixed_steps: type["FixedSteps[Any]"]

    def __init__(self, *, max_forget: int | None, retain_sensitivity: bool, **options: Any) -> None:
        super().__init__(**options)
        self.max_forget = None if max_forget is None else check_count("max_forget", max_forget)
        if not isinstance(retain_sensitivity, bool):
            raise ValueError(f"`retain_sensitivity` must be True or False, but got {retain_sensitivity!r}.")
        self.retain_sensitivity = retain_sensitivity
        self.tolerance = (self.noise_scale or DEFAULT_NOISE) * self.mu * self.weight_decay / 2
        if max_forget is not None:
            if retain_sensitivity:
                raise ValueError("`retain_sensitivity` applies to the tolerance bound. Leave out `max_forget`.")
            self.needs = replace(self.needs, additions=Additions.UNDER_KNOWN_IDS)
        elif self.tolerance < LEAST_TOLERANCE:
            factor = 1.01 * LEAST_TOLERANCE / self.tolerance
            raise ValueError(
                f"ε = {self.epsilon:g} needs a gradient below {self.tolerance:.2g}, which float64 cannot confirm. Use "
                f"`weight_decay` ≥ {self.weight_decay * factor:.3g}, or `noise_scale` ≥ "
                f"{(self.noise_scale or DEFAULT_NOISE) * factor:.3g}."
            )

    @property
    def head(self) -> Head:
        return self if self.max_forget is None else self.fixed_steps(self, self.max_forget)

    def calibrate(self, problem: dict[str, Any]) -> dict[str, Any]:
        """With `max_forget`: as `FixedSteps.calibrate`."""
        return self.fixed_steps(self, problem["max_forget"]).calibrate(problem)

    def fixed_parameters(self, outputs: int, rows: int) -> dict[str, Any]:
        """With `max_forget`: the parameters of every certificate for a head that is trained on that many rows."""
        if rows <= (self.max_forget or 0):
            raise UnlearningError(f"`max_forget` is {self.max_forget:,}, but it must be below the {rows:,} rows.")
        problem = {"loss": "logistic" if outputs == 1 else "softmax", "weight_decay": self.weight_decay}
        return self.calibrate(problem | {"num_samples": rows, "max_forget": self.max_forget})

    def check_head(self, outputs: int, rows: int) -> None:
        if self.retain_sensitivity and outputs > 1:
            raise UnlearningError(
                "`retain_sensitivity` holds for a single logit only. For two classes, set num_classes=1."
            )

    def check_request(self, notes: Mapping[str, Any], outputs: int, retained: int) -> None:
        self.check_head(outputs, retained)  # the tolerance bound holds from any start

    def objective(self, task: Task) -> Objective:
        """F_R: the mean loss on the rows that stay, with the weight decay."""
        return head_objective(task.rows, task.outputs, self.weight_decay)

    def start(self, task: Task) -> Tensor:
        """The weights that the latest release kept, or zeros.

        Fixed steps keep them without noise. A fit that began there would be no post-processing of a certified model.
        """
        usable = "weights" in task.files and not (task.fitting and "num_samples" in task.notes)
        return task.load("weights")["weights"].clone() if usable else self.objective(task).zeros()

    def solve_to_tolerance(self, task: Task, curvature: Curvature | None = None) -> Release:
        """Reach ‖∇F_R‖ ≤ t, and add noise of σ = 2t/(λμ*). Only the noisy weights are kept."""
        objective = self.objective(task)
        solution = minimise(objective, self.start(task), self.tolerance, self.max_passes, curvature)
        parameters: dict[str, Any] = {
            "bound": "tolerance",
            "loss": objective.loss_name,
            "weight_decay": self.weight_decay,
            "tolerance": self.tolerance,
            "noise_scale": self.noise_scale or DEFAULT_NOISE,
        }
        if self.retain_sensitivity:
            least = parameters["least_eigenvalue"] = _least_eigenvalue(task)
            parameters["noise_scale"] *= self.weight_decay / strong_convexity(self.weight_decay, self.tolerance, least)
        weights = task.noised(solution.weights, parameters["noise_scale"])
        reference = "Training on the cached features of the retained rows to the same tolerance, with the same noise."
        return Release(
            weights, parameters, reference, keep={"weights": {"weights": weights}}, cost={"residual": solution.residual}
        )


@dataclass
class FixedSteps(Head, Generic[Solved]):
    """A published update of a set length, whose noise is fixed before training for at most `max_forget` rows."""

    method: Solved  # whose arguments it takes
    max_forget: int

    @abstractmethod
    def calibrate(self, problem: dict[str, Any]) -> dict[str, Any]:
        """`problem` and the bound, tolerance and noise scale that reach ε, or a refusal."""

    def irreplaceable(self, fitting: bool) -> Collection[str]:
        return () if fitting else ("weights",)

    def check_head(self, outputs: int, rows: int) -> None:
        self.method.fixed_parameters(outputs, rows)

    def check_request(self, notes: Mapping[str, Any], outputs: int, retained: int) -> None:
        remedy = "Leave out `max_forget` to solve to a tolerance instead, which has no cap"
        if "num_samples" not in notes or not same_settings(
            notes, self.method.fixed_parameters(outputs, notes["num_samples"])
        ):
            trained = f"fitted with {dict(notes)}" if "num_samples" in notes else "last solved to a tolerance"
            raise UnlearningError(f"Fixed steps need the settings of `fit`, but this head was {trained}. {remedy}.")
        if (total := notes["num_samples"] - retained) > self.max_forget:
            raise UnlearningError(
                f"This request brings the forgotten rows to {total:,}, and the noise was set for `max_forget` = "
                f"{self.max_forget:,}. {remedy}."
            )

    def noised(self, task: Task, weights: Tensor, parameters: dict[str, Any], **kept: Any) -> Release:
        """The release of these weights. `kept` are its `keep` and `leftovers`."""
        noisy = task.noised(weights, parameters["noise_scale"])
        return Release(noisy, parameters, _FIXED_REFERENCE, notes=parameters, **kept)


def same_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether two sets of parameters agree, but for the last digits that another SciPy may change."""
    return all(
        abs(stored.get(name, 0) - value) <= 1e-9 * value if isinstance(value, float) else stored.get(name) == value
        for name, value in wanted.items()
    )


def _least_eigenvalue(task: Task) -> float:
    """Of XᵀX/n on the retained rows, rounded down. The sums are exact, so no forgotten row leaves a trace in it."""
    gram = summaries.gram_matrix(summaries.accumulate({}, task.rows, summaries.gram_terms))
    return max(0.0, float(torch.linalg.eigvalsh(gram / len(task.rows))[0]) - 1e-12)
