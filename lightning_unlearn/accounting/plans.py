"""What each method would promise and cost for one workload, from its bound alone.

A cost is one request's arithmetic, on average, over that of retraining the network. A pass of the network over a row
counts as three multiply-adds for each parameter. Convolutions take more, which only favours the linear heads further.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.bounds import gradient_clipping
from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.accounting.iterations import GradientClipping
from lightning_unlearn.accounting.langevin import (
    NETWORK_CLIP,
    NETWORK_LR,
    SNAPSHOTS,
    head_chain,
    noise_scale_at,
    temperature_at,
)
from lightning_unlearn.accounting.sampled import SampledGaussian, epoch_steps, snapshot_steps
from lightning_unlearn.accounting.schedule import calibrate
from lightning_unlearn.accounting.sharding import expected_cost
from lightning_unlearn.accounting.stretches import Stretches, as_stretches, forgotten_in, head
from lightning_unlearn.errors import check_count

MILD_NOISE = 0.02  # of DP-SGD's summed noise against the longest possible path; docs/plan.md has the evidence
LEAST_SHARD = 5_000  # rows, below which a member has too little to learn from
WORTHWHILE = 0.5  # the cost above which preparing is not worth its loss of accuracy
_SIMULATED = 12  # requests; later ones are taken to cost as much as the last half of these
_HEAD_NOISE = 0.05  # the default of `Newton` and `DescentToDelete`
_DENSE_WEIGHTS = 8192  # up to which `Newton` keeps the whole Hessian


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A training, its budget and the requests that it expects. `features` says that a frozen backbone would do."""

    epsilon: float
    delta: float
    rows: int
    parameters: int
    epochs: int
    batch_size: int
    requests: int
    request_rows: int
    shards: int
    slices: int
    features: int | None
    classes: int
    head_steps: int
    trained: bool

    def __post_init__(self) -> None:
        mu_for(self.epsilon, self.delta)
        for name, value in asdict(self).items():
            if name not in ("epsilon", "delta", "trained") and value is not None and check_count(name, value) > 10**15:
                raise ValueError(f"`{name}` must be at most 1e15, but got {value}.")
        if self.forgotten >= self.rows:
            raise ValueError(f"The requests would forget {self.forgotten:,} of {self.rows:,} rows, and leave none.")

    @property
    def forgotten(self) -> int:
        """Rows, over all the requests."""
        return self.requests * self.request_rows

    @property
    def sample_rate(self) -> float:
        """q."""
        return 1 / epoch_steps(self.rows, self.batch_size)

    @property
    def steps(self) -> int:
        """Of one training."""
        return self.epochs * epoch_steps(self.rows, self.batch_size)

    def share(self, multiply_adds: float) -> float:
        """Of one retraining."""
        return multiply_adds / (3 * self.parameters * self.rows * self.epochs)


@dataclass(frozen=True)
class Plan:
    """One method's figures. `None` stands for one that it does not have, or that the workload does not settle.

    Attributes:
        model: `any` or `probe`.
        noise_scale: s, the standard deviation of one step's noise in each value.
        steps: T, the noisy steps or passes of a request; for `PrivateTraining`, of the training.
        capacity: The most rows that it can ever forget, or `None` for any number.
        arguments: For the callback, to get these figures.
        obstacle: Why it is not recommended for this workload, whatever it costs.
        curve: ε at a noise scale and a number of steps.
    """

    method: str
    model: str
    kind: str
    note: str
    noise_scale: float | None = None
    steps: int | None = None
    cost: float | None = None
    capacity: int | None = None
    epsilon: float | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    obstacle: str | None = None
    curve: Callable[[float, int], float] | None = None


def compare(work: Workload, schedule: Mapping[str, Any]) -> list[Plan]:
    """A plan for every method. `schedule` holds the given settings of noisy fine-tuning."""
    prepared = [_sisa(work), _private_training(work), _langevin(work), *_heads(work)]
    if work.trained:
        prepared = [replace(plan, obstacle="It must be there during training.") for plan in prepared]
    retrain = Plan("Retrain", "any", "exact", "The baseline.", cost=1.0, epsilon=0.0)
    ferrari = Plan("Ferrari", "any", "empirical", "It has no guarantee.", obstacle="It forgets a feature, not rows.")
    return [_noisy_finetune(work, schedule), retrain, *prepared, ferrari]


