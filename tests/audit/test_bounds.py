import math

import mpmath
import numpy as np
import pytest
from scipy import stats

from benchmarks import audit_false_alarms as simulation
from lightning_unlearn.audit import games, many_run_bound, one_run_bound


@pytest.mark.parametrize(("correct", "expected"), [(50, 0), (60, 0.563887), (75, 12.086086), (100, 66.318786)])
def test_one_run_reference_values(correct, expected):
    assert one_run_bound(100, correct, alpha=0.05, delta=1e-5) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((20, 0, 0), 1.596758), ((100, 0, 0), 3.281336), ((100, 5, 30), 1.671296), ((100, 50, 50), 0)],
)
def test_many_run_reference_values(counts, expected):
    runs, alarms, misses = counts
    assert many_run_bound(runs, alarms, misses, alpha=0.05, delta=1e-5) == pytest.approx(expected, abs=1e-6)
    assert many_run_bound(runs, misses, alarms, alpha=0.05, delta=1e-5) == pytest.approx(expected, abs=1e-6)


def test_a_tail_below_the_smallest_float_still_gives_the_bound():
    tail = mpmath.mpf(sum(math.comb(5000, v) for v in range(4900, 5001))) / 2**5000
    assert one_run_bound(5000, 4900) == pytest.approx(float(mpmath.log(0.05 / tail)), rel=1e-9)


def test_no_evidence_gives_zero():
    assert one_run_bound(0, 0) == many_run_bound(0, 0, 0) == many_run_bound(9, 9, 0) == 0
    assert one_run_bound(100, 100, alpha=0.01, delta=0.01) == 0


def test_a_decoy_halves_the_bound():
    assert many_run_bound(100, 5, 30, decoy=True) == pytest.approx(many_run_bound(100, 5, 30) / 2)
    assert many_run_bound(100, 5, 30, decoy=True, delta=0.01) < many_run_bound(100, 5, 30, delta=0.01) / 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: one_run_bound(10, 11),
        lambda: one_run_bound(10, -1),
        lambda: one_run_bound(10.5, 5),
        lambda: one_run_bound(10, 5, alpha=math.nan),
        lambda: many_run_bound(10, 0, 11),
        lambda: many_run_bound(10, 0, 0, delta=1),
    ],
)
def test_bad_counts_are_refused(call):
    with pytest.raises(ValueError, match="must be"):
        call()


@pytest.mark.parametrize("epsilon", [0, 0.3, 1, 5])
def test_the_one_run_bound_is_valid_and_tight_for_the_worst_mechanism(epsilon):
    """No mechanism makes an event likelier than e^ε times its chance plus δ, and one attains that."""
    refuting = np.array([one_run_bound(400, correct, delta=0.01) > epsilon for correct in range(401)])
    least = int(refuting.argmax())
    worst = math.exp(epsilon) * stats.binom.sf([least - 1, least - 2], 400, 0.5) + 0.01
    assert refuting[least:].all()
    assert worst[0] <= 0.05 <= worst[1]


@pytest.mark.parametrize("decoy", [False, True])
def test_the_many_run_bound_is_valid_all_along_the_boundary(decoy):
    runs, epsilon, counts = 30, 0.4, np.arange(31)
    refuting = np.array([[many_run_bound(runs, a, m, decoy=decoy) > epsilon for m in counts] for a in counts])
    assert refuting.any()
    for alarms in np.linspace(0.001, 1 / (1 + math.exp(epsilon * (1 + decoy))), 25):
        misses = 1 - math.exp(epsilon * (1 + decoy)) * alarms
        assert stats.binom.pmf(counts, runs, alarms) @ refuting @ stats.binom.pmf(counts, runs, misses) <= 0.05


@pytest.mark.parametrize("name", simulation.MECHANISMS)
def test_simulated_false_alarms_stay_under_alpha(name):
    mechanism, epsilons = simulation.MECHANISMS[name]
    for epsilon in epsilons:
        assert np.mean(simulation.bounds(mechanism, epsilon, 500) > epsilon) <= simulation.ALPHA


def test_the_simulation_notices_a_bound_that_forgets_its_second_side(monkeypatch):
    monkeypatch.setattr(games, "one_run_bound", lambda r, v, alpha, delta: one_run_bound(r, v, alpha=2 * alpha))
    assert np.mean(simulation.bounds(simulation.one_run_gaussian, 0, 3000) > 0) > simulation.ALPHA
