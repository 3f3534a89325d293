"""Stored files that are damaged, stale or swapped: the head is rebuilt, or the request is refused."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from lightning_unlearn import CertifiedRemoval, DescentToDelete, Langevin, LinearProbe, Newton, Ridge, UnlearningError
from lightning_unlearn.store import checkpoints
from tests.methods.heads.problems import blobs, optimum, scaled
from tests.methods.heads.runs import TARGET, backbone, fit, kept, store_of
from tests.support import files_in, same_bits

DATA = blobs(30)
CLOSE = {**TARGET, "weight_decay": 0.1, "noise_scale": 1e-4}


def flip(path, place, bits=1):
    np.memmap(path, np.uint8, "r+")[place] ^= bits


def flip_record(callback, row):
    cache = store_of(callback).cache
    flip(cache.path, row * cache.dtype.itemsize)


def fresh(rows):
    return fit(Ridge(dirpath="fresh"), *DATA, rows=rows)[1]


def assert_refused(trainer, ids, message):
    before = files_in("a")
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn(ids)
    assert files_in("a") == before


def test_every_byte_of_a_record_is_checked_and_an_erased_one_keeps_nothing_of_its_row():
    fit(callback := Ridge(dirpath="a"), *DATA)[0].unlearn([4])
    cache, everywhere = store_of(callback).cache, np.arange(30)
    size = cache.dtype.itemsize
    for place in range(3 * size, 5 * size):
        flip(cache.path, place)
        assert cache.damaged(everywhere).tolist() == [place // size]
        flip(cache.path, place)
    content = np.memmap(cache.path, np.uint8, "r+", shape=(30, size))
    erased, content[4] = content[4].copy(), content[5]
    assert cache.damaged(everywhere).tolist() == [4]
    cache.erase(np.array([4]))
    assert np.array_equal(content[4], erased)


def test_another_lineages_cache_is_refused():
    trainer, _ = fit(callback := Ridge(dirpath="a"), *DATA)
    fit(other := Ridge(dirpath="b"), *blobs(30, seed=1))
    shutil.copy(store_of(other).cache.path, store_of(callback).cache.path)
    assert_refused(trainer, [1], "features-.* is damaged")


@pytest.mark.parametrize("harm", ["record", "sums", "missing sums", "stale sums"])
def test_ridge_sums_the_retained_rows_again(harm):
    trainer, model = fit(callback := Ridge(dirpath="a"), *DATA)
    shutil.copy("a/state/sums-0001.pt", "stale")
    trainer.unlearn([0])
    sums = store_of(callback).folder / "sums-0002.pt"
    {
        "record": lambda: flip_record(callback, 1),
        "sums": lambda: flip(sums, sums.read_bytes().index(kept(callback, "sums")["classes"].numpy().tobytes()) + 2),
        "missing sums": sums.unlink,
        "stale sums": lambda: shutil.copy("stale", sums),
    }[harm]()
    trainer.unlearn([1])
    assert same_bits(model, fresh(range(2, 30)))
    assert not len(store_of(callback).cache.damaged(np.arange(30)))


@pytest.mark.parametrize("method", [Newton, CertifiedRemoval, Langevin])
@pytest.mark.filterwarnings("ignore:The head gets", "ignore:Training leaves")
def test_a_damaged_row_stops_the_heads_that_read_it_unless_it_is_forgotten(method):
    trainer, _ = fit(callback := method(**TARGET, weight_decay=0.1, dirpath="a"), *DATA)
    trainer.unlearn([0])
    flip_record(callback, 7)
    cache = store_of(callback).cache
    flip(cache.path, cache.dtype.fields["present"][1])  # the erased record would count as a row
    assert_refused(trainer, [1], "damaged in the rows '7'")
    assert trainer.unlearn([1, 7]).num_retained == cache.records()["present"].sum() == 27


def test_a_fit_caches_damaged_rows_again():
    _, model = fit(callback := Ridge(dirpath="a"), *DATA)
    flip_record(callback, 7)
    with pytest.raises(UnlearningError, match="damaged in the rows '7'"):
        fit(callback, *DATA, rows=range(5), model=model)
    fit(callback, *DATA, rows=[7], model=model)[0].unlearn([0])
    assert same_bits(model, fresh(range(1, 30)))


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (partial(Newton, **CLOSE), "curvature"),
        (partial(Newton, **TARGET, weight_decay=1.0, max_forget=1), "curvature"),
        (partial(DescentToDelete, **CLOSE), "weights"),
        (partial(CertifiedRemoval, **CLOSE), "weights"),
        (partial(CertifiedRemoval, **CLOSE), "sums"),
    ],
)
def test_what_the_cache_can_replace_is_rebuilt(method, name):
    trainer, model = fit(callback := method(dirpath="a"), *blobs(30, outputs=1), 1)
    spoiled = {key: torch.full_like(value, 9) for key, value in kept(callback, name).items()}
    checkpoints.save(store_of(callback).folder / f"{name}-0001.pt", {"tensors": spoiled})
    parameters, (inputs, labels) = trainer.unlearn([0]).parameters, blobs(30, outputs=1)
    best = optimum(scaled(inputs)[1:], labels[1:], 1, parameters["weight_decay"])
    assert (model.head.weight - best).abs().max() < 6 * parameters["noise_scale"]
    assert store_of(callback).intact(f"{name}-0002.pt")


@pytest.mark.parametrize(
    ("method", "file"),
    [
        (partial(DescentToDelete, **TARGET, weight_decay=0.1, max_forget=2), "weights-0001.pt"),
        (partial(Langevin, **TARGET, weight_decay=0.1), "iterate-0001.pt"),
        (Ridge, "index-0001.pt"),
    ],
)
@pytest.mark.filterwarnings("ignore:The head gets", "ignore:Training leaves")
def test_an_intact_file_of_another_lineage_is_refused_by_name(method, file):
    trainer, _ = fit(method(dirpath="a"), *DATA)
    fit(method(dirpath="b"), *DATA, rows=range(1, 30))
    shutil.copy(f"b/state/{file}", "a/state")
    assert_refused(trainer, [2], file)


def test_the_stored_backbone_is_rebuilt_from_the_one_in_hand():
    trainer, _ = fit(callback := Ridge(dirpath="a"), *DATA, model=LinearProbe(backbone(), 8, 3))
    flip("a/state/backbone.pt", 2000)
    certificate = trainer.unlearn([0])
    certificate.verify(LinearProbe.load_from_checkpoint(callback.checkpoint_path, backbone=backbone(seed=1)))


@pytest.mark.parametrize("factor", [torch.nan, 1e300])
def test_weights_that_are_not_finite_are_never_certified(monkeypatch, factor):
    trainer, _ = fit(callback := Ridge(dirpath="a"), *DATA)
    solve = callback.solve
    monkeypatch.setattr(callback, "solve", lambda *args: replace(done := solve(*args), weight=done.weight * factor))
    with pytest.raises(UnlearningError, match="not finite"):
        trainer.unlearn([0])
    assert sorted(path.name for path in store_of(callback).folder.glob("sums-*")) == ["sums-0001.pt"]


def test_curvature_for_another_weight_decay_is_rebuilt():
    trainer, _ = fit(callback := Newton(**CLOSE, dirpath="a"), *DATA)
    assert trainer.unlearn([0]).leftovers
    callback.weight_decay = 1.0
    assert not trainer.unlearn([1]).leftovers


def test_a_damaged_clean_checkpoint_is_not_loaded():
    trainer, model = fit(callback := Ridge(dirpath="a"), *DATA)
    trainer.unlearn([0])
    path = callback.checkpoint_path
    flip(path, path.read_bytes().index(model.head.weight.detach().numpy().tobytes()))
    with pytest.raises(UnlearningError, match="damaged"):
        LinearProbe.load_from_checkpoint(path, backbone=model.backbone)
