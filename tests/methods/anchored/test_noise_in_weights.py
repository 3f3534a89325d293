"""NoisyFinetune's guarantee, measured in the weights that come out."""

import math
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent
from lightning_unlearn.records.ledger import Ledger
from tests.support import Net, files_in, fitted, loader, same_bits, state_of, trainer_for

WIDTH = 2000  # 20,003 weights, so that a standard deviation is measured to 0.5%


def bare(**options):
    """From the zero anchor with no recovery, the weights are the noise and a drift of norm under μτ/2."""
    return NoisyFinetune(**{"epsilon": 1.0, "delta": 1e-5, "anchor": "zero", "recovery_epochs": 0} | options)


def flat(model):
    return torch.cat([parameter.detach().double().flatten() for parameter in model.parameters()])


def assert_noise(model, certificate):
    claimed = certificate.parameters["noise_scale"] * math.sqrt(certificate.parameters["steps"])
    assert flat(model).std().item() == pytest.approx(claimed, rel=0.025)


def correlation(first, second):
    size = min(first.numel(), second.numel())
    return abs(torch.corrcoef(torch.stack([first.flatten()[:size], second.flatten()[:size]]))[0, 1].item())


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"accumulate_grad_batches": 4},
        {"limit_train_batches": 1, "max_steps": 1, "max_time": {"seconds": 0.001}, "gradient_clip_val": 1e-9},
        {"precision": "bf16-true"},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
        {"strategy": "ddp_fork", "devices": 2, "accumulate_grad_batches": 2},
        {"strategy": "ddp_fork", "devices": 3},
    ],
    ids=str,
)
def test_the_noise_is_what_the_certificate_says(flags):
    trainer, model = fitted(bare(steps=7), Net(WIDTH), **flags)
    certificate = trainer.unlearn([1], train_dataloaders=loader())
    certificate.verify(model)
    assert (certificate.epsilon, certificate.delta, certificate.parameters["steps"]) == (1.0, 1e-5, 7)
    assert_noise(model, certificate)


def test_the_measurement_fails_when_noise_is_missing(monkeypatch):
    whole = GaussianNoise.step_
    monkeypatch.setattr(
        GaussianNoise, "step_", lambda self, values, std, **rest: whole(self, values, std * 0.9, **rest)
    )
    trainer, model = fitted(bare(), Net(WIDTH))
    with pytest.raises(AssertionError):
        assert_noise(model, trainer.unlearn([1]))


def test_weight_decay_shrinks_the_noise_as_accounted():
    trainer, model = fitted(bare(steps=6, lr=0.1, weight_decay=3.0, noise_scale=0.5), Net(WIDTH))
    trainer.unlearn([1])
    assert flat(model).std().item() == pytest.approx(0.5 * math.sqrt(sum(0.7 ** (2 * k) for k in range(6))), rel=0.025)


def test_any_two_models_end_within_the_accounted_distance():
    """With the same noise, what is left between two runs is the μτ that the bound must hide."""
    ends = []
    for sign in (1, -1):
        torch.manual_seed(0)
        trainer, model = fitted(bare(noise_seed=3))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(sign * 1e4)
        certificate = trainer.unlearn([1])
        ends.append(flat(model))
    run = certificate.parameters
    distance = (ends[0] - ends[1]).norm().item() / (run["noise_scale"] * math.sqrt(run["steps"]))
    assert 0.1 < distance <= 0.268052
    assert any("noise_seed" in sentence for sentence in certificate.assumptions)


@pytest.mark.parametrize("noise_seed", [None, 0])
def test_noise_is_independent_across_layers_and_requests(noise_seed):
    trainer, model = fitted(bare(noise_seed=noise_seed), Net(WIDTH))
    trainer.unlearn([1])
    first = flat(model)
    assert correlation(model.layers[0].weight.detach(), model.layers[3].weight.detach()) < 0.06
    trainer.unlearn([2])
    assert correlation(first, flat(model)) < 0.04


