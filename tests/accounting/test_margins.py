"""Where a bound rounds, searches or cuts off, it ends on the safe side."""

import math

import numpy as np
import pytest
from scipy import stats

from lightning_unlearn.accounting import (
    ConvexLangevin,
    GradientClipping,
    RenyiAccountant,
    SampledGaussian,
    privacy_losses,
    sampled,
)
from lightning_unlearn.accounting.gaussian import epsilon_for, mu_for
from lightning_unlearn.accounting.iterations import check_steps
from lightning_unlearn.accounting.langevin import DecayingRenyi
from lightning_unlearn.accounting.privacy_losses import Losses, composed_epsilon
from tests.accounting.oracles import exact_delta


def test_epsilon_covers_an_error_in_the_last_digits_of_mu():
    for mu in (30.0, 1e3, 1e5):
        assert exact_delta(mu * (1 + 5e-14), epsilon_for(mu, 1e-5)) <= 1e-5
    accountant = RenyiAccountant(GradientClipping(1.0, 10.0, 1e-3))
    noise_scale = accountant.noise_scale(epsilon=1, delta=1e-5, steps=7)
    assert accountant.mu(noise_scale=noise_scale, steps=7) < mu_for(1, 1e-5)


def test_steps_and_clips_end_where_float64_does():
    assert check_steps("steps", 10**15) == 10**15
    with pytest.raises(ValueError, match="at most"):
        check_steps("steps", 10**15 + 1)
    with pytest.raises(ValueError, match="overflows"):
        GradientClipping(8e307, 8e307, 1.0)
    assert GradientClipping(1, 1, lr=0.5, weight_decay=4).sensitivity(4) == pytest.approx(3)  # it turns, and no more


@pytest.mark.parametrize("weight_decay", [0, 0.4, 1.1, 1.5])
def test_the_best_steps_are_those_of_a_scan(weight_decay):
    for model_clip in (0.01, 0.37, 0.58):
        mechanism = GradientClipping(model_clip, 1.0, 0.1, weight_decay)
        assert mechanism.best_steps() == min(range(1, 200), key=mechanism.sensitivity)


def test_a_chain_may_forget_no_row_or_all_but_one():
    def chain(forgotten):
        return ConvexLangevin(1.0, 1.0, 1.0, 1.0, 1, 10, forgotten, [[0, 10]])

    assert (chain(0).sensitivity(0), chain(9).sensitivity(0), chain(9).since) == (0, pytest.approx(1.8), ())


@pytest.mark.parametrize("start", [1e-20, 1e-3, 1.0, 1e4, 1e20])
def test_the_order_of_a_divergence_is_the_best(start):
    bound = DecayingRenyi(start, 0.1)
    epsilon = bound.epsilon(delta=1e-5, steps=0)
    assert epsilon == pytest.approx(start + 2 * math.sqrt(start * math.log(1e5)), rel=1e-9, abs=0)
    assert bound.steps(epsilon=epsilon, delta=1e-5) == 0
    with pytest.raises(ValueError, match="delta"):
        bound.epsilon(delta=1, steps=0)


@pytest.mark.parametrize("affordable", range(9))
def test_no_mark_past_the_budget_is_gone_back_to(affordable):
    budget = {"epsilon": epsilon_for(math.sqrt(affordable + 0.5) / 10, 1e-5), "delta": 1e-5, "noise_multiplier": 10.0}
    for marks in ([], [4], [2, 4, 6, 8], [1, 3, 9]):
        within = [mark for mark in marks if mark <= affordable]
        assert SampledGaussian(1.0, [(8, 1)]).latest(marks, **budget) == max(within, default=0)


def test_no_noise_is_calibrated_for_no_rows():
    with pytest.raises(ValueError, match="any noise would do"):
        SampledGaussian(0.1, [(5, 0)]).noise_multiplier(epsilon=1, delta=1e-5)


