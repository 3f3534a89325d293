from functools import partial

import numpy as np
import pytest
import torch
from sklearn import linear_model, naive_bayes, neighbors

from lightning_unlearn import LinearProbe, NaiveBayes, NearestCentroid, Ridge, UnlearningError
from lightning_unlearn.mechanisms.fixed_point import unit_rows
from tests.methods.heads.problems import blobs, flags, scaled
from tests.methods.heads.runs import backbone, fit, kept, loader, store_of
from tests.support import same_bits, trainer_for

METHODS = [Ridge, NearestCentroid, NaiveBayes]


def regression(rows=120, outputs=2):
    inputs, _ = blobs(rows)
    generator = torch.Generator().manual_seed(1)
    law = torch.randn(5, outputs, generator=generator)
    return inputs, 1000 * (inputs @ law + 3 + torch.randn(rows, outputs, generator=generator))


def assert_as_fresh(callback, model, fresh_callback, fresh):
    assert same_bits(model.state_dict(), fresh.state_dict())
    assert same_bits(kept(callback, "sums"), kept(fresh_callback, "sums"))


@pytest.mark.parametrize(
    ("method", "data", "outputs", "options"),
    [
        *((method, blobs(), 3, {}) for method in METHODS),
        (Ridge, blobs(outputs=1), 1, {"feature_norm": 4.0}),
        (Ridge, blobs(), 3, {"expansion": 150}),
        (Ridge, regression(), 2, {}),
        (Ridge, flags(), 3, {}),
        (partial(Ridge, weight_decay="auto", class_weight="balanced"), blobs(), 3, {}),
        (partial(Ridge, weight_decay="auto", standardize=True), regression(), 2, {}),
        (partial(Ridge, weight_decay="auto", standardize=True), blobs(), 3, {"expansion": 1030}),
    ],
)
def test_any_requests_end_in_the_bits_of_a_fresh_fit(tmp_path, method, data, outputs, options):
    trainer, model = fit(callback := method(dirpath=tmp_path / "a"), *data, outputs, **options)
    trained, gone = model.head.weight.clone(), set()
    for request in ([7], [119, 0, 64], range(1, 120, 3)):  # the last is a whole class, and overlaps the others
        certificate = trainer.unlearn(list(request))
        gone |= set(request)
    _, fresh = fit(other := method(dirpath=tmp_path / "b"), *data, outputs, set(range(120)) - gone, **options)
    assert_as_fresh(callback, model, other, fresh)
    assert not torch.equal(model.head.weight, trained)
    assert (certificate.kind, certificate.num_forgotten, certificate.leftovers) == ("exact", len(gone), ())
    certificate.verify(fresh)


@pytest.mark.parametrize(
    ("method", "reference"),
    [
        (Ridge, linear_model.RidgeClassifier(alpha=0.01)),
        (NearestCentroid, neighbors.NearestCentroid()),
        (NaiveBayes, naive_bayes.GaussianNB()),
    ],
)
def test_predictions_are_scikit_learns(tmp_path, method, reference):
    inputs, labels = blobs(1500, outputs=6)
    trainer, model = fit(method(dirpath=tmp_path / "a"), inputs, labels, 6, range(600), feature_norm=20.0)
    trainer.unlearn(range(0, 600, 4))
    retained = np.flatnonzero(np.arange(600) % 4)
    features = scaled(inputs, 20.0)[:, :-1].numpy()
    expected = reference.fit(features[retained], labels[retained]).predict(features[600:])
    assert 0.6 < (expected == labels[600:].numpy()).mean() < 0.99
    assert model(inputs[600:]).argmax(dim=1).tolist() == expected.tolist()


def test_regression_is_scikit_learns(tmp_path):
    inputs, targets = regression()
    trainer, model = fit(Ridge(weight_decay=0.05, dirpath=tmp_path / "a"), inputs, targets, 2, feature_norm=20.0)
    trainer.unlearn(range(20))
    reference = linear_model.Ridge(alpha=0.05 * (20**2 + 5**2)).fit(inputs[20:], targets[20:])  # rows were scaled
    np.testing.assert_allclose(model(inputs).detach(), reference.predict(inputs), atol=2)
    assert trainer.validate(model, loader(inputs, targets), verbose=False)[0]["val_loss"] < targets.var() / 4


@pytest.mark.parametrize("method", [NearestCentroid, NaiveBayes])
def test_a_forgotten_class_is_never_predicted(tmp_path, method):
    inputs, labels = blobs()
    trainer, model = fit(method(dirpath=tmp_path / "a"), inputs, labels)
    trainer.unlearn((labels == 1).nonzero())
    outputs = model(torch.cat([inputs, torch.zeros(1, 5)]))
    assert outputs.isfinite().all()
    assert set(outputs.argmax(dim=1).tolist()) == {0, 2}


@pytest.mark.parametrize("method", METHODS)
def test_a_deletion_reads_no_retained_row(tmp_path, method):
    data = blobs()
    trainer, model = fit(callback := method(dirpath=tmp_path / "a"), *data)
    cache = store_of(callback).cache
    records = np.memmap(cache.path, cache.dtype, "r+")
    records["features"][10:], records["target"][10:] = 12345, 99
    records.flush()
    trainer.unlearn(range(10))
    assert_as_fresh(callback, model, other := method(dirpath=tmp_path / "b"), fit(other, *data, rows=range(10, 120))[1])


