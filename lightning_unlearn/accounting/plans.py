"""What each method would promise and cost for one workload, from its bound alone.

A cost is that of one request, on average, over that of retraining the network.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.bounds import gradient_clipping
from lightning_unlearn.accounting.head_plans import head_plans
from lightning_unlearn.accounting.iterations import GradientClipping
from lightning_unlearn.accounting.langevin import (
    NETWORK_CLIP,
    NETWORK_LR,
    SNAPSHOTS,
    temperature_at,
)
from lightning_unlearn.accounting.sampled import SampledGaussian, snapshot_steps
from lightning_unlearn.accounting.schedule import calibrate
from lightning_unlearn.accounting.sharding import expected_cost, expected_merged_cost
from lightning_unlearn.accounting.stretches import Stretches, as_stretches, forgotten_in, head
from lightning_unlearn.accounting.workload import Plan, Workload

MILD_NOISE = 0.02  # of DP-SGD's summed noise against the longest possible path; docs/plan.md has the evidence
LEAST_SHARD = 5_000  # rows, below which a member has too little to learn from
WORTHWHILE = 0.5  # the cost above which preparing is not worth its loss of accuracy


def compare(work: Workload, schedule: Mapping[str, Any]) -> list[Plan]:
    """A plan for every method. `schedule` holds the given settings of noisy fine-tuning."""
    work = work.as_served()
    prepared = [_sisa(work), _merged_shards(work), _private_training(work), _langevin(work), *head_plans(work)]
    if work.trained:
        prepared = [replace(plan, obstacle="It must be there during training.") for plan in prepared]
    retrain = Plan("Retrain", "any", "exact", "The baseline.", cost=1.0, epsilon=0.0)
    ferrari = Plan("Ferrari", "any", "empirical", "It has no guarantee.", obstacle="It forgets a feature, not rows.")
    plans, rate = [_noisy_finetune(work, schedule), retrain, *prepared, ferrari], work.requests_per_month
    return [
        plan if rate is None or plan.cost is None else replace(plan, monthly_cost=rate * plan.cost) for plan in plans
    ]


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
        arguments=work.budget,
        parameters=asdict(schedule),
        curve=lambda noise, steps: RenyiAccountant(mechanism).epsilon(delta=work.delta, noise_scale=noise, steps=steps),
    )


def _sisa(work: Workload) -> Plan:
    obstacle = "An ensemble cannot generate." if work.generates else None
    if obstacle is None and work.rows < LEAST_SHARD * work.shards:
        obstacle = f"A shard has fewer than {LEAST_SHARD:,} rows: try fewer shards."
    return Plan(
        "SISA",
        "any",
        "exact",
        f"In a ShardedModule with shards={work.shards}. Each member learns from {work.rows // work.shards:,} rows, and "
        "a prediction runs them all.",
        cost=expected_cost(work.shards, work.slices, work.request_ids),
        epsilon=0.0,
        arguments={"slices": work.slices},
        parameters={"shards": work.shards, "slices": work.slices},
        obstacle=obstacle,
    )


def _merged_shards(work: Workload) -> Plan:
    sizes = {"shards": work.shards, "slices": work.slices}
    return Plan(
        "MergedShards",
        "any",
        "exact",
        f"Each shard fine-tunes on {work.rows // work.shards:,} rows, and their mean is one model to serve.",
        cost=expected_merged_cost(work.shards, work.slices, work.request_ids),
        epsilon=0.0,
        arguments=sizes,
        parameters=sizes,
        obstacle=None if work.pretrained else "It needs a pretrained start, or the shards learn what no mean keeps.",
    )


def _sampled_noise(work: Workload, rows: int) -> tuple[float, str, str | None]:
    """σ for that many rows, a sentence on what it does to training, and the obstacle if it is not mild."""
    sigma = SampledGaussian(work.sample_rate, [(work.steps, rows)]).noise_multiplier(**work.budget)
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
        arguments=work.budget | {"max_forget": work.forgotten},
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
        kept = run.latest(marks, **work.budget, noise_multiplier=sigma)
        stretches = as_stretches([*head(stretches, kept), (work.steps - kept, retained)])
        return work.steps - kept

    steps = work.mean_steps(request)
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
        arguments=work.budget | {"expected_forget": work.request_rows},
        parameters={"temperature": temperature_at(noise_scale, NETWORK_LR), "noise_multiplier": sigma},
        obstacle=obstacle,
    )
