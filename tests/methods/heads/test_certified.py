import math

import numpy as np
import pytest
import torch

from lightning_unlearn import CertifiedRemoval, DescentToDelete, LinearProbe, Newton, UnlearningError
from lightning_unlearn.accounting.bounds import find_bound
from lightning_unlearn.methods.heads import curvature
from lightning_unlearn.methods.heads.task import Task
from tests.methods.heads.problems import blobs, forget_set, objective_value, optimum, scaled
from tests.methods.heads.runs import TARGET, fit, kept, loader, snapshot, store_of
from tests.support import trainer_for

MU = 0.268051123211  # μ*(1, 1e-5)
VARIANTS = [
    (Newton, {"weight_decay": 1e-3}),
    (DescentToDelete, {"weight_decay": 1e-3}),
    (Newton, {"weight_decay": 0.5, "max_forget": 60}),
    (DescentToDelete, {"weight_decay": 0.05, "max_forget": 60}),
    (DescentToDelete, {"weight_decay": 0.05, "max_forget": 60, "steps": 8}),
]


@pytest.fixture
def draws(monkeypatch):
    """The weights before and after each addition of noise."""
    seen, noised = [], Task.noised

    def spy(self, weights, noise_scale):
        seen.append((weights.clone(), noised(self, weights, noise_scale)))
        return seen[-1][1]

    monkeypatch.setattr(Task, "noised", spy)
    return seen


def rest(gone, rows=120):
    return sorted(set(range(rows)) - set(gone))


@pytest.mark.parametrize("kind", ["random", "class", "gradient"])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(("method", "options"), VARIANTS)
def test_the_distance_bound_holds_against_the_true_optimum(tmp_path, draws, method, options, outputs, kind):
    (inputs, labels), decay = blobs(outputs=outputs), options["weight_decay"]
    rows = scaled(inputs)
    trainer, _ = fit(method(**TARGET, **options, dirpath=tmp_path / "a"), inputs, labels, outputs)
    gone = forget_set(kind, rows, labels, draws[0][0])
    trainer.unlearn(gone[::2])
    parameters = trainer.unlearn(gone[1::2]).parameters
    best = optimum(rows[rest(gone)], labels[rest(gone)], outputs, decay)
    # The reference run may lie anywhere within its own tolerance of the optimum.
    reference = parameters["tolerance"] / decay / (2 if parameters["bound"] == "newton_step" else 1)
    bound = find_bound(parameters["bound"]).distance(parameters)
    assert (draws[-1][0] - best).norm() + reference <= bound <= MU * parameters["noise_scale"]
    assert (draws[-1][0] - best).norm() < (draws[0][0] - best).norm() / 3


@pytest.mark.parametrize(("method", "options"), VARIANTS)
def test_the_released_weights_carry_fresh_noise_of_the_certified_scale(tmp_path, draws, method, options):
    callback = method(**TARGET, **options, noise_seed=0, dirpath=tmp_path / "a")
    trainer, model = fit(callback, *blobs(features=199, outputs=4), 4)
    noises = [model.head.weight.detach() - draws[-1][0]]
    for request in ([1], [2]):
        certificate = trainer.unlearn(request)
        noises.append(model.head.weight.detach() - draws[-1][0])
    noises = torch.stack(noises).flatten(1) / certificate.parameters["noise_scale"]
    torch.testing.assert_close(noises @ noises.T / 800, torch.eye(3).double(), rtol=0, atol=0.17)
    assert certificate.kind == "certified"
    assert 0.9 < certificate.epsilon <= 1
    assert not {"passes", "residual"} & set(certificate.parameters)


@pytest.mark.parametrize("method", [Newton, DescentToDelete])
def test_only_the_noisy_weights_are_stored(tmp_path, method):
    trainer, model = fit(callback := method(**TARGET, dirpath=tmp_path / "a"), *blobs())
    certificate = trainer.unlearn([1])
    assert torch.equal(kept(callback, "weights")["weights"].float(), model.head.weight)
    assert certificate.leftovers == (("state/curvature-0001.pt",) if method is Newton else ())


def test_refreshed_curvature_holds_the_retained_rows_alone(tmp_path):
    inputs, labels = blobs()
    callback = Newton(**TARGET, weight_decay=1e-3, refresh_curvature=True, dirpath=tmp_path / "a")
    trainer, _ = fit(callback, inputs, labels)
    assert trainer.unlearn(range(20)).leftovers == ()
    hessian = torch.autograd.functional.hessian(
        lambda w: objective_value(w.view(3, 6), scaled(inputs)[20:], labels[20:], 1e-3),
        kept(callback, "weights")["weights"].flatten(),
    )
    factor = kept(callback, "curvature")["factor"].double()
    torch.testing.assert_close(factor @ factor.T, hessian, rtol=0, atol=2e-4)
    assert len(list(store_of(callback).folder.glob("curvature-*"))) == 1


