import math
from dataclasses import asdict

import numpy as np
import pytest

from lightning_unlearn.accounting import ConvexLangevin, RenyiAccountant
from lightning_unlearn.accounting.bounds import find_bound
from lightning_unlearn.accounting.langevin import DecayingRenyi, noise_scale_at
from lightning_unlearn.errors import UnlearningError

ROWS, DECAY, NOISE = 11982, 0.011982, 0.08288969200406948  # the paper's MNIST setting, at a temperature of 0.03


def mnist(forgotten, train_steps=10_000, smoothness=0.261982):
    return ConvexLangevin(1 / smoothness, DECAY, smoothness, 1, train_steps, ROWS, forgotten)


@pytest.mark.parametrize(
    ("forgotten", "train_steps", "steps", "epsilon"),
    [
        (1, 10_000, 0, 0.129659019628),
        (10, 10_000, 11, 0.966152575955),
        (100, 10_000, 60, 0.975625810705),
        (1000, 10_000, 109, 0.985193431595),
        (100, 20, 49, 0.995673335973),
    ],
)
def test_reference_values(forgotten, train_steps, steps, epsilon):
    chain = mnist(forgotten, train_steps)
    assert RenyiAccountant(chain).steps(epsilon=1, delta=1 / ROWS, noise_scale=NOISE) == steps
    parameters = asdict(chain) | {"noise_scale": NOISE, "steps": steps}
    assert find_bound("convex_langevin").epsilon(parameters, 1 / ROWS) == pytest.approx(epsilon, rel=1e-8)
    assert chain.temperature(epsilon=epsilon, delta=1 / ROWS, steps=steps) == pytest.approx(0.03, rel=1e-8)


@pytest.mark.parametrize(
    ("epsilon", "printed"),
    [(0.05, "0.1872"), (0.1, "0.094"), (0.5, "0.019"), (1, "0.0096"), (2, "0.0049"), (5, "0.0021")],
)
def test_the_published_bound_gives_the_published_temperatures(epsilon, printed):
    found = mnist(1, smoothness=0.19470059).published_temperature(epsilon=epsilon, delta=1 / ROWS, steps=1)
    assert f"{found:.{len(printed) - 2}f}" == printed


def test_the_published_bound_needs_33_times_the_steps_for_100_rows():
    assert mnist(100).published(0.03).steps(epsilon=1, delta=1 / ROWS) == 1997


@pytest.mark.parametrize("hostile", [True, False])
def test_on_a_quadratic_loss_the_bound_holds_over_several_requests_and_the_worst_rows_attain_it(hostile):
    """A row's loss is ⟨x, θ⟩ + λθ²/2. Both chains are Gaussian with one variance, so their means give the true μ."""
    lr, decay, noise, runs = 0.5, 0.2, 0.05, 50_000
    random = np.random.default_rng(0)
    rows = np.where(np.arange(200) < 60, 1.0, -1.0) if hostile else random.uniform(-1, 1, 200)
    mean, variance, samples, history, first = 0.0, 0.0, np.zeros(runs), [], 0

    def advance(steps):
        nonlocal mean, variance, samples
        for _ in range(steps):
            mean, variance = (1 - lr * decay) * mean - lr * rows[first:].mean(), (1 - lr * decay) ** 2 * variance
            variance += noise**2
            samples = samples - lr * (rows[first:].mean() + decay * samples) + noise * random.standard_normal(runs)
        history.append((steps, 200 - first))

    advance(15)
    for first in (30, 32, 33, 60):
        accountant = RenyiAccountant(ConvexLangevin(lr, decay, decay, 1, 15, 200, first, tuple(history[1:])))
        steps = accountant.steps(epsilon=1, delta=1e-5, noise_scale=noise)
        advance(steps)
        total = sum(steps for steps, _ in history)
        reference = -rows[first:].mean() * (1 - (1 - lr * decay) ** total) / decay
        true_mu, mu = abs(mean - reference) / math.sqrt(variance), accountant.mu(noise_scale=noise, steps=steps)
        assert true_mu <= mu
        assert abs(samples.mean() - reference) / samples.std() == pytest.approx(true_mu, abs=0.02)
        assert samples.var() == pytest.approx(variance, rel=0.03)
    if hostile:  # once all the rows at +1 are gone, every step has drifted as far as it could
        assert true_mu == pytest.approx(mu, rel=1e-9)


def test_the_worst_rows_attain_the_bound_at_every_request():
    lr, decay, noise, history = 0.5, 0.2, 0.05, [(15, 200)]
    for retained in (170, 168, 167, 140):
        accountant = RenyiAccountant(ConvexLangevin(lr, decay, decay, 1, 15, 200, 200 - retained, tuple(history[1:])))
        steps = accountant.steps(epsilon=1, delta=1e-5, noise_scale=noise)
        history.append((steps, retained))
        gap = variance = 0.0
        for rows in (rows for count, rows in history for _ in range(count)):
            slopes = np.where(np.arange(rows) < retained, -1.0, 1.0)
            gap = (1 - lr * decay) * gap + lr * (slopes.mean() - slopes[:retained].mean())
            variance = (1 - lr * decay) ** 2 * variance + noise**2
        assert gap / math.sqrt(variance) == pytest.approx(accountant.mu(noise_scale=noise, steps=steps), rel=1e-9)


def test_the_declared_rate():
    constants = {"lr": 0.1, "temperature": 0.5, "smoothness": 2.0, "log_sobolev": 3.0, "renyi": 0.7}
    rate, orders = math.log(1 + 2 * 0.1 * 0.25 / (1.2**2 * 3)), np.linspace(1.01, 200, 400_000)
    steps = DecayingRenyi.non_convex(**constants).steps(epsilon=1, delta=1e-5)
    scanned = [
        (np.exp(-k * rate / orders) * 0.7 * orders + math.log(1e5) / (orders - 1)).min() for k in (steps, steps - 1)
    ]
    assert scanned[0] <= 1 < scanned[1]
    bound = find_bound("declared_langevin")
    assert bound.KIND == "conditional"
    assert bound.epsilon(constants | {"steps": steps}, 1e-5) == pytest.approx(scanned[0], rel=1e-7)
    with pytest.raises(UnlearningError, match="Raise the temperature"):
        DecayingRenyi.non_convex(**constants | {"log_sobolev": 1e300}).steps(epsilon=1, delta=1e-5)


def test_temperature_and_noise_scale():
    assert noise_scale_at(0.03, 1 / 0.261982) == pytest.approx(NOISE)


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": 8.0},
        {"smoothness": 0.001},
        {"strong_convexity": 0},
        {"lipschitz": math.nan},
        {"train_steps": 0},
        {"num_forgotten": ROWS},
        {"num_forgotten": -1},
        {"since": ((5, ROWS + 1),)},
        {"since": ((5, ROWS - 101),)},
    ],
)
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=r"must|cannot|added rows"):
        ConvexLangevin(**asdict(mnist(100)) | bad)
