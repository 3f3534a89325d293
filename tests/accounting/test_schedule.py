import itertools
import math
import re
from dataclasses import asdict

import numpy as np
import pytest

from lightning_unlearn.accounting.bounds import gradient_clipping
from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.accounting.schedule import calibrate
from lightning_unlearn.errors import UnlearningError
from tests.accounting.oracles import exact_delta, exact_mu

NAMES = ("steps", "noise_scale", "model_clip", "grad_clip", "lr")
SUBSETS = [subset for size in range(6) for subset in itertools.combinations(NAMES, size)]


def solve(epsilon=1.0, **given):
    schedule = calibrate(epsilon, 1e-5, noise_level=0.01, **given)
    assert given.items() <= asdict(schedule).items()
    assert gradient_clipping.epsilon(asdict(schedule), 1e-5) <= epsilon
    assert exact_delta(exact_mu(**asdict(schedule)), epsilon) <= 1e-5
    return schedule


@pytest.mark.parametrize("weight_decay", [0.0, 5.0, 50.0, 100.0, 150.0])
def test_any_part_of_a_feasible_schedule_is_completed(weight_decay):
    feasible = {"steps": 30, "noise_scale": 4.0, "model_clip": 2.0, "grad_clip": 3.0, "lr": 0.01}
    for subset in SUBSETS:
        solve(weight_decay=weight_decay, **{name: feasible[name] for name in subset})


def test_random_values_are_completed_or_refused_with_values_that_work():
    random, refusals = np.random.default_rng(0), 0
    for subset in SUBSETS * 8:
        values = dict(zip(NAMES, 10 ** random.uniform([0, -4, -3, -3, -4], [4, 1, 2, 2, -1]), strict=True))
        values["steps"] = int(values["steps"])
        given = {name: values[name] for name in subset} | {"weight_decay": random.choice([0, 1e-4, 1, 10, 19])}
        try:
            solve(**given)
        except UnlearningError as refusal:
            refusals += 1
            assert "noise_scale" in given
            named = dict(re.findall(r"(\w+)=([\d.e+-]*\d)", str(refusal)))
            solve(**given | {"noise_scale": float(named["noise_scale"])})
            solve(float(named["epsilon"]), **given)
    assert refusals > 20


@pytest.mark.parametrize(
    "given", [{}, {"weight_decay": 100.0}, {"grad_clip": 1.0}, {"model_clip": 1e-4}, {"steps": 500}]
)
def test_defaults_spend_the_budget_at_the_noise_level(given):
    schedule = solve(**given)
    assert schedule.noise_level == pytest.approx(0.01)
    assert schedule.mu == pytest.approx(mu_for(1, 1e-5))
    assert schedule.steps == given.get("steps", 10)


@pytest.mark.parametrize("steps", [1, 10, 10**6])
def test_a_step_that_erases_the_start_leaves_the_budget_to_the_gradients(steps):
    schedule = solve(lr=0.1, weight_decay=10.0, steps=steps)
    assert math.isfinite(schedule.model_clip)
    assert 2 * schedule.lr * schedule.grad_clip == pytest.approx(mu_for(1, 1e-5) * 0.01)


def test_given_clips_set_the_noise_or_the_steps():
    clips = {"model_clip": 1.0, "grad_clip": 10.0, "lr": 1e-3}
    assert solve(**clips, steps=100).noise_scale == pytest.approx(1.49225265393)
    assert solve(**clips, noise_scale=1.87).steps == 25
    assert solve(**clips | {"grad_clip": 50.0}).steps == 20
    assert solve(**clips | {"grad_clip": 1e-6}).steps == 100


def test_a_given_noise_gets_the_steps_that_hide_a_given_model_clip():
    assert solve(model_clip=1.0, noise_scale=1.0).steps == math.ceil((2 / (0.9 * mu_for(1, 1e-5))) ** 2)


@pytest.mark.parametrize("name", [*NAMES, "weight_decay", "noise_level", "epsilon", "delta"])
@pytest.mark.parametrize("bad", [math.nan, -1, math.inf])
def test_bad_arguments(name, bad):
    with pytest.raises(ValueError, match=name):
        calibrate(**{"epsilon": 1, "delta": 1e-5, "noise_level": 0.01, name: bad})


def test_an_expanding_step_is_refused():
    with pytest.raises(ValueError, match="at most 2"):
        solve(lr=1.0, weight_decay=3.0)
