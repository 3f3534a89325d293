import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

from lightning_unlearn.accounting.losses import LOSSES
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.fixed_point import (
    DIGIT_SCALES,
    UNIT,
    digit_rows,
    expand,
    random_projection,
    unit_rows,
)
from lightning_unlearn.methods.heads import cholesky, summaries
from lightning_unlearn.methods.heads.curvature import dense_curvature, kronecker_curvature, precondition
from lightning_unlearn.methods.heads.features import FeatureRows, as_records
from lightning_unlearn.methods.heads.objectives import Logistic, Softmax, head_objective
from lightning_unlearn.methods.heads.solvers import minimise, solve_hessian
from tests.methods.heads.problems import blobs, cached, objective_value, optimum, scaled


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("norm", [None, 1e-3, 30.0])
@pytest.mark.parametrize("width", [1, 7, 5000])
def test_no_row_is_longer_than_one(width, norm):
    sizes = torch.logspace(-30, 30, 61)[:, None]
    inputs = torch.cat([torch.randn(61, width) * sizes, torch.ones(61, width) * sizes, torch.zeros(1, width)])
    rows, _ = unit_rows(inputs, norm)
    for result in (rows, expand(rows, random_projection(width + 1, 40, seed=0))[0]):
        assert torch.equal(result, result.short().double())
        assert result.long().square().sum(dim=1).max() < UNIT**2
    if norm is None:
        assert rows.norm(dim=1).min() > 0.99 * UNIT


def test_a_row_has_the_same_bits_in_any_batch():
    inputs, projection = torch.randn(64, 300), random_projection(301, 200, seed=1)
    together = expand(unit_rows(inputs)[0], projection)
    alone = [expand(unit_rows(row[None])[0], projection) for row in inputs]
    for whole, parts in zip(together, zip(*alone, strict=True), strict=True):
        assert torch.equal(whole, torch.cat(parts))


def test_a_public_norm_scales_short_rows_alike():
    inputs = torch.tensor([[1.0, 2.0], [3.0, 0.5], [300.0, 50.0]])
    rows, stretch = unit_rows(inputs, norm=8.0)
    assert stretch[0] == stretch[1] < stretch[2]
    torch.testing.assert_close((rows / UNIT * stretch)[:, :2] * 2, inputs.double(), rtol=1e-3, atol=0)


def test_sums_are_those_of_whole_numbers():
    features = torch.randint(-UNIT + 1, UNIT, (5000, 131))
    targets = torch.randn(5000, 1, dtype=torch.float64) * torch.logspace(-6, 9, 5000)[:, None]
    rows = FeatureRows(as_records(features, targets), 5000)
    sums = summaries.accumulate(summaries.accumulate({}, rows, summaries.gram_terms), rows, summaries.target_terms)
    assert torch.equal((summaries.gram_matrix(sums) * UNIT**2).long().tril(), (features.T @ features).tril())
    steps = [round(Fraction(value) / Fraction(summaries.TARGET_STEP)) for value in targets[:, 0].tolist()]
    expected = sum(step * entry for step, entry in zip(steps, features[:, 3].tolist(), strict=True))
    assert sum(int(sums[f"targets.{digit}"][0, 3]) << 16 * digit for digit in range(4)) == expected


def test_sums_that_would_overflow_are_refused_untouched():
    sums = {"rows": torch.tensor(summaries.MAX_ROWS - 5)}
    with pytest.raises(UnlearningError, match="overflow"):
        summaries.accumulate(sums, cached(*blobs()), summaries.gram_terms)
    assert sums == {"rows": summaries.MAX_ROWS - 5}
    assert summaries.MAX_ROWS * UNIT**2 < 2**63


def test_the_solve_has_the_same_bits_on_any_number_of_threads():
    factor, right = torch.randn(600, 600, dtype=torch.float64), torch.randn(300, 600, dtype=torch.float64)
    matrix, threads, results = factor @ factor.T + torch.eye(600), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(summaries.solve_reproducibly(matrix.tril(), right))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(results[0], result) for result in results)
    torch.testing.assert_close(results[0] @ matrix, right)


@pytest.mark.parametrize(("ridge", "dtype"), [(1e-2, np.float32), (1e-7, np.float64)])
def test_a_wide_solve_is_corrected_in_float64_or_made_in_it_on_any_number_of_threads(monkeypatch, ridge, dtype):
    monkeypatch.setattr(cholesky, "_NARROW", 100)
    rows, threads, results = torch.rand(500, 900, dtype=torch.float64).numpy() / 10, torch.get_num_threads(), []
    gram, right = rows.T @ rows, rows[:3].T
    matrix = cholesky.Symmetric(cholesky.panels_of(gram), 1.0, np.full(900, ridge))
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            with threadpool_limits(count, "blas"), cholesky.single_threaded_pool() as pool:
                results.append(cholesky.solve(matrix, right, pool))
    finally:
        torch.set_num_threads(threads)
    assert all(np.array_equal(results[0].columns, result.columns) for result in results)
    expected = np.linalg.solve(gram + ridge * np.eye(900), right)
    assert np.linalg.norm(results[0].columns - expected) < 3e-5 * np.linalg.norm(expected)
    assert results[0].factor.dtype is dtype


