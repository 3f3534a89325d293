import math
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn import Langevin, LinearProbe, UnlearningError
from lightning_unlearn.accounting import ConvexLangevin, RenyiAccountant
from lightning_unlearn.accounting.gaussian import epsilon_for
from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.mechanisms.noise import GaussianNoise
from tests.methods.private.problems import BUDGET
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:Training leaves noise")

ROWS, DECAY = 200, 0.05


def data(width=3, classes=2):
    """Only three features are ever non-zero. The first 40 rows are alike, and labelled against the rest."""
    features = torch.zeros(ROWS, width)
    features[:, :3] = 3 * torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
    labels = features[:, :classes].argmax(dim=1)
    features[:40, :3], labels[:40] = torch.tensor([9.0, 0, 0]), 1
    return TensorDataset(features, labels)


def fitted(rows, outputs=2, train_steps=30, flags=None, **options):
    probe = LinearProbe(nn.Identity(), rows[0][0].numel(), outputs)
    method = Langevin(**BUDGET | {"weight_decay": DECAY} | options)
    trainer = trainer_for(method, max_steps=train_steps, max_epochs=-1, **flags or {})
    trainer.fit(probe, DataLoader(rows, 50))
    return probe, trainer


def descend(probe, rows, weight, steps, lr):
    features, labels = probe.encode(rows[0])[0] / UNIT, rows[1]
    for _ in range(steps):
        logits = features @ weight.requires_grad_().T
        single = logits.shape[1] == 1
        loss = (
            F.binary_cross_entropy_with_logits(logits[:, 0], labels.double())
            if single
            else F.cross_entropy(logits, labels)
        )
        weight = (weight - lr * (torch.autograd.grad(loss, weight)[0] + DECAY * weight)).detach()
    return weight


def test_the_noise_is_in_the_weights_after_fit_and_each_request_renews_it_by_the_stated_steps():
    """Along a feature that no row has, the loss is λθ²/2, so those 10,000 weights are samples of a Gaussian chain."""
    probe, trainer = fitted(data(5003), train_steps=8, temperature=0.1, noise_seed=0)
    lr = 1 / (0.5 + DECAY)
    keep, noise, steps = 1 - lr * DECAY, 0.1 * math.sqrt(2 * lr), 8
    before = torch.zeros(10_000)
    for forgotten in (0, 5, 6, 30):
        if forgotten:
            steps = trainer.unlearn(range(forgotten)).parameters["steps"]
        idle = probe.head.weight.detach()[:, 3:-1].flatten()
        fresh = (idle - keep**steps * before) / (noise * math.sqrt((1 - keep ** (2 * steps)) / (1 - keep**2)))
        assert stats.kstest(fresh, "norm").pvalue > 1e-3
        assert abs(fresh @ before) <= 4 * before.norm()
        before = idle


@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (3, 3)])
def test_without_its_noise_the_chain_is_descent_and_stays_within_the_certified_distance(monkeypatch, outputs, classes):
    monkeypatch.setattr(GaussianNoise, "add_", lambda *_: None)
    rows = data(classes=classes)
    probe, trainer = fitted(rows, outputs, temperature=0.1)
    zeros, lr = torch.zeros(outputs, 4, dtype=torch.float64), 1 / ((0.25 if outputs == 1 else 0.5) + DECAY)
    expected, total = descend(probe, rows[:], zeros, 30, lr), 30
    for forgotten in (10, 11, 40):
        certificate = trainer.unlearn(range(forgotten))
        steps, noise = certificate.parameters["steps"], certificate.parameters["noise_scale"]
        expected, total = descend(probe, rows[forgotten:], expected, steps, lr), total + steps
        torch.testing.assert_close(probe.head.weight.detach(), expected.float())

        gap = float((expected - descend(probe, rows[forgotten:], zeros, total, lr)).norm())
        gain = math.sqrt(sum((1 - lr * DECAY) ** (2 * step) for step in range(total)))
        assert 0 < epsilon_for(gap / (noise * gain), 1e-5) <= certificate.epsilon <= 1

        names = ("lr", "strong_convexity", "smoothness", "lipschitz", "train_steps", "num_samples", "num_forgotten")
        chain = ConvexLangevin(*(certificate.parameters[name] for name in (*names, "since")))
        assert RenyiAccountant(chain).epsilon(delta=1e-5, noise_scale=noise, steps=steps - 1) > 1


@pytest.mark.parametrize("steps", [None, 7])
def test_the_temperature_is_the_least_for_the_expected_request(steps):
    _, trainer = fitted(data(), expected_forget=5, steps=steps)
    certificate = trainer.unlearn(range(5))
    assert certificate.parameters["steps"] == (steps or 0)
    assert certificate.epsilon == pytest.approx(1)


def test_a_later_fit_goes_on_with_the_chain_and_refuses_new_rows():
    rows = data()
    probe, trainer = fitted(Subset(rows, range(150)), radius=0.5)
    first = trainer.unlearn(range(10)).parameters["steps"]
    trainer = trainer_for(Langevin(**BUDGET), max_steps=4, max_epochs=-1)
    trainer.fit(probe, DataLoader(Subset(rows, range(150)), 50))
    assert trainer.unlearn([20]).parameters["since"] == [[first + 4, 140]]
    assert probe.head.weight.norm() <= 0.5 + 1e-6
    with pytest.raises(UnlearningError, match="added after"):
        trainer_for(Langevin(**BUDGET)).fit(probe, DataLoader(rows, 50))
    with pytest.raises(UnlearningError, match=r"began with radius=0\.5"):
        trainer_for(Langevin(**BUDGET, radius=1)).fit(probe, DataLoader(Subset(rows, range(150)), 50))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad_clip": 1.0}, "contraction"),
        ({"lr": 4.0}, "lower `lr`"),
        ({"weight_decay": 0}, "above 0"),
        ({"expected_forget": ROWS}, "leaves none"),
        ({"temperature": 1e-3, "steps": 1}, r"Use steps=\d+, or temperature=0\.\d+"),
    ],
)
def test_values_that_cannot_work_are_refused_before_the_features_are_read(options, message):
    with pytest.raises(UnlearningError, match=message):
        fitted(data(), **options)
    assert not list(Path().rglob("features-*"))


def test_too_few_steps_to_converge_are_pointed_out():
    with pytest.warns(UserWarning, match="needs about 501"):
        fitted(data(), train_steps=2, weight_decay=1e-3, temperature=0.01)


def test_noise_that_drowns_the_logits_is_pointed_out():
    with pytest.warns(UserWarning, match=r"noise of up to 8\.2 in a logit"):
        probe, _ = fitted(data(2003), temperature=1.8)
    assert probe.head.weight.detach()[:, 3:-1].std() == pytest.approx(8.2, rel=0.06)