def test_curvature_is_rebuilt_once_a_quarter_of_its_rows_are_gone(tmp_path):
    trainer, _ = fit(Newton(**TARGET, dirpath=tmp_path / "a"), *blobs())
    assert [len(trainer.unlearn(request).leftovers) for request in (range(30), [30], [31])] == [1, 0, 1]


def test_many_requests_and_new_rows_cost_few_passes_and_no_epsilon(tmp_path, draws):
    inputs, labels = blobs(2000)
    callback = Newton(**TARGET, weight_decay=1e-4, noise_seed=0, dirpath=tmp_path / "a")
    _, model = fit(callback, inputs, labels, rows=range(1500))
    trainer, _ = fit(callback, inputs, labels, rows=range(1500, 2000), model=model)
    for row in range(20):
        assert trainer.unlearn([row * 100]).epsilon == pytest.approx(1)
        assert callback.cost["passes"] <= 6
    retained = rest(range(0, 2000, 100), 2000)
    assert (draws[-1][0] - optimum(scaled(inputs)[retained], labels[retained], 3, 1e-4)).norm() <= 0.05 * MU / 2


def test_a_head_too_large_for_dense_curvature(tmp_path, draws):
    inputs, labels = blobs(300, features=140, outputs=60)
    trainer, _ = fit(callback := Newton(**TARGET, weight_decay=1e-3, dirpath=tmp_path / "a"), inputs, labels, 60)
    tolerance = trainer.unlearn(range(10)).parameters["tolerance"]
    weights = draws[-1][0].requires_grad_()
    objective_value(weights, scaled(inputs)[10:], labels[10:], 1e-3).backward()
    assert weights.grad.norm() <= tolerance
    assert weights.numel() > curvature.DENSE_LIMIT
    assert sum(part.numel() for part in kept(callback, "curvature").values()) < 4 * weights.numel()


@pytest.mark.parametrize("method", [Newton, DescentToDelete, CertifiedRemoval])
def test_a_missed_tolerance_certifies_nothing_and_the_next_call_finishes(tmp_path, method):
    trainer, model = fit(callback := method(**TARGET, dirpath=tmp_path / "a"), *blobs())
    before, callback.max_passes = snapshot(callback, model), 1
    with pytest.raises(UnlearningError, match="nothing is certified"):
        trainer.unlearn(range(10))
    assert snapshot(callback, model) == before
    callback.max_passes = 2000
    assert trainer.unlearn([10]).num_forgotten == 11