def recommend(plans: list[Plan]) -> tuple[Plan, str]:
    """One of the plans, and the reason."""
    open_plans = [plan for plan in plans if plan.obstacle is None and plan.cost is not None]
    for plan in open_plans:
        if plan.method == "Ridge":
            return plan, (
                "It is exact, reads no retained row, and is the most accurate of the exact heads. Put it on "
                "LayerFeatures(backbone, example=batch): several layers are far more accurate than the last alone."
            )
    best = min(open_plans, key=lambda plan: plan.cost or 0.0)
    if (best.cost or 0.0) <= WORTHWHILE:
        return best, "It is the cheapest that should keep most of the accuracy. Check that on your data."
    retrain = next(plan for plan in plans if plan.method == "Retrain")
    return retrain, "No method that is open to this workload saves half of a retraining, and this one is exact."


def _budget(work: Workload) -> dict[str, float]:
    return {"epsilon": work.epsilon, "delta": work.delta}


def _noisy_finetune(work: Workload, given: Mapping[str, Any]) -> Plan:
    schedule = calibrate(work.epsilon, work.delta, **given)
    mechanism = GradientClipping(schedule.model_clip, schedule.grad_clip, schedule.lr, schedule.weight_decay)
    return Plan(
        "NoisyFinetune",
        "any",
        gradient_clipping.KIND,
        f"It needs no preparation and saves no training. Each weight ends with noise of {schedule.noise_level:.3g}, "
        f"and what survives of the old model is at most {schedule.mu / (2 * math.sqrt(work.parameters)):.2g} of that.",
        schedule.noise_scale,
        schedule.steps,
        cost=1 + schedule.steps / work.steps,
        epsilon=gradient_clipping.epsilon(asdict(schedule), work.delta),
        arguments=_budget(work),
        parameters=asdict(schedule),
        curve=lambda noise, steps: RenyiAccountant(mechanism).epsilon(delta=work.delta, noise_scale=noise, steps=steps),
    )


def _sisa(work: Workload) -> Plan:
    small = work.rows < LEAST_SHARD * work.shards
    return Plan(
        "SISA",
        "any",
        "exact",
        f"In a ShardedModule with shards={work.shards}. Each member learns from {work.rows // work.shards:,} rows, and "
        "a prediction runs them all.",
        cost=expected_cost(work.shards, work.slices, work.request_rows),
        epsilon=0.0,
        arguments={"slices": work.slices},
        parameters={"shards": work.shards, "slices": work.slices},
        obstacle=f"A shard has fewer than {LEAST_SHARD:,} rows: try fewer shards." if small else None,
    )


def _sampled_noise(work: Workload, rows: int) -> tuple[float, str, str | None]:
    """σ for that many rows, a sentence on what it does to training, and the obstacle if it is not mild."""
    sigma = SampledGaussian(work.sample_rate, [(work.steps, rows)]).noise_multiplier(**_budget(work))
    ratio = sigma * math.sqrt(work.parameters / work.steps) / (work.sample_rate * work.rows)
    note = f"The noise multiplier is {sigma:.3g}, and the summed noise is {ratio:.2g} of the longest possible path."
    return (
        sigma,
        note,
        f"Above {MILD_NOISE:g} of that path, expect a clear loss of accuracy." if ratio > MILD_NOISE else None,
    )


def _private_training(work: Workload) -> Plan:
    sigma, note, obstacle = _sampled_noise(work, work.forgotten)
    batch = work.sample_rate * work.rows

    def curve(noise: float, steps: int) -> float:
        run = SampledGaussian(work.sample_rate, [(steps, work.forgotten)])
        return run.epsilon(delta=work.delta, noise_multiplier=noise * batch / NETWORK_CLIP)

    noise_scale = sigma * NETWORK_CLIP / batch
    return Plan(
        "PrivateTraining",
        "any",
        "certified",
        note,
        noise_scale,
        work.steps,
        cost=0.0,
        capacity=work.forgotten,
        epsilon=curve(noise_scale, work.steps),
        arguments=_budget(work) | {"max_forget": work.forgotten},
        parameters={"noise_multiplier": sigma, "sample_rate": work.sample_rate, "grad_clip": NETWORK_CLIP},
        obstacle=obstacle,
        curve=curve,
    )