def test_no_file_keeps_a_forgotten_rows_features(tmp_path):
    inputs, labels = blobs(features=16)
    trainer, _ = fit(Ridge(dirpath=tmp_path / "a"), inputs, labels)

    def stored(row):
        needle = unit_rows(inputs)[0][row].short().numpy().tobytes()
        return any(needle in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    assert stored(5)
    trainer.unlearn([5])
    assert stored(6)
    assert not stored(5)
    assert len(list((tmp_path / "a" / "state").glob("sums-*"))) == 1


def test_a_later_fit_adds_new_rows_and_leaves_out_forgotten_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_unlearn.methods.heads.caching.SAMPLE", 10)
    data = blobs()
    trainer, model = fit(callback := Ridge(dirpath=tmp_path / "a"), *data, rows=range(60))
    trainer.unlearn([3, 4])
    read = []
    model.backbone.register_forward_hook(lambda module, inputs, output: read.append(len(output)))
    trainer, _ = fit(callback, *data, rows=range(100), model=model)
    assert sum(read) == 40 + 16 + 16 + 10  # the new rows, their batches' spot checks, and the sample of cached ones
    trainer, _ = fit(callback, *data, rows=range(100, 120), model=model)
    certificate = trainer.unlearn([5, 70, 110])
    assert (certificate.num_forgotten, certificate.num_retained) == (5, 115)
    retained = set(range(120)) - {3, 4, 5, 70, 110}
    assert_as_fresh(callback, model, other := Ridge(dirpath=tmp_path / "b"), fit(other, *data, rows=retained)[1])


def test_an_id_that_comes_back_with_more_rows_is_still_forgotten_whole(tmp_path):
    data, ids = blobs(), [f"person-{row % 30}" for row in range(120)]
    _, model = fit(callback := Ridge(dirpath=tmp_path / "a", ids=ids), *data, rows=range(70))
    trainer, _ = fit(callback, *data, rows=range(95), model=model)
    certificate = trainer.unlearn(["person-1", "person-7", "person-20"])
    retained = [row for row in range(95) if row % 30 not in (1, 7, 20)]
    assert certificate.num_retained == store_of(callback).cache.records()["present"].sum() == len(retained)
    assert_as_fresh(callback, model, other := Ridge(dirpath=tmp_path / "b"), fit(other, *data, rows=retained)[1])


def test_the_cached_row_is_subtracted_and_not_a_new_encoding(tmp_path):
    inputs, labels = blobs()
    trainer, model = fit(callback := Ridge(dirpath=tmp_path / "a"), inputs, labels, model=LinearProbe(backbone(), 8, 3))
    features = torch.from_numpy(store_of(callback).cache.records()["features"][9:].astype(np.int64))
    inputs.fill_(torch.nan)
    trainer.unlearn(range(9))
    assert torch.equal(kept(callback, "sums")["gram.0"], features.T @ features)
    assert model.head.weight.isfinite().all()


@pytest.mark.parametrize("devices", [2, 3])
def test_the_bits_are_the_same_at_any_number_of_ranks(tmp_path, devices):
    data, results = blobs(131), []
    for name, options in (("one", {}), ("many", {"strategy": "ddp_fork", "devices": devices})):
        callback, model = Ridge(dirpath=tmp_path / name), LinearProbe(backbone(), 8, 3, expansion=20)
        trainer = trainer_for(callback, **options)
        trainer.fit(model, loader(*data, batch_size=65 if devices == 2 else 100))  # with three, one rank has no batch
        trainer.unlearn([0, 66, 130]).verify(model)
        results += [callback, model]
    assert_as_fresh(*results)
    one, many = (store_of(callback).cache.records().view(np.uint8).reshape(131, -1) for callback in results[::2])
    assert np.array_equal(one[:, :-7], many[:, :-7])  # each cache has a key of its own for the checksums


def test_a_bad_row_on_one_rank_stops_them_all(tmp_path):
    inputs, labels = blobs()
    inputs[40, 0] = torch.inf
    trainer = trainer_for(Ridge(dirpath=tmp_path / "a"), strategy="ddp_fork", devices=2)
    with pytest.raises((UnlearningError, torch.multiprocessing.ProcessRaisedException), match="'40' have features"):
        trainer.fit(LinearProbe(backbone(), 8, 3), loader(inputs, labels))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_ends_in_the_bits_of_a_fresh_fit(tmp_path, method):
    results = []
    for name, rows in (("a", range(120)), ("b", range(10, 120))):
        callback, model = method(dirpath=tmp_path / name), LinearProbe(torch.nn.Identity(), 5, 3, expansion=20)
        trainer = trainer_for(callback, accelerator="cuda", devices=1)
        trainer.fit(model, loader(*blobs(), rows))
        if name == "a":
            trainer.unlearn(range(10))
        results += [callback, model.cpu()]
    assert_as_fresh(*results)


def test_too_many_rows_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_unlearn.methods.heads.summaries.MAX_ROWS", 100)
    model, batches = LinearProbe(backbone(), 8, 3), []
    model.backbone.register_forward_hook(lambda *_: batches.append(1))
    with pytest.raises(UnlearningError, match="120 rows would overflow"):
        fit(Ridge(dirpath=tmp_path / "a"), *blobs(), model=model)
    assert not batches
