"""Each noisy head's update, charge and calibration against its formula. A bound alone has slack for a wrong one."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_unlearn import CertifiedRemoval, DescentToDelete, Langevin, Newton, UnlearningError
from lightning_unlearn.accounting.bounds import find_bound
from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.heads import newton, summaries
from tests.methods.heads.problems import blobs, cached, objective_value, scaled
from tests.methods.heads.runs import TARGET, fit, kept

INPUTS, LABELS = blobs(24, features=2)
ROWS, MU, DECAY = scaled(INPUTS), mu_for(**TARGET), 0.5


@pytest.fixture
def noises(monkeypatch):
    """In place of each draw, its scale is added to every weight."""
    scales = []
    monkeypatch.setattr(GaussianNoise, "add_", lambda _, tensors, std: (scales.append(std), tensors[0].add_(std)))
    return scales


def fitted(method, **options):
    callback = method(**TARGET | {"weight_decay": DECAY} | options, dirpath="lineage")
    return callback, *fit(callback, INPUTS, LABELS)


def loss(weights, first=0, one_against_rest=False):
    return objective_value(weights.view(3, 3), ROWS[first:], LABELS[first:], DECAY, one_against_rest)


def gradient(weights, *arguments):
    return torch.autograd.functional.jacobian(lambda flat: loss(flat, *arguments), weights.flatten())


def newton_step(weights, right, *arguments):
    hessian = torch.autograd.functional.hessian(lambda flat: loss(flat, *arguments), weights.flatten())
    return torch.linalg.solve(hessian, right).view(3, 3)


def assert_head(model, weights):
    torch.testing.assert_close(model.head.weight.detach(), weights.float())


def test_each_newton_step_starts_from_the_trained_weights_and_is_solved_to_half_the_tolerance(noises, monkeypatch):

    asked = []
    for name, place in (("minimise", 2), ("solve_hessian", 3)):
        solver = getattr(newton, name)
        monkeypatch.setattr(newton, name, partial(lambda f, n, *a: asked.append(a[n]) or f(*a), solver, place))
    callback, trainer, model = fitted(Newton, max_forget=4)
    trained = kept(callback, "weights")["weights"]
    for gone in (1, 4):
        certificate = trainer.unlearn(range(gone))
        parameters = certificate.parameters
        expected = trained - newton_step(trained, gradient(trained, gone), gone) + parameters["noise_scale"]
        assert (model.head.weight - expected).norm() <= parameters["tolerance"] / DECAY / 2
        assert [Path(name).name.partition("-")[0] for name in certificate.leftovers] == ["curvature", "weights"]
    assert (asked, noises) == ([parameters["tolerance"] / 2] * 3, [parameters["noise_scale"]] * 3)
    assert find_bound("newton_step").distance(parameters) == pytest.approx(MU * parameters["noise_scale"])


@pytest.mark.parametrize("options", [{}, {"steps": 2}, {"noise_scale": 0.3}])
def test_descent_takes_its_steps_from_the_weights_without_noise(noises, options):
    callback, trainer, model = fitted(DescentToDelete, max_forget=4, **options)
    weights = kept(callback, "weights")["weights"]
    for gone in (1, 4):
        certificate = trainer.unlearn(range(gone))
        parameters = certificate.parameters
        for _ in range(parameters["steps"]):
            weights = weights - 2 / (0.5 + 2 * DECAY) * gradient(weights, gone).view(3, 3)
        assert_head(model, weights + parameters["noise_scale"])
    assert options.items() <= parameters.items() and len(certificate.leftovers) == 1


@pytest.mark.parametrize("refreshes", [False, True])
def test_curvature_that_saw_a_forgotten_row_is_a_leftover(refreshes):
    callback, trainer, _ = fitted(Newton, weight_decay=0.01, refresh_curvature=refreshes)
    for rows, stale in ((range(3), True), (range(6), True), ([6], False)):
        before = kept(callback, "curvature")["factor"]
        assert len(trainer.unlearn(rows).leftovers) == (stale and not refreshes)
        assert torch.equal(kept(callback, "curvature")["factor"], before) == (stale and not refreshes)


def test_certified_removal_charges_guos_bound_and_retrains_before_it_is_overspent(noises):
    callback, trainer, model = fitted(CertifiedRemoval, noise_scale=0.1)
    weights, spent = kept(callback, "weights")["weights"], 0.0
    assert (24 * gradient(weights, 0, True) + 0.1).norm() <= 1e-4 * 0.1 * MU
    for before, gone in ((0, 2), (2, 3)):
        assert trainer.unlearn(range(gone)).parameters["budget"] == pytest.approx(0.1 * MU)
        pull = (24 - before) * gradient(weights, before, True) - (24 - gone) * gradient(weights, gone, True)
        update = newton_step(weights, pull / (24 - gone), gone, True)
        weights, retained = weights + update, ROWS[gone:]
        spent += torch.linalg.matrix_norm(retained, 2) * update.norm(dim=1) @ (retained @ update.T).norm(dim=0) / 4
        assert (callback.cost["retrained"], noises) == (0, [0.1])
        assert 0 <= callback.cost["budget_used"] - spent / (0.1 * MU) + 1e-5 <= 3e-4
        assert_head(model, weights)
    trainer.unlearn(range(12))
    assert (callback.cost["retrained"], noises) == (1, [0.1, 0.1])
    left = (12 * gradient(kept(callback, "weights")["weights"], 12, True) + 0.1).norm()
    assert left <= callback.cost["budget_used"] * 0.1 * MU * (1 + 1e-3) + 1e-13 <= 1.01e-4 * 0.1 * MU
    callback.noise_scale = 0.2
    with pytest.raises(UnlearningError, match="other settings cannot certify"):
        trainer.unlearn([20])


@pytest.mark.filterwarnings("ignore:Training leaves noise")
def test_the_langevin_chain_is_the_one_that_its_certificates_account_for(noises):
    def advance(steps, gone):
        nonlocal weights
        for _ in range(steps):
            weights = weights - 0.8 * gradient(weights, gone).view(3, 3) + 0.1 * math.sqrt(1.6)
            weights = weights * min(1, 0.5 / weights.norm())
        assert_head(model, weights)

    options = {"temperature": 0.1, "lr": 0.8, "radius": 0.5}
    _, trainer, model = fitted(Langevin, **options)
    weights = torch.zeros(3, 3, dtype=torch.float64)
    advance(2, 0)
    first = trainer.unlearn([0]).parameters
    advance(first["steps"], 1)
    trainer, _ = fit(Langevin(**TARGET, dirpath="lineage"), INPUTS, LABELS, model=model)
    advance(2, 1)
    second = trainer.unlearn([1, 2]).parameters
    advance(second["steps"], 3)
    assert (first["since"], second["since"]) == ([], [[first["steps"] + 2, 23]])
    assert (second["train_steps"], second["num_samples"], second["num_forgotten"]) == (2, 24, 3)
    assert noises == [second["noise_scale"]] * (4 + first["steps"] + second["steps"]) and first["steps"] > 0
    with pytest.raises(UnlearningError, match="began with"):
        fit(Langevin(**TARGET, temperature=0.2, dirpath="lineage"), INPUTS, LABELS, model=model)
    with pytest.raises(UnlearningError, match="No bound covers rows"):
        fit(Langevin(**TARGET, dirpath="lineage"), INPUTS, LABELS.where(torch.arange(24) != 9, 1), model=model)


@pytest.mark.parametrize("room", [32, 2**23])
def test_rows_leave_no_trace_in_sums_of_many_blocks_and_panels(monkeypatch, room):
    for name, value in (("_BLOCK", 5), ("_PANEL", 2), ("_ROOM", room)):
        monkeypatch.setattr(summaries, name, value)
    targets = 1e4 * INPUTS.double()

    def terms(*block):
        for some in (summaries.gram_terms, summaries.target_terms, summaries.energy_terms):
            yield from some(*block)

    sums = summaries.accumulate({}, cached(INPUTS, targets), terms)
    summaries.accumulate(sums, cached(INPUTS[:11], targets[:11]), terms, -1)
    torch.testing.assert_close(sums, summaries.accumulate({}, cached(INPUTS[11:], targets[11:]), terms), rtol=0, atol=0)
    rows, targets = ROWS[11:], targets[11:]
    assert sums["rows"] == 13 and torch.equal(summaries.gram_matrix(sums).tril(), (rows.T @ rows).tril())
    torch.testing.assert_close(summaries.target_matrix(sums), targets.T @ rows)
    torch.testing.assert_close(summaries.target_energies(sums), targets.square().sum(dim=0))
