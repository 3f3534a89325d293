import math
import re

import numpy as np
import pytest
from scipy.special import ndtr

from lightning_unlearn.accounting import GradientClipping, RenyiAccountant
from lightning_unlearn.accounting.bounds import find_bound
from lightning_unlearn.errors import UnlearningError
from tests.accounting.oracles import exact_delta, exact_mu

DELTA = 1e-5
PLAIN = RenyiAccountant(GradientClipping(model_clip=1.0, grad_clip=10.0, lr=1e-3, weight_decay=0.0))

# (C₀, C_g, η, λ), ε, T and the least s; then a larger s with its ε, Rényi divergence of order 8 and least T.
# The first row's T = 25 meets its target by one part in 1e12, which limits how far the accountant may round.
REFERENCE = [
    ((1, 10, 1e-3, 0), 1, 100, 1.49225265393, 1.86531581741, 0.78301742621, 0.183939595916, 25),
    ((1, 10, 1e-3, 0), 1, 1, 7.53587590233, 9.41984487791, 0.783017426211, 0.183939595916, 1),
    ((0.01, 10, 1e-4, 750), 1, 6, 0.0408990252247, 0.0511237815308, 0.783017426211, 0.183939595916, 3),
    ((20, 10, 0.01, 50), 1, 11, 1.35479983645, 1.69349979556, 0.78301742621, 0.183939595916, 9),
    ((10, 1, 0.01, 90), 0.5, 5, 0.156877298878, 0.196096623597, 0.392063785163, 0.0517730380724, 4),
    ((5, 1, 0.1, 10), 8, 3, 0.12004581444, 0.15005726805, 6.12647587042, 7.10568435955, 1),
    ((5, 1, 0.1, 15), 2, 7, 0.820203839463, 1.02525479933, 1.56033187542, 0.643978488086, 6),
    ((1, 1, 1e-3, 1e-9), 30, 1000, 0.0271601888953, 0.0339502361191, 22.1669885653, 55.5257426122, 251),
    ((3, 0.5, 0.01, 0.01), 1, 10**6, 5.27577795478, 6.59472244347, 0.783017426211, 0.183939595917, 12),
]


