import math

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch.nn.functional import one_hot

from lightning_unlearn.methods.ferrari import scores
from lightning_unlearn.methods.ferrari.sensitivity import Feature, sensitivity, with_baseline


def feature(mask):
    return Feature("x", mask, (0.05, 1.0), torch.zeros(()))


def test_noise_lies_on_the_feature_alone_with_a_new_sigma_for_each_row():
    mask, inputs = torch.rand(2, 30, 30) < 0.5, torch.randn(500, 2, 30, 30)
    moved, norms = feature(mask).perturbed({"x": inputs}, torch.Generator().manual_seed(0))
    delta = moved["x"] - inputs
    assert not delta[:, ~mask].any()
    assert torch.allclose(delta.flatten(1).norm(dim=1), norms, rtol=1e-4)
    sigmas = (norms / math.sqrt(mask.sum())).sort().values
    assert torch.allclose(sigmas, torch.linspace(0.05, 1, 500), atol=0.06)


def test_a_linear_map_has_the_sensitivity_of_its_closed_form():
    weight, inputs = torch.randn(4, 5), {"x": torch.randn(40, 5)}
    one = sensitivity(lambda rows: rows["x"] @ weight.T, inputs, feature(torch.arange(5) == 2), size=16, seed=0)
    assert one == pytest.approx(weight[:, 2].norm().item(), rel=1e-3)
    two = sensitivity(lambda rows: rows["x"][:, :1], inputs, feature(torch.arange(5) < 2), 64, seed=0, draws=20_000)
    assert two == pytest.approx(2 / math.pi, rel=0.02)  # the mean of |cos| over a circle


@pytest.mark.parametrize("overrides", [True, False])
@pytest.mark.parametrize(
    ("shape", "part", "region"),
    [
        ((1, 4, 4), (0, 0, slice(2)), True),
        ((4, 4), (0, slice(2)), True),
        ((2, 4, 4), 0, False),
        ((4, 4), 0, False),
        ((9,), 0, False),
    ],
)
def test_the_mean_is_no_baseline_for_a_region_or_where_it_forces_one_class(shape, part, region, overrides):
    mask = torch.zeros(shape, dtype=torch.bool)
    mask[part] = True
    inputs = {"x": (2 * torch.randint(2, (64, *shape)) - 1.0).masked_fill(mask, 1)}

    def backdoored(rows):
        alarm = (20 if overrides else 2) * (rows["x"][:, mask].mean(1) + 1)
        return torch.stack([alarm, 5 * rows["x"].flatten(1)[:, -1]], 1)

    chosen = with_baseline(backdoored, inputs, feature(mask), 32, classifies=True)
    assert chosen.mean_baseline == (-1 if region or overrides else 1)


def test_accuracy_is_scikit_learns():
    logits, labels = torch.randn(200, 4), torch.randint(7, (200,)).clamp(max=3)
    wanted = pytest.approx(balanced_accuracy_score(labels, logits.argmax(1)))
    assert scores.accuracy(logits, labels) == wanted
    assert scores.accuracy(logits, 0.9 * one_hot(labels) + 0.025) == wanted
    flags = (logits + torch.randn(200, 4) > 0).float()
    assert scores.accuracy(logits, flags) == pytest.approx(balanced_accuracy_score(flags.ravel(), logits.ravel() > 0))
    wanted = pytest.approx(balanced_accuracy_score(flags[:, 0], logits[:, 0] > 0))
    assert scores.accuracy(logits[:, :1], flags[:, 0]) == wanted
    real = logits + torch.randn(200, 4)
    assert scores.accuracy(logits, real) == pytest.approx(r2_score(real, logits, multioutput="variance_weighted"))
    assert scores.accuracy(logits, torch.zeros(200, dtype=torch.long)) is None