@pytest.mark.parametrize("outside", [1e-13, 0.3])
@pytest.mark.parametrize("steps", [60, 20_000])
def test_neither_the_window_nor_the_transform_loses_a_chance(monkeypatch, steps, outside):
    """A sum of coins, whose chances are known."""
    seen, least_epsilon = [], privacy_losses._least_epsilon
    monkeypatch.setattr(privacy_losses, "_LOG_OUTSIDE", math.log(outside))
    monkeypatch.setattr(privacy_losses, "_least_epsilon", lambda *given: seen.extend(given) or least_epsilon(*given))
    epsilon = composed_epsilon([(steps, Losses(0, 0.05, np.array([0.7, 0.3]), 0.0))], 1e-5)
    (losses, masses, delta), coins = seen, stats.binom(steps, 0.3)
    heads = np.round(losses / 0.05)
    assert (masses >= coins.pmf(heads) * (1 - 1e-9)).all()
    assert delta <= 1e-5 - coins.sf(heads[-1])
    every = np.arange(int(epsilon / 0.05), min(steps, int(epsilon / 0.05) + 500) + 1)
    true_delta = coins.pmf(every) @ -np.expm1(np.minimum(epsilon - 0.05 * every, 0))
    assert (0 if outside > 0.1 else 0.9999e-5) < true_delta <= 1e-5 * (1 + 1e-9)


def test_epsilon_between_two_points_of_the_grid_and_at_its_ends():
    losses, masses = np.array([1.0, 2.0, 3.0]), np.array([0.5, 0.3, 0.2])
    for epsilon in (1.001, 1.5, 2.0, 2.5, 3.0):
        delta = masses @ -np.expm1(np.minimum(epsilon - losses, 0))
        assert privacy_losses._least_epsilon(losses, masses, delta) == pytest.approx(epsilon)
    assert [privacy_losses._least_epsilon(losses, masses, delta) for delta in (0.9, -1e-9)] == [1.0, math.inf]


@pytest.mark.parametrize(("rate", "rows", "sigma", "spacing"), [(0.1, 1, 1.0, 5e-4), (0.5, 3, 0.1, 0.5)])
def test_a_fine_grid_and_a_steep_loss_keep_both_chances_of_each_cell(rate, rows, sigma, spacing):
    mixture = sampled._Mixture.of(rate, rows, sigma, 1e-3)
    forward, _ = mixture.losses(spacing)
    losses = (forward.first + np.arange(len(forward.masses))) * spacing
    assert forward.masses @ np.exp(-losses) == pytest.approx(np.diff(stats.norm.cdf(mixture.span))[0], abs=1e-10)


@pytest.mark.parametrize(("rate", "rows"), [(0.3, 1), (0.01, 50), (0.5, 3000)])
def test_a_step_is_charged_for_at_least_the_rows_that_it_draws(rate, rows):
    mixture, drawn = sampled._Mixture.of(rate, rows, 1.0, 1e-9), stats.binom(rows, rate)
    assert mixture.weights.cumsum() == pytest.approx(drawn.cdf(mixture.shifts), rel=1e-9)
    assert mixture.dropped == pytest.approx(drawn.sf(mixture.shifts[-1]), rel=1e-9, abs=0)
    assert mixture.dropped <= 1e-9 < drawn.sf(mixture.shifts[-1] - 1)


@pytest.mark.parametrize(("rate", "sigma", "spacing"), [(0.1, 1.0, 0.01), (0.999999, 1.0, 1e-3), (0.5, 0.02, 9.0)])
def test_the_cells_span_all_losses_and_end_where_the_loss_meets_the_grid(monkeypatch, rate, sigma, spacing):
    mixture, loss, seen = sampled._Mixture.of(rate, 1, sigma, 1e-3), sampled._Mixture.loss, []
    low, high = mixture.loss(mixture.span)[0] / spacing
    monkeypatch.setattr(sampled._Mixture, "loss", lambda *given: seen.append(loss(*given)) or seen[-1])
    mixture.losses(spacing)
    assert seen[-1][0] / spacing == pytest.approx(np.arange(math.floor(low) + 1, math.ceil(high)), rel=0, abs=1e-8)


def test_a_far_tail_keeps_its_chance():
    edges = np.array([7.0, 8.0, 9.0])
    chances = sampled._between(stats.norm.cdf(edges), stats.norm.sf(edges))
    assert chances == pytest.approx(-np.diff(stats.norm.sf(edges)), rel=1e-12, abs=0)
