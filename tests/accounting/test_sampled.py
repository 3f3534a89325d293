import math

import numpy as np
import pytest
from scipy import optimize, stats

from lightning_unlearn.accounting import SampledGaussian, privacy_losses, sampled
from lightning_unlearn.accounting.bounds import find_bound
from lightning_unlearn.accounting.gaussian import epsilon_for
from tests.accounting.oracles import mp


def epsilon(rate, stretches, sigma, delta=1e-5):
    return SampledGaussian(rate, stretches).epsilon(delta=delta, noise_multiplier=sigma)


@pytest.mark.parametrize(
    ("sigma", "rows", "expected"),
    [(2, 1, 0.9), (2, 2, 1.939), (2, 10, 12.8), (8, 1, 0.183), (8, 2, 0.3884), (8, 10, 2.28)],
)
def test_reference_values(sigma, rows, expected):
    """From dp-accounting 0.6.0. For σ = 8 and two rows it gives 0.394 on a grid of 1e-3, and 0.3884 on one of 1e-4."""
    parameters = {"sample_rate": 0.01, "stretches": [[2000, rows]], "noise_multiplier": sigma}
    assert find_bound("sampled_gaussian").epsilon(parameters, 1e-5) == pytest.approx(expected, rel=0.005)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("rate", "steps", "sigma"), [(0.01, 2000, 2.0), (0.1, 50, 1.0), (0.004, 500, 0.7)])
def test_one_row_agrees_with_opacus(rate, steps, sigma):
    from opacus.accountants import PRVAccountant, RDPAccountant

    tight, loose = PRVAccountant(), RDPAccountant()
    tight.history = loose.history = [(sigma, rate, steps)]
    found = epsilon(rate, [(steps, 1)], sigma)
    upper = tight.get_epsilon(1e-5, eps_error=0.01)  # the truth is within twice that error below
    assert upper - 0.021 < found < upper < loose.get_epsilon(1e-5)


def test_stretches_compose_as_in_dp_accounting():
    """`make test` installs it. By hand: `pip install --no-deps dp-accounting`, beside the `dev` extra."""
    from dp_accounting.pld import privacy_loss_distribution as library

    def stretch(steps, rows):
        chances = stats.binom.pmf(range(rows + 1), rows, 0.05)
        one = library.from_mixture_gaussian_mechanism(3.0, range(rows + 1), chances, value_discretization_interval=2e-3)
        return one.self_compose(steps)

    expected = stretch(40, 3).compose(stretch(100, 1)).get_epsilon_for_delta(1e-5)
    assert epsilon(0.05, [(40, 3), (100, 1), (500, 0)], 3.0) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("delta", [1e-3, 1e-8, 1e-20])
@pytest.mark.parametrize(("rate", "rows", "sigma"), [(0.01, 1, 0.5), (0.3, 5, 2.0), (0.9, 2, 1.0), (0.5, 300, 100.0)])
def test_one_step_is_safe_and_tight_against_mpmath(rate, rows, sigma, delta):
    shifts, chances = np.arange(rows + 1) / sigma, stats.binom.pmf(range(rows + 1), rows, rate)

    def true_delta(bound):
        edge = optimize.brentq(lambda x: np.log(chances @ np.exp(shifts * (x - shifts / 2))) - bound, -30, 30)
        shifted = mp.fsum(chance * mp.ncdf(shift - edge) for shift, chance in zip(shifts, chances, strict=True))
        return shifted - mp.exp(bound) * mp.ncdf(-edge)

    found = epsilon(rate, [(1, rows)], sigma, delta)
    assert true_delta(found) <= delta < true_delta(found * 0.99)


@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-12, 1e-40])
@pytest.mark.parametrize("steps", [1, 7, 100_000])
def test_composition_is_safe_and_tight_where_the_truth_is_gaussian(steps, delta, monkeypatch):
    shift = 1.5 / math.sqrt(steps)
    one = sampled._Mixture(np.array([shift]), np.ones(1), 0.0, np.array([-16, 16 + shift]))
    for losses in one.losses(shift / 16):
        found = privacy_losses.composed_epsilon([(steps, losses)], delta)
        assert 1 <= found / epsilon_for(1.5, delta) < 1.003
        assert found < privacy_losses.composed_epsilon([(steps, losses.coarser())], delta) < 1.01 * found
    monkeypatch.setattr(privacy_losses, "_MOST_POINTS", 256)
    assert found <= privacy_losses.composed_epsilon([(steps, losses)], delta) < math.inf