def test_digits_fit_in_a_record_and_add_up():
    values = torch.tensor([[2.0**-13, 8.0, 8 - 2.0**-28, 8 - 2.0**-13, -8.0, -1.7e10, 1.7e10, 0]], dtype=torch.float64)
    parts = digit_rows(values).short()[0, :-1].view(4, -1)
    assert torch.equal(torch.tensor(DIGIT_SCALES).double() @ parts.double(), values[0])


@pytest.mark.parametrize(("kind", "outputs"), [(Logistic, 1), (Logistic, 3), (Softmax, 3)])
def test_derivatives_agree_with_autograd(kind, outputs):
    inputs, labels = blobs(outputs=outputs)
    weights, direction, tilt = torch.randn(3, outputs, 6, dtype=torch.float64)
    objective = kind(cached(inputs, labels, without=[0, 1]), outputs, 0.01, tilt)

    def value(w):
        return objective_value(w, scaled(inputs)[2:], labels[2:], 0.01, kind is Logistic) + (tilt * w).sum()

    assert objective.value_and_gradient(weights)[0] == pytest.approx(float(value(weights)), rel=1e-12)
    torch.testing.assert_close(objective.gradient(weights), torch.autograd.functional.jacobian(value, weights))
    expected = torch.autograd.functional.hvp(value, weights, direction)[1]
    torch.testing.assert_close(objective.hessian_product(weights, direction), expected)


@pytest.mark.parametrize("outputs", [1, 2, 4])
def test_the_loss_constants_hold_and_are_attained(outputs):
    logits = torch.randn(20000, outputs, dtype=torch.float64) * 6
    change = torch.nn.functional.normalize(torch.randn_like(logits))
    objective = head_objective(cached(*blobs()), outputs, 0.0)
    slopes = objective.loss_and_slopes(logits, torch.zeros(20000, dtype=torch.long))[1]
    bent = objective.bend(logits, change)
    third = (objective.bend(logits + 1e-6 * change, change) - bent) / 1e-6
    constants = LOSSES[objective.loss_name]
    bounds = (constants.gradient, constants.smoothness, constants.hessian_lipschitz)
    for found, bound in zip((slopes, bent, third), bounds, strict=True):
        assert 0.85 * bound < found.norm(dim=1).max() <= bound * (1 + 1e-5)


@pytest.mark.parametrize("outputs", [1, 3])
def test_dense_curvature_inverts_the_hessian(outputs):
    objective = head_objective(cached(*blobs(outputs=outputs)), outputs, 1e-3)
    weights, direction = torch.randn(2, outputs, 6, dtype=torch.float64) / 2
    undone = precondition(dense_curvature(objective, weights), objective.hessian_product(weights, direction))
    torch.testing.assert_close(undone, direction, rtol=0, atol=1e-3)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("curvature", ["none", "dense", "wrong"])
def test_any_start_and_any_curvature_end_within_the_bound(outputs, curvature):
    inputs, labels = blobs(outputs=outputs)
    objective = head_objective(cached(inputs, labels), outputs, 1e-4)
    best = optimum(scaled(inputs), labels, outputs, 1e-4)
    wrong = {"factor": torch.logspace(-3, 3, best.numel()).diag()}
    stored = {"none": None, "dense": dense_curvature(objective, best), "wrong": wrong}[curvature]
    solution = minimise(objective, 100 * torch.randn_like(best), 1e-11, 1000, stored)
    assert (solution.weights - best).norm() <= 1e-11 / 1e-4


def test_solvers_measure_their_residual_or_refuse():
    objective = head_objective(cached(*blobs()), 3, 1e-4)
    weights, right = torch.randn(2, 3, 6, dtype=torch.float64)
    curvature = kronecker_curvature(objective, weights)
    solution = solve_hessian(objective, weights, right, 1e-11, 200, curvature)
    assert (objective.hessian_product(weights, solution.weights) - right).norm() <= 1e-11
    for attempt in (
        lambda: solve_hessian(objective, weights, right, 1e-11, 2, curvature),
        lambda: minimise(objective, weights, 1e-11, 4),
        lambda: minimise(objective, weights * math.nan, 1e-11, 100),
    ):
        with pytest.raises(UnlearningError, match="nothing is certified"):
            attempt()


def test_a_pass_over_other_rows_than_expected_is_refused():
    rows = cached(*blobs(), without=[5, 64, 119])
    assert [len(labels) for _, labels in rows.blocks(64)] == [63, 54]
    rows.records[7] = np.zeros((), rows.records.dtype)
    with pytest.raises(UnlearningError, match="holds 116 of 117"):
        list(rows.blocks(64))
