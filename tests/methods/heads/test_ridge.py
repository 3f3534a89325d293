"""What `Ridge` chooses from its sums, against scikit-learn. test_exact.py holds each choice to a fresh fit's bits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import datasets, linear_model, pipeline, preprocessing
from torch import nn
from torch.nn import functional as F

from lightning_unlearn import LayerFeatures, LinearProbe, NearestCentroid, Newton, Ridge, UnlearningError
from tests.methods.heads.problems import blobs, flags, scaled
from tests.methods.heads.runs import TARGET, fit, loader
from tests.support import same_bits, trainer_for

NORM = 20.0  # above every row's, so that all are scaled alike
ALPHA = NORM**2 + (NORM / 4) ** 2  # a weight decay of 1, in the units of the inputs


def rare(rows, features=5):
    """The label 1 has 2% of the rows, and overlaps the other."""
    generator = torch.Generator().manual_seed(0)
    labels = (torch.arange(rows) % 50 == 0).long()
    return torch.randn(rows, features, generator=generator) + labels[:, None] * 1.2, labels


def outputs_of(model, inputs):
    return model(inputs).detach().numpy()


@pytest.mark.parametrize("class_weight", ["balanced", {1: 7.0, 2: 0.5}])
def test_weighted_classes_are_scikit_learns(class_weight):
    inputs, labels = blobs(300)
    labels[150:] = 0
    trainer, model = fit(Ridge(class_weight=class_weight), inputs, labels, feature_norm=NORM)
    assert trainer.unlearn(range(40)).parameters["class_scatter"] == "own"
    reference = linear_model.RidgeClassifier(alpha=0.01 * ALPHA, class_weight=class_weight).fit(
        inputs[40:], labels[40:]
    )
    np.testing.assert_allclose(outputs_of(model, inputs), reference.decision_function(inputs), atol=2e-3)


def test_pooled_classes_keep_their_means_and_share_their_scatter(monkeypatch):
    monkeypatch.setattr("lightning_unlearn.methods.heads.least_squares._OWN_CLASSES", 1)
    inputs, labels = blobs(90, features=140)
    labels[60:] = 0
    trainer, model = fit(Ridge(class_weight="balanced"), inputs, labels)
    assert trainer.unlearn([0]).parameters["class_scatter"] == "pooled"
    rows, hot = scaled(inputs)[1:], F.one_hot(labels[1:]).double()
    means, weights = hot @ (hot.T @ rows / hot.sum(0)[:, None]), hot @ (89 / 3 / hot.sum(0))
    gram = (
        (rows - means).T @ (rows - means) + means.T * weights @ means + F.pad(torch.full((140,), 0.01), (0, 1)).diag()
    )
    expected = torch.linalg.solve(gram, rows.T * weights @ (2 * hot - 1))
    torch.testing.assert_close(model.head.weight, expected.T.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("own", [100, 1], ids=["own", "pooled"])
def test_balancing_recalls_a_rare_class_and_may_begin_at_a_request(monkeypatch, own):
    monkeypatch.setattr("lightning_unlearn.methods.heads.least_squares._OWN_CLASSES", own)
    inputs, labels = rare(6000)
    trainer, model = fit(callback := Ridge(), inputs, labels, 2, range(1500))

    def recalls():
        hits = model(inputs[1500:]).argmax(dim=1) == labels[1500:]
        return [float(hits[labels[1500:] == label].double().mean()) for label in (0, 1)]

    assert recalls()[1] < 0.05
    callback.class_weight = "balanced"
    trainer.unlearn([0])
    assert min(recalls()) > 0.8
    assert same_bits(model, fit(Ridge(class_weight="balanced"), inputs, labels, 2, range(1, 1500))[1])


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_standardised_raw_columns_are_scikit_learns(load, class_weight):
    inputs, labels = load(return_X_y=True)
    inputs = np.c_[inputs, np.arange(len(inputs)) == 0, 1e9 + 1e5 * np.cos(np.arange(len(inputs)))]
    inputs[1, 0] = 1e6  # an outlier, and a column that only row 0 keeps from being constant
    callback, outputs = Ridge(weight_decay=1.0, standardize=True, class_weight=class_weight), int(labels.max()) + 1
    trainer, model = fit(callback, torch.tensor(inputs), torch.tensor(labels), outputs if outputs > 2 else 1)
    trainer.unlearn([0, 1])
    steps = preprocessing.StandardScaler(), linear_model.RidgeClassifier(class_weight=class_weight)
    expected = pipeline.make_pipeline(*steps).fit(inputs[2:], labels[2:]).decision_function(inputs[2:])
    loaded = LinearProbe.load_from_checkpoint(callback.checkpoint_path, backbone=nn.Identity())
    np.testing.assert_allclose(outputs_of(loaded, torch.tensor(inputs[2:])).squeeze(), expected, atol=1e-4)
    assert same_bits(loaded, model)


def test_standardised_regression_is_scikit_learns():
    inputs, targets = datasets.load_diabetes(return_X_y=True, scaled=False)
    _, model = fit(Ridge(weight_decay=5.0, standardize=True), torch.tensor(inputs), torch.tensor(targets), 1)
    reference = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(5.0)).fit(inputs, targets)
    np.testing.assert_allclose(outputs_of(model, torch.tensor(inputs))[:, 0], reference.predict(inputs), atol=1e-3)
    with pytest.raises(UnlearningError, match="no probabilities"):
        model.predict_proba(torch.tensor(inputs))


def test_a_wide_head_standardises_its_unit_rows(monkeypatch):
    monkeypatch.setattr("lightning_unlearn.methods.heads.ridge.RAW_FEATURES", 4)
    inputs, labels = blobs()
    inputs[:, 0] /= 20
    _, model = fit(Ridge(weight_decay=30.0, standardize=True), inputs, labels, feature_norm=NORM)
    reference = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.RidgeClassifier(30.0))
    expected = reference.fit(inputs, labels).decision_function(inputs)
    np.testing.assert_allclose(outputs_of(model, inputs), expected, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_several_labels_are_scikit_learns(dtype):
    inputs, targets = flags()
    trainer, model = fit(Ridge(), inputs, targets.to(dtype), feature_norm=NORM)
    trainer.unlearn(range(20))
    reference = linear_model.RidgeClassifier(alpha=0.01 * ALPHA).fit(inputs[20:], targets[20:].long())
    np.testing.assert_allclose(outputs_of(model, inputs), reference.decision_function(inputs), atol=2e-3)
    hits = (model(inputs) > 0) == targets
    assert torch.equal(model.predict_proba(inputs) > 0.5, model(inputs) > 0)
    (found,) = trainer.test(model, loader(inputs, targets.to(dtype)), verbose=False)
    assert found["test_acc"] == pytest.approx(hits.float().mean())
    assert found["test_exact_match"] == pytest.approx(hits.all(dim=1).float().mean())
    assert found["test_loss"] == pytest.approx(
        F.binary_cross_entropy_with_logits(model(inputs), targets.float()).item()
    )


def test_a_plain_fit_learns_several_labels():
    (inputs, targets), model = flags(), LinearProbe(nn.Identity(), 5, 3)
    trainer_for(max_epochs=8).fit(model, loader(inputs, targets))
    assert ((model.predict_proba(inputs) > 0.5) == targets).float().mean() > 0.85


@pytest.mark.parametrize(("rows", "noise"), [(400, 0.001), (400, 10.0), (40, 1.0)])
def test_auto_is_near_the_best_on_new_rows(rows, noise):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4000, 60, generator=generator) / torch.arange(1, 61)
    clean = 100 + inputs @ torch.randn(60, 20, generator=generator)
    targets = clean + noise * torch.randn(4000, 20, generator=generator)
    trainer, model = fit(Ridge(weight_decay="auto"), inputs, targets, 20, range(rows + 1), feature_norm=8.0)
    parameters = trainer.unlearn([rows]).parameters
    errors = [
        np.square(linear_model.Ridge(alpha).fit(inputs[:rows], targets[:rows]).predict(inputs) - targets.numpy())[rows:]
        for alpha in np.logspace(-5, 4, 19)
    ]
    assert (model(inputs) - targets)[rows:].square().mean() < 1.05 * min(map(np.mean, errors)) + 1e-5
    by_hand = Ridge(weight_decay=parameters["weight_decay"])
    assert same_bits(model, fit(by_hand, inputs, targets, 20, range(rows), feature_norm=8.0)[1])


def test_auto_raises_its_guess_for_labels_only_when_the_rows_are_few():
    inputs, labels = blobs(3000, features=60, outputs=6)
    inputs += 8 * torch.randn(3000, 60, generator=torch.Generator().manual_seed(1))
    (many, _), (few, model) = (fit(Ridge(weight_decay="auto"), inputs, labels, 6, range(rows)) for rows in (2000, 70))
    assert many.unlearn([0]).parameters["weight_decay"] < 0.02 < 0.2 < few.unlearn([0]).parameters["weight_decay"]
    models = model, fit(Ridge(), inputs, labels, 6, range(1, 70))[1]
    chosen, fixed = ((model(inputs[70:]).argmax(dim=1) == labels[70:]).float().mean() for model in models)
    assert chosen > fixed + 0.05


@pytest.mark.parametrize("rows", [[0], [0, 3], [0, 1]], ids=["one row", "one class", "two rows"])
@pytest.mark.parametrize("standardize", [False, True])
def test_hardly_any_rows_still_give_a_head(rows, standardize):
    inputs, labels = blobs()
    callback = Ridge(weight_decay="auto", class_weight="balanced", standardize=standardize)
    _, model = fit(callback, inputs, labels, rows=rows)
    torch.testing.assert_close(model.predict_proba(inputs).sum(dim=1), torch.ones(120))
    assert set(model(inputs[rows]).argmax(dim=1).tolist()) <= set(labels[rows].tolist())


@pytest.mark.parametrize("outputs", [1, 2, 6])
def test_probabilities_are_calibrated_on_new_rows(outputs):
    inputs, labels = blobs(6000, outputs=outputs)
    inputs += torch.randn(6000, 5, generator=torch.Generator().manual_seed(1)) * 1.5
    _, model = fit(Ridge(), inputs, labels, outputs, range(1000))
    chances = model.predict_proba(inputs[1000:])
    sure, guess = (torch.cat([1 - chances, chances], dim=1) if outputs == 1 else chances).max(dim=1)
    assert 0.5 < sure.mean() < 0.97
    assert abs(sure.mean() - (guess == labels[1000:]).float().mean()) < 0.05


def test_features_that_say_nothing_give_the_classes_shares():
    inputs, labels = rare(1000)
    _, model = fit(Ridge(weight_decay="auto"), inputs.roll(1, 0), labels, 2, feature_norm=NORM)
    assert model.predict_proba(inputs)[:, 1].mean() == pytest.approx(0.02, abs=0.005)


@pytest.mark.parametrize(
    ("method", "data", "message"),
    [
        (Ridge(class_weight={3: 2}), blobs(), "labels are 0 to 2"),
        (Ridge(class_weight="balanced"), flags(), "one integer label"),
        (Ridge(), (flags()[0], 2 * flags()[1]), "not all of them are 0 or 1"),
        (Newton(**TARGET), flags(), "Use `Ridge` for several labels"),
        (Ridge(standardize=True), (1e11 * blobs()[0], blobs()[1]), "overflow"),
    ],
)
def test_targets_and_options_that_do_not_match_are_refused(method, data, message):
    with pytest.raises(UnlearningError, match=message):
        fit(method, *data)


def test_standardize_cannot_change_under_a_cache():
    trainer, _ = fit(callback := Ridge(), *blobs())
    callback.standardize = True
    with pytest.raises(UnlearningError, match="cached for `standardize=False`"):
        trainer.unlearn([0])


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": "best"},
        {"class_weight": "even"},
        {"class_weight": {0: 0}},
        {"class_weight": {"a": 1}},
        {"standardize": 1},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Ridge(**options)


def test_a_width_beyond_the_memory_is_refused_unless_the_head_needs_no_square(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**9))
    inputs, labels = blobs(6, features=20_000)
    with pytest.raises(UnlearningError, match=r"20,000 features take 4.0 GB.* at most 9,999"):
        fit(Ridge(), inputs * torch.nan, labels)  # before any row is read
    assert fit(NearestCentroid(), inputs, labels)[0].unlearn([0]).num_retained == 5
    features = LayerFeatures(nn.Sequential(nn.Conv2d(1, 200, 1)), {"0": 10}, example=torch.zeros(1, 1, 10, 10))
    with pytest.raises(ValueError, match=r"take 4.0 GB.* coarser grids"):
        LinearProbe(features, features.num_features, 3)