def test_epsilon_is_monotone_and_finite_over_wide_ranges():
    random = np.random.default_rng(0)
    for rate, steps, rows, sigma in 10 ** random.uniform([-4, 0, 0, -0.3], [0, 5, 4, 4], (25, 4)):
        steps, rows = int(steps), int(rows)
        found = epsilon(rate, [(steps, rows)], sigma)
        assert epsilon_for(rate * rows * math.sqrt(steps) / sigma, 1e-5) * 0.999 <= found < math.inf
        assert epsilon(rate, [(steps, rows)], 1.2 * sigma) <= found <= epsilon(rate, [(2 * steps, rows)], sigma)


def test_full_batches_and_runs_without_forgotten_rows():
    assert epsilon(1.0, [(9, 4), (25, 0)], 10.0) == epsilon_for(1.2, 1e-5)
    assert epsilon(0.1, [(50, 0)], 1.0) == epsilon(0.1, [], 1.0) == 0


@pytest.mark.parametrize(("rate", "rows"), [(0.01, 1), (0.02, 10), (1.0, 3)])
def test_the_noise_is_the_least_and_its_capacity_is_what_was_asked(rate, rows):
    sigma = SampledGaussian(rate, [(500, rows)]).noise_multiplier(epsilon=1, delta=1e-5)
    assert epsilon(rate, [(500, rows)], sigma) <= 1 < epsilon(rate, [(500, rows)], sigma / 1.002)
    budget = {"epsilon": 1, "delta": 1e-5, "noise_multiplier": sigma}
    assert sampled.capacity(rate, 500, 1000, **budget) == rows
    assert sampled.capacity(rate, 500, rows - 1, **budget) == rows - 1


def test_the_latest_mark_within_budget():
    marks, budget = range(0, 1001, 100), {"epsilon": 1, "delta": 1e-5, "noise_multiplier": 3.0}
    for stretches in ([(1000, 1)], [(1000, 4)], [(200, 4), (650, 2)], [(1000, 500)]):
        found = SampledGaussian(0.01, stretches).latest(marks, **budget)
        each = [rows for steps, rows in stretches for _ in range(steps)]
        within = [m for m in marks if m <= len(each) and epsilon(0.01, [(1, rows) for rows in each[:m]], 3.0) <= 1]
        assert found == max(within)


@pytest.mark.parametrize(
    "arguments", [(0, [(1, 1)]), (1.1, [(1, 1)]), (math.nan, []), (0.1, [(-1, 1)]), (0.1, [(1, 1), (1, 2)])]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"must be|added rows"):
        SampledGaussian(*arguments)


@pytest.mark.parametrize(("rate", "rows", "sigma"), [(0.1, 1, 1.0), (0.3, 12, 4.0)])
def test_the_grid_loses_no_chance_of_either_run(rate, rows, sigma):
    mixture = sampled._Mixture.of(rate, rows, sigma, 1e-3)  # tails so heavy that a mistake in them shows
    low, high = mixture.span
    centred = stats.norm.cdf(high) - stats.norm.cdf(low)
    shifted = mixture.weights @ (stats.norm.cdf(high - mixture.shifts) - stats.norm.cdf(low - mixture.shifts))
    for part, other in zip(mixture.losses(0.05), (centred, shifted), strict=True):
        losses = (part.first + np.arange(len(part.masses))) * part.spacing
        assert part.masses.sum() + part.infinite == pytest.approx(1, abs=1e-12)
        assert part.masses @ np.exp(-losses) == pytest.approx(other, abs=1e-9)


def test_a_run_that_gives_itself_away_more_often_than_delta_has_no_epsilon():
    step = privacy_losses.Losses(0, 0.1, np.array([1 - 1e-6]), 1e-6)
    assert privacy_losses.composed_epsilon([(11, step)], 1e-5) == math.inf


@pytest.mark.parametrize("steps", [1, 40, 400])
def test_the_chernoff_bound_stands_in_safely_where_no_grid_fits(steps, monkeypatch):
    monkeypatch.setattr(privacy_losses, "_MOST_POINTS", 0)
    up = 1 / (1 + math.exp(-2))  # randomised response, whose loss is ±2
    step = privacy_losses.Losses(-1, 2.0, np.array([1 - up, 0, up]), 0.0)
    epsilon, ups = privacy_losses.composed_epsilon([(steps, step)], 1e-5), np.arange(steps + 1)
    assert stats.binom.pmf(ups, steps, up) @ -np.expm1(np.minimum(epsilon - 2 * (2 * ups - steps), 0)) <= 1e-5
    slopes = np.geomspace(1e-3, 100, 10_000)
    cumulants = steps * np.logaddexp(math.log(up) + 2 * slopes, math.log(1 - up) - 2 * slopes)
    assert ((cumulants - math.log(1e-5)) / slopes).min() - 1e-3 <= epsilon < 2 * steps + 10