def test_seed_everything_does_not_fix_the_noise():
    ends = []
    for _ in range(2):
        seed_everything(0)
        trainer, model = fitted(bare(), Net(WIDTH))
        trainer.unlearn([1])
        ends.append(flat(model))
    assert correlation(*ends) < 0.04


class Unruly(Net):
    """Every way in which a module can skip, repeat or redo a step."""

    def __init__(self):
        super().__init__(WIDTH)
        self.unused = nn.Parameter(torch.ones(4000))
        self.unruly = False

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.should_stop = self.unruly
        return -1 if self.unruly else None

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return [loss, None, loss * math.nan, loss * math.inf][batch_idx % 4] if self.unruly else loss

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        for _ in range(3):
            optimizer.step(closure)

    def on_train_batch_end(self, *args):
        self.unused.data.fill_(1.0)

    def on_fit_end(self):
        self.unused.data.fill_(1.0)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_module_cannot_change_the_steps():
    method = bare(steps=8)
    trainer, model = fitted(method, Unruly())
    model.unruly = True
    certificate = trainer.unlearn([1])
    assert_noise(model, certificate)
    assert abs(model.unused.mean().item()) < 0.01
    assert Ledger(method.dirpath).issued()[0].cost["notes"] == {"non_finite_gradients": 4}
    assert "non_finite" not in certificate.to_json()


def test_a_grad_scaler_skips_no_step():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    trainer, model = fitted(bare(), Net(WIDTH), plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_epochs=1)
    assert_noise(model, trainer.unlearn([1]))


def test_steps_read_whole_groups_of_full_batches():
    sizes = []

    class Counting(Net):
        def training_step(self, batch, batch_idx):
            sizes.append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    trainer, _ = fitted(bare(steps=9), Counting(), accumulate_grad_batches=4)
    sizes.clear()
    trainer.unlearn([1, 2, 3])
    assert sizes == [8] * 36


def test_no_certificate_for_fewer_steps(monkeypatch):
    trainer, model = fitted(bare(steps=5))
    weights, step = state_of(model), NoisyDescent.step
    monkeypatch.setattr(NoisyDescent, "step", lambda self: step(self) if self.steps < 4 else None)
    with pytest.raises(UnlearningError, match="Only 4 of 5"):
        trainer.unlearn([1])
    assert same_bits(model, weights)


def test_tied_weights_are_noised_once_and_shared_memory_is_refused():
    model = Net(WIDTH)
    model.twin = nn.Linear(6, WIDTH, bias=False)
    model.twin.weight = model.layers[0].weight
    trainer, _ = fitted(bare(), model)
    assert_noise(model, trainer.unlearn([1]))
    assert model.twin.weight is model.layers[0].weight

    model.twin.weight = nn.Parameter(model.layers[0].weight.data[1:])
    with pytest.raises(UnlearningError, match="same memory"):
        trainer.unlearn([2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1, "noise_scale": 1e-3, "model_clip": 1.0, "grad_clip": 1.0, "lr": 0.1}, "noise_scale=8.2"),
        ({"epsilon": 1e14}, "spacing"),
    ],
)
def test_what_cannot_be_certified_is_refused_before_any_change(options, message):
    method = bare(**options)
    trainer, model = fitted(method)
    weights, files = state_of(model), files_in(method.dirpath)
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn([1])
    assert same_bits(model, weights) and files_in(method.dirpath) == files


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_cuda(precision):
    trainer, model = trainer_for(bare(), accelerator="cuda", devices=1, precision=precision), Net(WIDTH, norm=True)
    trainer.fit(model, loader())
    certificate = trainer.unlearn([1])
    certificate.verify(model)
    assert_noise(model, certificate)


@pytest.mark.parametrize(
    ("make", "claim", "message"), [(bare, {"epsilon": 0.5}, "run supports"), (Retrain, {"delta": 0.1}, "claims")]
)
def test_no_certificate_for_a_claim_that_the_run_does_not_support(monkeypatch, make, claim, message):
    trainer, model = fitted(method := make())
    weights, forget = state_of(model), type(method).forget
    monkeypatch.setattr(type(method), "forget", lambda *args: replace(forget(*args), **claim))
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn([1])
    assert same_bits(model, weights)