@pytest.mark.parametrize("method", [Newton, DescentToDelete])
def test_fixed_steps_keep_to_their_cap_their_settings_and_their_rows(tmp_path, method):
    data, options = blobs(), {**TARGET, "weight_decay": 0.1, "dirpath": tmp_path / "a"}
    trainer, model = fit(callback := method(**options, max_forget=5), *data, rows=range(100))
    first, second = trainer.unlearn([0, 1]), trainer.unlearn([2, 3, 4])
    assert first.parameters == second.parameters
    assert any("weights" in name for name in second.leftovers)
    before = snapshot(callback, model)
    with pytest.raises(UnlearningError, match="brings the forgotten rows to 6"):
        trainer.unlearn([5])
    with pytest.raises(UnlearningError, match="need the settings of `fit`"):
        trainer_for(method(**options, max_forget=50)).unlearn([5], model=model)
    with pytest.raises(UnlearningError, match="row"):
        fit(callback, *data, model=model)
    assert snapshot(callback, model) == before
    assert trainer_for(method(**options)).unlearn([5], model=model).parameters["bound"] == "tolerance"
    with pytest.raises(UnlearningError, match="last solved to a tolerance"):
        trainer.unlearn([6])


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (Newton, {"max_forget": 120}, "below the 120 rows"),
        (Newton, {"max_forget": 5, "noise_scale": 0.01}, "needs `noise_scale` ≥"),
        (Newton, {"retain_sensitivity": True}, "single logit"),
        (DescentToDelete, {"max_forget": 5}, "steps, and `max_passes`"),
        (DescentToDelete, {"max_forget": 5, "steps": 2, "noise_scale": 0.01, "weight_decay": 0.1}, "Use `steps` ≥"),
        (CertifiedRemoval, {"noise_scale": 1e-12}, "Use `noise_scale` ≥"),
    ],
)
def test_settings_that_cannot_reach_epsilon_are_refused_before_the_data_is_read(tmp_path, method, options, message):
    inputs, labels = blobs()
    with pytest.raises(UnlearningError, match=message):
        fit(method(**TARGET, **options, dirpath=tmp_path / "a"), inputs * torch.nan, labels)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (Newton, {"epsilon": math.nan}),
        (Newton, {"weight_decay": 0}),
        (Newton, {"weight_decay": 1e-12}),
        (Newton, {"max_forget": 0}),
        (Newton, {"max_forget": 5, "retain_sensitivity": True}),
        (Newton, {"refresh_curvature": "yes"}),
        (DescentToDelete, {"steps": 5}),
        (DescentToDelete, {"delta": 1}),
        (CertifiedRemoval, {"noise_scale": -1}),
        (CertifiedRemoval, {"max_passes": 2.5}),
    ],
)
def test_bad_arguments_are_named(method, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        method(**TARGET | options)


@pytest.mark.parametrize("kind", ["random", "class", "gradient"])
def test_retain_sensitivity_lowers_the_noise_by_the_retained_rows_alone(tmp_path, draws, kind):
    (inputs, labels), found = blobs(features=2, outputs=1), []
    gone = forget_set(kind, scaled(inputs), labels, optimum(scaled(inputs), labels, 1, 0.2))
    for name in "ab":
        callback = Newton(**TARGET, weight_decay=0.2, retain_sensitivity=True, dirpath=tmp_path / name)
        found.append(fit(callback, inputs, labels, 1)[0].unlearn(gone).parameters)
        inputs[gone] = 5.0
    assert found[0] == found[1]
    rows, parameters = scaled(inputs)[rest(gone)], found[0]
    assert parameters["least_eigenvalue"] == pytest.approx(float(torch.linalg.eigvalsh(rows.T @ rows / len(rows))[0]))
    assert parameters["noise_scale"] < 0.0499
    assert 2 * (draws[-1][0] - optimum(rows, labels[rest(gone)], 1, 0.2)).norm() <= MU * parameters["noise_scale"]


@pytest.mark.parametrize("kind", ["random", "class", "gradient"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_certified_removal_charges_at_least_the_gradient_that_it_leaves(tmp_path, draws, outputs, kind):
    inputs, labels = blobs(outputs=outputs)
    callback = CertifiedRemoval(**TARGET, weight_decay=0.05, noise_scale=1.0, noise_seed=1, dirpath=tmp_path / "a")
    trainer, model = fit(callback, inputs, labels, outputs)
    order = forget_set(kind, scaled(inputs), labels, kept(callback, "weights")["weights"])
    gone, retrained = [], []
    for request in ([order[0]], [order[1]], order[2:]):
        certificate = trainer.unlearn(request)
        gone += request
        weights, retained = kept(callback, "weights")["weights"].requires_grad_(), rest(gone)
        loss = len(retained) * objective_value(weights, scaled(inputs)[retained], labels[retained], 0.05, True)
        left = (torch.autograd.grad(loss, weights)[0] + draws[-1][1]).norm()
        assert left <= callback.cost["budget_used"] * certificate.parameters["budget"] + 1e-12 <= MU + 1e-12
        assert torch.equal(weights.float(), model.head.weight)
        retrained.append(callback.cost["retrained"])
    assert retrained[0] == 0
    assert retrained[-1] == 1 or kind != "class"
    assert len({tuple(tilt.flatten().tolist()) for _, tilt in draws}) == 1 + sum(retrained)
    assert (certificate.kind, certificate.leftovers) == ("conditional", ())


def test_certified_removal_stores_no_secret_and_keeps_its_settings(tmp_path, draws):
    _, model = fit(CertifiedRemoval(**TARGET, noise_seed=3, dirpath=tmp_path / "a"), *blobs(features=199))
    tilt = draws[0][1]
    assert tilt.std() == pytest.approx(120 * 1e-4 / 4, rel=0.1)
    for needle in (tilt[0, :2].numpy().tobytes(), (tilt[0, :2] / 120).numpy().tobytes()):
        assert not any(needle in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(UnlearningError, match="other settings cannot certify"):
        trainer_for(CertifiedRemoval(**TARGET, noise_scale=9.0, dirpath=tmp_path / "a")).unlearn([0], model=model)
    certificate = trainer_for(CertifiedRemoval(**TARGET, dirpath=tmp_path / "a")).unlearn([0], model=model)
    assert any("noise_seed" in sentence for sentence in certificate.assumptions)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("method", "options"), [*VARIANTS, (CertifiedRemoval, {"weight_decay": 0.02})])
def test_cuda_certifies(tmp_path, method, options):
    model = LinearProbe(torch.nn.Identity(), 5, 3)
    trainer = trainer_for(method(**TARGET, **options, dirpath=tmp_path / "a"), accelerator="cuda", devices=1)
    trainer.fit(model, loader(*blobs()))
    trainer.unlearn(np.arange(10)).verify(model)
    assert model.head.weight.isfinite().all()


@pytest.mark.parametrize(("outputs", "smoothness"), [(1, 1 / 4), (3, 1 / 2)])
def test_fixed_descent_takes_exactly_the_certified_steps(tmp_path, draws, outputs, smoothness):
    (inputs, labels), decay = blobs(outputs=outputs), 0.05
    callback = DescentToDelete(**TARGET, weight_decay=decay, max_forget=60, steps=8, dirpath=tmp_path / "a")
    trainer, _ = fit(callback, inputs, labels, outputs)
    weights, gradient = draws[0][0], torch.func.grad(objective_value)
    for _ in range(trainer.unlearn(range(30)).parameters["steps"]):
        weights = weights - 2 / (smoothness + 2 * decay) * gradient(weights, scaled(inputs)[30:], labels[30:], decay)
    torch.testing.assert_close(draws[-1][0], weights, rtol=0, atol=1e-10)
