import math

import numpy as np
import pytest

from lightning_unlearn.accounting.gaussian import epsilon_for, mu_for
from tests.accounting.oracles import exact_delta


@pytest.mark.parametrize(
    ("epsilon", "delta", "mu"),
    [
        (0.01, 1e-5, 0.00410196773661),
        (0.1, 1e-5, 0.0325207840562),
        (1, 1e-5, 0.268051123211),
        (1, 1e-12, 0.152489651246),
        (8, 1e-5, 1.66603059785),
        (30, 1e-5, 4.65722483974),
        (1000, 1e-9, 39.1445701652),
    ],
)
def test_reference_values(epsilon, delta, mu):
    assert mu_for(epsilon, delta) == pytest.approx(mu, rel=1e-8)
    assert epsilon_for(mu, delta) == pytest.approx(epsilon, rel=1e-8)


def test_both_directions_are_safe_and_tight_against_mpmath():
    random = np.random.default_rng(0)
    for epsilon, delta in zip(
        10 ** random.uniform(-4, 8, 150), 10 ** -(10 ** random.uniform(-1, 2.4, 150)), strict=True
    ):
        mu = mu_for(epsilon, delta)
        assert exact_delta(mu, epsilon) <= delta < exact_delta(mu * (1 + 1e-6), epsilon)
        found = epsilon_for(mu, delta)
        assert found <= epsilon
        assert exact_delta(mu, found) <= delta < exact_delta(mu * (1 + 1e-6), found)


@pytest.mark.parametrize(("epsilon", "delta"), [(1e-12, 1e-20), (1e-9, 1e-5), (1e14, 1e-5), (1.0, 1 - 1e-9)])
def test_extreme_targets_stay_safe(epsilon, delta):
    mu = mu_for(epsilon, delta)
    assert exact_delta(mu, epsilon) <= delta
    assert epsilon_for(mu, delta) <= epsilon


def test_the_ends_of_the_range():
    assert epsilon_for(0.0, 1e-5) == epsilon_for(1e-6, 1e-5) == 0  # the total variation is already below δ
    assert epsilon_for(1e200, 1e-5) == epsilon_for(math.inf, 1e-5) == math.inf


@pytest.mark.parametrize("function", [mu_for, epsilon_for])
@pytest.mark.parametrize("arguments", [(math.nan, 1e-5), (-1, 1e-5), (1, 0), (1, 1), (1, math.nan), ("1", 1e-5)])
def test_bad_arguments(function, arguments):
    with pytest.raises(ValueError, match="must be a finite number"):
        function(*arguments)
