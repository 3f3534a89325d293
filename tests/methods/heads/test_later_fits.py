"""Fits that find rows in the cache: those of an earlier fit, or of one that was killed."""

import os
import signal
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path

import pytest
import torch

from lightning_unlearn import Langevin, LinearProbe, Ridge, UnlearningError
from tests.methods.heads.problems import blobs
from tests.methods.heads.runs import TARGET, fit, people_probe, snapshot, store_of
from tests.support import People, fitted, in_child, loader, same_bits, trainer_for


def assumes_unread(certificate):
    return any("did not read again" in sentence for sentence in certificate.assumptions)


def corrected(what):
    inputs, labels = blobs(40)
    if what == "label":
        labels[17] = (labels[17] + 1) % 3
    if what == "input":
        inputs[17, 2] += 0.1
    return inputs, labels


@pytest.mark.parametrize("what", ["label", "input", "output"])
@pytest.mark.parametrize("ids", [None, [row % 10 for row in range(40)]], ids=["rows", "groups"])
def test_changed_rows_are_cached_again(what, ids):
    options = {"output": torch.tanh} if what == "output" else {}
    _, model = fit(callback := Ridge(dirpath="a", ids=ids), *blobs(40))
    model.output = options.get("output")
    certificate = fit(callback, *corrected(what), model=model)[0].unlearn([0])
    retained = [row for row in range(40) if (row % 10 if ids else row)]
    assert same_bits(model, fit(Ridge(dirpath="b"), *corrected(what), rows=retained, **options)[1])
    assert store_of(callback).cache.records()["present"].sum() == certificate.num_retained
    assert not assumes_unread(certificate)


def test_a_sample_leaves_an_assumption_unless_it_leads_to_reading_all(monkeypatch):
    monkeypatch.setattr("lightning_unlearn.methods.heads.caching.SAMPLE", 10)
    inputs, labels = blobs(40)
    _, model = fit(callback := Ridge(dirpath="a"), inputs, labels)
    assert assumes_unread(fit(callback, inputs, labels, model=model)[0].unlearn([0]))
    labels[::2] = 0
    assert not assumes_unread(fit(callback, inputs, labels, model=model)[0].unlearn([1]))
    assert same_bits(model, fit(Ridge(dirpath="b"), inputs, labels, rows=range(2, 40))[1])


@pytest.mark.parametrize(
    ("name", "function", "rows"),
    [
        ("output", torch.tanh, range(15, 40)),
        ("output", lambda features: -features, range(20, 40)),
        ("unpack", lambda batch: (2 * batch[0], batch[1]), range(20, 40)),
    ],
)
def test_two_kinds_of_features_are_never_mixed(name, function, rows):
    _, model = fit(callback := Ridge(dirpath="a"), *blobs(40), rows=range(20))
    before = snapshot(callback, model)
    setattr(model, name, function)
    with pytest.raises(UnlearningError, match="other features than the cache holds"):
        fit(callback, *blobs(40), rows=rows, model=model)
    assert snapshot(callback, model) == before


def test_another_unpack_is_taken_once_cached_rows_show_that_it_agrees():
    _, model = fit(callback := Ridge(dirpath="a"), *blobs(40), rows=range(20))
    model.unpack = itemgetter(0, 1)
    fit(callback, *blobs(40), rows=range(18, 40), model=model)
    assert same_bits(model, fit(Ridge(dirpath="b"), *blobs(40))[1])


def test_some_of_an_ids_rows_may_come_again_but_not_changed():
    _, model = fit(callback := Ridge(dirpath="a", ids=[row % 10 for row in range(40)]), *blobs(40))
    fit(callback, *blobs(40), rows=range(10, 20), model=model)
    with pytest.raises(UnlearningError, match="'7' differ from the cached ones, and are fewer"):
        fit(callback, *corrected("label"), rows=range(10, 20), model=model)


@pytest.mark.filterwarnings("ignore:The head gets", "ignore:Training leaves")
def test_langevin_refuses_changed_rows():
    _, model = fit(callback := Langevin(**TARGET, dirpath="a"), *blobs(40))
    with pytest.raises(UnlearningError, match="change on the way"):
        fit(callback, *corrected("label"), model=model)


def test_cached_rows_need_not_be_readable():
    _, model = fitted(Ridge(dirpath="a", ids="names"), people_probe(), loader(People(range(20))))
    with pytest.warns(UserWarning, match="could not be read again"):
        trainer, _ = fitted(Ridge(dirpath="a", ids="names"), model, loader(People(erased=range(20))))
    assert assumes_unread(trainer.unlearn(["p0"]))


class Fatal(People):
    def __getitem__(self, index):
        if self.numbers[index] == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


class Relabelled(People):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], 0


def fit_people(people, folder="a", **options):
    return fitted(Ridge(dirpath=folder, ids="names"), people_probe(), loader(people, **options))


@pytest.fixture
def _short_rounds(monkeypatch):
    monkeypatch.setattr("lightning_unlearn.methods.heads.feature_pass._ROUND_ROWS", 8)
    monkeypatch.setattr("lightning_unlearn.methods.heads.caching.SAMPLE", 4)


@pytest.mark.usefixtures("_short_rounds")
@pytest.mark.parametrize(
    ("people", "batch_size", "read"),
    [(People(), 8, 4 + 16), (People(), 6, 48), (People(range(1, 48)), 8, 47), (Relabelled(), 8, 48)],
    ids=["same", "other batches", "other rows", "other labels"],
)
def test_a_killed_pass_resumes_for_the_same_work_alone(people, batch_size, read):
    assert in_child(fit_people, Fatal()) == -signal.SIGKILL
    (cache,) = Path("a/state").glob("features-*")
    os.truncate(cache, cache.stat().st_size - 5)  # the kill may tear a record
    trainer, model = fit_people(people, batch_size=batch_size)
    assert len(set(people.read)) == read
    assert same_bits(model, fit_people(people, "b", batch_size=batch_size)[1])
    assert assumes_unread(trainer.unlearn(["p1"])) == (read < len(people))
    assert len(list(Path("a/state").iterdir())) == 4


@pytest.mark.usefixtures("_short_rounds")
@pytest.mark.parametrize("ids", [["p0", "p9"], ["p9"]])
def test_a_killed_pass_does_not_outlive_a_request(ids):
    fit_people(People(range(8)))
    assert in_child(fit_people, Fatal()) == -signal.SIGKILL
    assert Path("a/state/pass.pt").exists()
    callback = Ridge(dirpath="a", ids="names")
    with nullcontext() if "p0" in ids else pytest.raises(UnlearningError, match="nothing to certify"):
        trainer_for(callback).unlearn(ids, model=people_probe(), missing="ignore")
    cache = store_of(callback).cache
    assert cache.path.stat().st_size == 8 * cache.dtype.itemsize
    assert not Path("a/state/pass.pt").exists()


@pytest.mark.parametrize("ready", [True, False])
def test_a_change_as_small_as_rounding_is_cached_again_or_assumed_away(ready):
    inputs, labels = blobs(40)
    inputs[:, 0] = 2000
    model = LinearProbe(torch.nn.Identity() if ready else torch.nn.PReLU(), inputs.shape[1], 3)
    fit(callback := Ridge(dirpath="a"), inputs, labels, model=model)
    inputs[17, 2] += 1
    assert assumes_unread(fit(callback, inputs, labels, model=model)[0].unlearn([0])) != ready
    assert not ready or same_bits(model, fit(Ridge(dirpath="b"), inputs, labels, rows=range(1, 40))[1])
