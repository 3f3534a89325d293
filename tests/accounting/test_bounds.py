"""The constants and the counts that the bounds rest on, each against a derivation of its own."""

import math

import numpy as np
import pytest

from lightning_unlearn.accounting import GradientClipping, RenyiAccountant, SampledGaussian
from lightning_unlearn.accounting.bounds import descent_steps, newton_step, tolerance
from lightning_unlearn.accounting.langevin import DecayingRenyi, head_chain
from lightning_unlearn.accounting.losses import LOSSES
from lightning_unlearn.accounting.sampled import _Mixture, epoch_steps, snapshot_steps
from lightning_unlearn.accounting.stretches import as_stretches, forgotten_in, head
from tests.accounting.oracles import exact_mu

HEAD = {"loss": "softmax", "weight_decay": 0.2, "tolerance": 1e-3, "num_samples": 90, "max_forget": 7}


def test_the_loss_constants_are_the_greatest_derivatives():
    p = np.linspace(0, 1, 100_001)
    greatest = [p.max(), (p * (1 - p)).max(), (p * (1 - p) * (1 - 2 * p)).max()]
    assert list(vars(LOSSES["logistic"]).values()) == pytest.approx(greatest)
    # Softmax is at its worst between two classes, where a unit step moves the logits' difference by √2.
    stretched = [value * math.sqrt(2) ** order for order, value in enumerate(greatest, 1)]
    assert list(vars(LOSSES["softmax"]).values()) == pytest.approx(stretched)


def test_the_fixed_steps_follow_their_formulas():
    smooth, error, pull = 0.5 + 0.2, 1e-3 / 0.2, 2 * math.sqrt(2) * 7 / 0.2
    assert newton_step.distance(HEAD) == pytest.approx(math.sqrt(6) / 9 * (pull / 90 + error) ** 2 / 0.4 + error)
    step = descent_steps.step_size(HEAD)
    assert 1 - step * 0.2 == pytest.approx(step * smooth - 1)  # the flattest and the steepest direction shrink alike
    distances = [error + (1 - step * 0.2) ** steps * (error + pull / 83) for steps in range(1, 9)]
    for steps, distance in enumerate(distances, 1):
        assert descent_steps.distance(HEAD | {"steps": steps}) == pytest.approx(distance)
        assert [descent_steps.least_steps(HEAD, distance * side) for side in (1.001, 0.999)] == [steps, steps + 1]
    assert descent_steps.least_steps(HEAD, 100.0) == 1


def test_the_cap_leaves_a_row():
    assert newton_step.distance(HEAD | {"num_samples": 8}) > 0
    with pytest.raises(ValueError, match="num_samples"):
        newton_step.distance(HEAD | {"num_samples": 7})


def test_retained_rows_add_curvature_for_a_single_logit_only():
    settings = {"weight_decay": 0.3, "tolerance": 0.06, "least_eigenvalue": 0.4}
    radius = math.sqrt(2 * math.log(2) / 0.3) + 0.2
    curvature = 0.3 + 0.4 / (2 * math.cosh(radius / 2)) ** 2
    assert tolerance.distance(settings | {"loss": "logistic"}) == pytest.approx(0.12 / curvature)
    for wrong in ({"loss": "softmax"}, {"loss": "logistic", "least_eigenvalue": 1.0}):
        with pytest.raises(ValueError, match=r"single logit|below 1"):
            tolerance.distance(settings | wrong)


@pytest.mark.parametrize(("outputs", "smoothness", "gradient"), [(1, 0.25, 1), (2, 0.5, 2**0.5), (3, 0.5, 2**0.5)])
def test_a_heads_chain_has_the_constants_of_its_loss(outputs, smoothness, gradient):
    chain = head_chain(outputs, 50, 3, 2, 0.2, None)
    assert (chain.strong_convexity, chain.smoothness, chain.lipschitz) == (0.2, smoothness + 0.2, gradient)
    assert chain.lr * chain.smoothness == pytest.approx(1)
    variance = sum(2 * chain.lr * 0.3**2 * (1 - chain.lr * 0.2) ** (2 * step) for step in range(3))
    assert chain.noise_level(0.3) == pytest.approx(math.sqrt(variance))
    assert chain.published(0.3).start == pytest.approx(4 * 2**2 * gradient**2 / (0.2 * 0.3**2 * 50**2))
    default = head_chain(outputs, 50, 3, 2, None, 0.7)
    assert (default.strong_convexity, default.lr) == (1e-3, 0.7)
    with pytest.raises(ValueError, match="leaves none"):
        head_chain(outputs, 50, 3, 50, None, None)


