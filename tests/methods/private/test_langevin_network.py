import math
from itertools import islice

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from scipy import stats

from lightning_unlearn import Langevin, UnlearningError
from lightning_unlearn.accounting import SampledGaussian
from lightning_unlearn.accounting.langevin import DecayingRenyi
from lightning_unlearn.methods.private.poisson import PoissonSampler
from tests.methods.private.problems import BUDGET, ROWS, At, Classifier, Quadratic, crash, flat, loader
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:Be aware that when using")

DECLARED = {"temperature": 0.5, "lr": 0.1, "smoothness": 1.0, "log_sobolev": 0.02, "renyi": 0.05}


def langevin(**options):
    return Langevin(**BUDGET | options)


def stored_steps(method):
    return sorted(int(path.name.split("-")[1]) for path in (method.dirpath / "state").iterdir())


def test_requests_go_back_to_the_latest_snapshot_within_budget():
    model, method = Classifier(), langevin(expected_forget=2, snapshots=6)
    trainer = trainer_for(method, max_epochs=4)
    trainer.fit(model, loader())
    trained = flat(model)
    assert trainer.unlearn([0, 1]).parameters["steps"] == 0
    assert torch.equal(flat(model), trained)

    eligible, replayed = [ROWS] * 24, []  # for each step of the surviving chain
    for forgotten in (3, 4, 40):
        old = {path.name: int(path.name.split("-")[1]) for path in (method.dirpath / "state").iterdir()}
        model.served.clear()
        certificate = trainer.unlearn(range(forgotten))
        parameters, retained = certificate.parameters, ROWS - forgotten

        def epsilon(steps, parameters=parameters, retained=retained):
            run = SampledGaussian(1 / 6, [(1, rows - retained) for rows in eligible[:steps]])
            return run.epsilon(delta=1e-5, noise_multiplier=parameters["noise_multiplier"])

        kept = max(step for step in range(0, 25, 4) if epsilon(step) <= 1)
        assert certificate.epsilon == pytest.approx(epsilon(kept))
        assert parameters["steps"] == len(model.served) == 24 - kept
        assert min(row for batch in model.served for row in batch) >= forgotten
        assert (parameters["sample_rate"], parameters["normaliser"]) == pytest.approx((1 / 6, 10))
        assert all((method.dirpath / "state" / name).exists() == (step <= kept) for name, step in old.items())
        assert stored_steps(method) == list(range(0, 25, 4))
        eligible[kept:] = [retained] * (24 - kept)
        replayed.append(24 - kept)
    assert 0 < replayed[0] < replayed[-1] == 24


def test_a_replay_starts_from_the_snapshot_and_adds_fresh_noise():
    """With no gradient the weights are the sum of the noise, so two models share what their chains share."""
    model = Quadratic()
    trainer = trainer_for(langevin(expected_forget=2, snapshots=12, noise_seed=0))
    trainer.fit(model, loader())
    trained, parameters = flat(model), trainer.unlearn([0, 1, 2]).parameters
    deviation = parameters["temperature"] * math.sqrt(2 * parameters["lr"] * 12)
    assert deviation == pytest.approx(parameters["lr"] * parameters["noise_multiplier"] / 10 * math.sqrt(12))
    assert [trained.std(), flat(model).std()] == pytest.approx([deviation] * 2, rel=0.025)
    assert 0 < parameters["steps"] < 12
    assert stats.pearsonr(trained, flat(model))[0] == pytest.approx(1 - parameters["steps"] / 12, abs=0.03)


def test_after_going_back_to_the_start_the_forgotten_rows_leave_no_bit():
    def run(scale):
        data, model = loader(), Classifier()
        data.dataset.tensors[0][:20] *= scale
        trainer = trainer_for(langevin(noise_seed=0), accumulate_grad_batches=2)
        trainer.fit(model, data)
        trained = flat(model)
        assert trainer.unlearn(range(20)).epsilon == 0
        return trained, flat(model)

    (trained, clean), (other_trained, other_clean) = run(1), run(-3)
    assert not torch.equal(trained, other_trained)
    assert torch.equal(clean, other_clean)


def test_the_chain_ignores_the_modules_optimizer_and_stays_in_its_ball():
    model = Classifier(optimizer=lambda _: 1 / 0)
    trainer = trainer_for(langevin(radius=0.7, temperature=1.0))
    trainer.fit(model, loader())
    assert 0.699 < flat(model).norm() <= 0.7
    trainer.unlearn(range(30))
    assert 0.699 < flat(model).norm() <= 0.7
    assert "configure_optimizers" not in vars(model)


def test_a_new_process_replays_into_a_new_model_with_frozen_layers():
    def frozen(seed):
        model = Classifier(seed=seed)
        model.net[0].requires_grad_(False)
        return model

    saver = ModelCheckpoint("saved")
    with pytest.raises(OSError, match="went down"):
        trainer_for(langevin(dirpath="lineage"), saver, At(9, crash)).fit(frozen(0), loader())
    method = langevin(dirpath="lineage")
    trainer_for(method).fit(frozen(1), loader(), ckpt_path=saver.best_model_path)
    assert stored_steps(method) == list(range(13))

    model = frozen(2)
    certificate = trainer_for(method).unlearn([0, 1], model=model, train_dataloaders=loader())
    assert 0 < certificate.parameters["steps"] < certificate.parameters["train_steps"] == 12
    assert torch.equal(model.net[0].weight, frozen(0).net[0].weight)