def _langevin(work: Workload) -> Plan:
    sigma, note, obstacle = _sampled_noise(work, work.request_rows)
    marks = snapshot_steps(work.steps, SNAPSHOTS)
    stretches: Stretches = ((work.steps, work.rows),)

    def request(retained: int) -> int:
        nonlocal stretches
        run = SampledGaussian(work.sample_rate, forgotten_in(stretches, retained))
        kept = run.latest(marks, **_budget(work), noise_multiplier=sigma)
        stretches = as_stretches([*head(stretches, kept), (work.steps - kept, retained)])
        return work.steps - kept

    steps = _mean_steps(work, request)
    noise_scale = NETWORK_LR * sigma * NETWORK_CLIP / (work.sample_rate * work.rows)
    return Plan(
        "Langevin",
        "any",
        "certified",
        f"The first request is free, and later ones go back to a snapshot. {note}",
        noise_scale,
        round(steps),
        cost=steps / work.steps,
        epsilon=work.epsilon,
        arguments=_budget(work) | {"expected_forget": work.request_rows},
        parameters={"temperature": temperature_at(noise_scale, NETWORK_LR), "noise_multiplier": sigma},
        obstacle=obstacle,
    )


def _mean_steps(work: Workload, request: Callable[[int], int]) -> float:
    """The average over the workload's requests. `request` takes the rows that stay, and is called in order."""
    steps = [request(work.rows - (index + 1) * work.request_rows) for index in range(min(work.requests, _SIMULATED))]
    return (sum(steps) + (work.requests - len(steps)) * fmean(steps[len(steps) // 2 :])) / work.requests


def _heads(work: Workload) -> list[Plan]:
    width, classes = (work.features or 0) + 1, work.classes
    one_pass = 2 * work.rows * width * classes

    def exact(method: str, multiply_adds: float) -> Plan:
        note = "It subtracts the rows from integer sums."
        return Plan(method, "probe", "exact", note, cost=work.share(multiply_adds), epsilon=0.0)

    def solved(method: str, kind: str, passes: int, noise: float | None, note: str) -> Plan:
        note = f"{note} The passes over the features are an estimate."
        cost = work.share(passes * one_pass)
        return Plan(method, "probe", kind, note, noise, passes, cost, epsilon=work.epsilon, arguments=_budget(work))

    newton_passes = 5 if width * classes <= _DENSE_WEIGHTS else 100
    plans = [
        exact("Ridge", width**3 / 3 + width**2 * (classes + work.request_rows)),
        exact("NearestCentroid", width * (classes + work.request_rows)),
        exact("NaiveBayes", 2 * width * (classes + work.request_rows)),
        solved("Newton", "certified", newton_passes, _HEAD_NOISE, "Its stored curvature is a leftover."),
        solved("DescentToDelete", "certified", 200, _HEAD_NOISE, "It has no leftovers."),
        solved("CertifiedRemoval", "conditional", 100, None, "It retrains the head whenever its budget is spent."),
        _convex_langevin(work, one_pass),
    ]
    obstacle = "It needs a frozen backbone: give its number of features if one would do."
    return plans if work.features else [replace(plan, cost=None, obstacle=obstacle) for plan in plans]


def _convex_langevin(work: Workload, one_pass: float) -> Plan:
    first = chain = head_chain(work.classes, work.rows, work.head_steps, work.request_rows, None, None)
    temperature = first.temperature(**_budget(work), steps=0) * (1 + 1e-12)
    noise_scale = noise_scale_at(temperature, first.lr)

    def request(retained: int) -> int:
        nonlocal chain
        chain = replace(chain, num_forgotten=work.rows - retained)
        steps = RenyiAccountant(chain).steps(**_budget(work), noise_scale=noise_scale)
        chain = replace(chain, since=(*chain.since, (steps, retained)))
        return steps

    steps = _mean_steps(work, request)
    at_once = RenyiAccountant(replace(first, num_forgotten=work.forgotten))
    level = first.noise_level(temperature)
    return Plan(
        "Langevin",
        "probe",
        "certified",
        f"Training takes {work.head_steps:,} passes, and leaves noise of up to {level:.2g} in a logit.",
        noise_scale,
        round(steps),
        cost=work.share(steps * one_pass),
        epsilon=work.epsilon,
        arguments=_budget(work) | {"expected_forget": work.request_rows},
        parameters={"temperature": temperature, "lr": first.lr, "weight_decay": first.strong_convexity},
        curve=lambda noise, steps: at_once.epsilon(delta=work.delta, noise_scale=noise, steps=steps),
    )