def test_a_divergence_cannot_be_negative_or_grow():
    assert DecayingRenyi(0, 0).epsilon(delta=1e-5, steps=0) == pytest.approx(0, abs=1e-12)
    for wrong in ((-1, 1), (1, -1)):
        with pytest.raises(ValueError, match="at least 0"):
            DecayingRenyi(*wrong)
    with pytest.raises(ValueError, match="epsilon"):
        DecayingRenyi(1, 1).steps(epsilon=math.inf, delta=1e-5)


def test_rounding_never_lowers_mu():
    for settings in ((1.0, 10.0, 1e-3, 0.0), (0.3, 0.7, 0.1, 0.9)):
        mu = RenyiAccountant(GradientClipping(*settings)).mu(noise_scale=1.7, steps=13)
        assert 1e-13 < mu / exact_mu(*settings, 1.7, 13) - 1 < 3e-13


def test_the_counts_of_a_chain():
    stretches = as_stretches([(4, 50), (0, 49), (2, 47), (1, 47)])
    assert forgotten_in(stretches, 45) == ((4, 5), (3, 2))
    assert [head(stretches, count) for count in (0, 3, 5)] == [(), ((3, 50),), ((4, 50), (1, 47))]
    assert [epoch_steps(rows, 8) for rows in (1, 8, 9, 48)] == [1, 1, 2, 6]
    assert (snapshot_steps(10, 4), snapshot_steps(3, 16)) == ([2, 5, 7, 10], [1, 2, 3])


@pytest.mark.parametrize(
    ("rate", "stretches", "sigma", "delta", "issued"),
    [
        (0.01, [(2000, 1)], 2.0, 1e-05, 0.90031952),
        (0.3, [(1, 5)], 2.0, 0.001, 3.623021808),
        (0.001, [(1000000, 3), (100000, 1)], 4.0, 1e-10, 4.903921408),
        (0.5, [(20, 3000)], 5000.0, 1e-05, 6.184397341),
        (0.9, [(3, 2)], 0.3, 1e-20, 171.4720172),
        (1e-06, [(1000000000, 1)], 1.0, 1e-05, 0.134650997),
        (0.05, [(4, 1)], 30.0, 0.01, 0.0),
        (0.0001, [(10, 1)], 2000.0, 1e-09, 0.007146319038),
        (0.5, [(2, 40)], 0.001, 1e-05, 1600241258.0),
        (0.02, [(50, 400)], 30.0, 1e-06, 10.37974754),
    ],
)
def test_epsilon_is_still_what_stored_certificates_state(rate, stretches, sigma, delta, issued):
    """Release 0.1.0 computed these. Another grid would be as sound, but `verify` would reject what was issued."""
    found = SampledGaussian(rate, stretches).epsilon(delta=delta, noise_multiplier=sigma)
    assert found == pytest.approx(issued, rel=5e-7)


def test_the_tails_that_are_cut_off_count_as_failures():
    mixture = _Mixture.of(0.05, 40, 2.0, tail=1e-3)
    assert mixture.dropped > 0
    for direction in mixture.losses(0.05):
        assert direction.masses.sum() + direction.infinite == pytest.approx(1, abs=1e-9)


def test_float32_settings_are_accounted_in_float64():
    settings = np.float32([0.3, 0.7, 0.1, 0.9])
    found = GradientClipping(*settings).sensitivity(13)
    assert float(found) == GradientClipping(*settings.tolist()).sensitivity(13)