def test_a_replay_after_early_stopping_does_not_depend_on_when_it_stopped():
    def parameters(threshold):
        stopper = EarlyStopping("val_loss", stopping_threshold=threshold, patience=9)
        trainer = trainer_for(langevin(expected_forget=4), stopper, max_epochs=3)
        trainer.fit(Classifier(), loader(), loader())
        return trainer.global_step, trainer.unlearn(range(5)).parameters

    (short, stopped), (long, whole) = parameters(1e9), parameters(None)
    assert (short, long) == (6, 18)
    assert stopped == whole
    assert 0 < whole["steps"] < 12


def test_a_hook_that_brings_the_old_model_back_fails_the_request():
    model, trainer = Classifier(), trainer_for(langevin())
    trainer.fit(model, loader())
    old = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.on_train_start = lambda: model.load_state_dict(old)
    with pytest.raises(UnlearningError, match="were replaced"):
        trainer.unlearn(range(10))
    del model.on_train_start
    assert trainer.unlearn([]).num_forgotten == 10


@pytest.mark.parametrize("options", [{"expected_forget": 2}, DECLARED])
def test_two_ranks_train_and_replay_as_one_does(options):
    def run(batch_size, **devices):
        model, trainer = Classifier(), trainer_for(langevin(noise_seed=0, **options), **devices)
        trainer.fit(model, loader(batch_size))
        return trainer.unlearn([0, 1, 2], model=model, train_dataloaders=loader(batch_size)).parameters, flat(model)

    (one, single), (two, double) = run(20), run(10, devices=2, strategy="ddp_fork")
    assert one == two
    assert one["steps"] > 0
    torch.testing.assert_close(single, double)


def test_with_declared_constants_the_chain_has_the_gaussian_law_of_a_quadratic_loss():
    model, data = Quadratic(curvature=0.1), loader(25)
    labels = data.dataset.tensors[1].copy_(100 * (torch.arange(ROWS) < 30)).double()
    method = langevin(**DECLARED, weight_decay=0.05, grad_clip=1e5, noise_seed=0)
    trainer = trainer_for(method, max_steps=8, max_epochs=-1)
    steps = DecayingRenyi.non_convex(**DECLARED).steps(**BUDGET)
    mean = variance = 0.0
    for forgotten, count in [(0, 8), (10, steps), (25, steps)]:
        if forgotten:
            certificate = trainer.unlearn(range(forgotten))
            assert (certificate.kind, certificate.parameters["steps"]) == ("conditional", steps)
            assert any("log-Sobolev" in sentence for sentence in certificate.assumptions)
        else:
            trainer.fit(model, data)
        for _ in range(count):
            mean = 0.985 * mean + 0.01 * float(labels[forgotten:].mean())
            variance = 0.985**2 * variance + 2 * 0.1 * 0.5**2
        assert stats.kstest((flat(model) - mean) / math.sqrt(variance), "norm").pvalue > 1e-3
    assert len(stored_steps(method)) == 2
    assert trainer.accumulate_grad_batches == 1


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"steps": 3}, {}, "LinearProbe"),
        ({"expected_forget": ROWS}, {}, "below the 60 rows"),
        (DECLARED, {"limit_train_batches": 2}, "reads all rows"),
        (DECLARED | {"log_sobolev": 1e6}, {}, "Raise the temperature"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_training(options, flags, message):
    model = Classifier()
    with pytest.raises(UnlearningError, match=message):
        trainer_for(langevin(**options), **flags).fit(model, loader())
    assert not model.served


def test_a_chain_keeps_its_settings():
    model = Classifier()
    trainer_for(langevin(lr=0.2)).fit(model, loader())
    with pytest.raises(UnlearningError, match=r"began with lr=0\.2"):
        trainer_for(langevin(lr=0.3)).fit(model, loader())
    with pytest.raises(UnlearningError, match="began with"):
        trainer_for(langevin(**DECLARED)).unlearn([0], model=model, train_dataloaders=loader())


@pytest.mark.parametrize("bad", [{"temperature": 0}, {"radius": math.inf}, {"snapshots": 0}, {"smoothness": 1.0}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        langevin(**bad)


def test_no_certificate_for_a_replay_that_ends_early(monkeypatch):
    model, trainer = Classifier(), trainer_for(langevin())
    trainer.fit(model, loader())
    trained, batches = flat(model), PoissonSampler.__iter__
    monkeypatch.setattr(PoissonSampler, "__iter__", lambda self: islice(batches(self), 5))
    with pytest.raises(UnlearningError, match="Only 5 of 12"):
        trainer.unlearn(range(20))
    assert torch.equal(flat(model), trained)