def random_mechanisms(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        model_clip, grad_clip, lr = 10 ** random.uniform([-3, -2, -4], [2, 2, 0])
        product = random.choice([0, 1, 10 ** random.uniform(-14, 0), random.uniform(0, 2)])
        yield (model_clip, grad_clip, lr, product / lr), 10 ** random.uniform(-2, 2), int(10 ** random.uniform(0, 6))


@pytest.mark.parametrize(("settings", "epsilon", "steps", "least", "more", "smaller", "rdp", "fewest"), REFERENCE)
def test_reference_values(settings, epsilon, steps, least, more, smaller, rdp, fewest):
    accountant = RenyiAccountant(GradientClipping(*settings))
    assert accountant.noise_scale(epsilon=epsilon, delta=DELTA, steps=steps) == pytest.approx(least, rel=1e-8)
    assert accountant.epsilon(delta=DELTA, noise_scale=more, steps=steps) == pytest.approx(smaller, rel=1e-8)
    assert accountant.rdp(order=8, noise_scale=more, steps=steps) == pytest.approx(rdp, rel=1e-8)
    assert accountant.steps(epsilon=epsilon, delta=DELTA, noise_scale=more) == fewest


def test_noise_is_safe_and_tight_against_mpmath():
    for settings, epsilon, steps in random_mechanisms(200):
        accountant = RenyiAccountant(GradientClipping(*settings))
        noise_scale = accountant.noise_scale(epsilon=epsilon, delta=DELTA, steps=steps)
        mu = exact_mu(*settings, noise_scale, steps)
        assert exact_delta(mu, epsilon) <= DELTA < exact_delta(mu * (1 + 1e-6), epsilon)
        assert mu <= accountant.mu(noise_scale=noise_scale, steps=steps)
        assert accountant.epsilon(delta=DELTA, noise_scale=noise_scale, steps=steps) <= epsilon
        assert accountant.steps(epsilon=epsilon, delta=DELTA, noise_scale=noise_scale) <= steps


def test_least_steps_equal_those_of_a_full_scan():
    for settings, epsilon, steps in random_mechanisms(60):
        accountant, steps = RenyiAccountant(GradientClipping(*settings)), steps % 40 + 1
        noise_scale = 1.001 * accountant.noise_scale(epsilon=epsilon, delta=DELTA, steps=steps)
        first = next(t for t in range(1, 41) if exact_delta(exact_mu(*settings, noise_scale, t), epsilon) <= DELTA)
        assert accountant.steps(epsilon=epsilon, delta=DELTA, noise_scale=noise_scale) == first


def test_a_window_of_one_step_is_found():
    noise_scale = PLAIN.noise_scale(epsilon=1, delta=DELTA, steps=100)
    assert PLAIN.steps(epsilon=1, delta=DELTA, noise_scale=noise_scale) == 100
    assert all(PLAIN.epsilon(delta=DELTA, noise_scale=noise_scale, steps=steps) > 1 for steps in (99, 101))


@pytest.mark.parametrize("weight_decay", [0, 1, 50, 1000])
def test_an_unreachable_target_names_values_that_reach_it(weight_decay):
    accountant = RenyiAccountant(GradientClipping(1, 10, 1e-3, weight_decay))
    with pytest.raises(UnlearningError, match="No number of steps") as refusal:
        accountant.steps(epsilon=1, delta=DELTA, noise_scale=1e-3)
    steps, reached, needed = map(float, re.findall(r"=([\d.e+-]*\d)", str(refusal.value))[-3:])
    assert 0.99 < accountant.epsilon(delta=DELTA, noise_scale=needed, steps=int(steps)) <= 1
    assert accountant.steps(epsilon=reached, delta=DELTA, noise_scale=1e-3) <= steps


def test_the_renyi_curve_and_its_conversion_agree_with_opacus():
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent

    noise_scale = PLAIN.noise_scale(epsilon=1, delta=DELTA, steps=100)
    orders = np.arange(1.5, 100, 0.25)
    curve = np.array([PLAIN.rdp(order=order, noise_scale=noise_scale, steps=100) for order in orders])
    # At T = C₀/(ηC_g) the run is 100 Gaussian mechanisms, each of sensitivity 2C₀/T + 2ηC_g.
    assert curve == pytest.approx(compute_rdp(q=1, noise_multiplier=noise_scale / 0.04, steps=100, orders=orders))
    assert 1 < get_privacy_spent(orders=orders, rdp=curve, delta=DELTA)[0] < 1.1
    assert get_privacy_spent(orders=orders, rdp=curve / 1.09**2, delta=DELTA)[0] < 1


@pytest.mark.parametrize("weight_decay", [0, 2, 10, 15])
def test_a_simulated_pair_of_runs_attains_the_bound(weight_decay):
    model_clip, grad_clip, lr, steps, epsilon, delta, runs = 1.0, 2.0, 0.1, 5, 1.0, 0.05, 200_000
    accountant = RenyiAccountant(GradientClipping(model_clip, grad_clip, lr, weight_decay))
    noise_scale = accountant.noise_scale(epsilon=epsilon, delta=delta, steps=steps)
    random = np.random.default_rng(0)

    def last_iterates(side):
        weights = np.full(runs, np.clip(100.0 * side, -model_clip, model_clip))
        for _ in range(steps):
            side *= -1 if lr * weight_decay > 1 else 1  # the worst gradient follows the overshoot
            gradient = np.clip(-100.0 * side, -grad_clip, grad_clip)
            weights += -lr * (gradient + weight_decay * weights) + noise_scale * random.standard_normal(runs)
        return weights

    low, high = sorted([last_iterates(1), last_iterates(-1)], key=np.mean)
    mu = accountant.mu(noise_scale=noise_scale, steps=steps)
    assert (high.mean() - low.mean()) / low.std() == pytest.approx(mu, rel=0.02)
    threshold = low.mean() + low.std() * (epsilon / mu + mu / 2)  # where the likelihood ratio is e^ε
    assert np.mean(low > threshold) == pytest.approx(ndtr(-epsilon / mu - mu / 2), abs=0.002)
    assert np.mean(high > threshold) - math.exp(epsilon) * np.mean(low > threshold) == pytest.approx(delta, abs=0.005)


def test_an_expanding_step_is_refused():
    with pytest.raises(ValueError, match=r"at most 2: lower `lr` to 0\.04"):
        GradientClipping(1, 1, lr=0.1, weight_decay=25)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1, None, True])
@pytest.mark.parametrize("name", ["model_clip", "grad_clip", "lr", "weight_decay"])
def test_bad_settings(name, bad):
    with pytest.raises(ValueError, match=name):
        GradientClipping(**{"model_clip": 1, "grad_clip": 1, "lr": 0.1, name: bad})


@pytest.mark.parametrize(
    "bad", [{"steps": 0}, {"steps": 2.5}, {"steps": 10**400}, {"noise_scale": 0}, {"order": 0.5}, {"order": math.nan}]
)
def test_bad_questions(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PLAIN.rdp(**{"order": 2, "noise_scale": 1, "steps": 1, **bad})


def test_a_certificates_parameters_give_its_epsilon():
    bound = find_bound("gradient_clipping")
    parameters = {"model_clip": 20, "grad_clip": 10, "lr": 0.01, "weight_decay": 50, "steps": 11}
    assert bound.KIND == "certified"
    assert bound.epsilon({**parameters, "noise_scale": 1.69349979556}, DELTA) == pytest.approx(0.78301742621)
