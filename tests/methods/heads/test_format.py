"""Folders that the first release stored must go on serving requests, with no data set at hand."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_unlearn import Certificate, LinearProbe, Newton, Ridge, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from tests.methods.heads.problems import optimum
from tests.methods.heads.runs import TARGET, kept, people_probe, store_of
from tests.support import CLASSES, FEATURES, People, files_in, loader, make_portable, same_bits, trainer_for

FIXTURES = Path(__file__).parents[2] / "fixtures"
METHODS = {"ridge": Ridge, "newton": partial(Newton, **TARGET, weight_decay=0.01, noise_scale=1e-4)}


def store(kind, folder):
    """How a folder was made. A later format gets a folder of its own beside it."""
    trainer = trainer_for(METHODS[kind](ids="names", dirpath=folder))
    trainer.fit(people_probe(), loader())
    trainer.unlearn(["p3"], request_id="first")
    make_portable(folder)


def copied(kind):
    return shutil.copytree(FIXTURES / f"{kind}-format-1", Path("lineage"))


def request(kind, ids):
    model = LinearProbe.load_from_checkpoint(
        min(Path("lineage").glob("clean-*")), backbone=nn.Linear(FEATURES, 8, bias=False)
    )
    return trainer_for(METHODS[kind](ids="names", dirpath="lineage")).unlearn(ids, model=model)


def forget_another(kind):
    """Returns the callback, the model, and the rows and labels that the cache must now hold."""
    folder = copied(kind)
    first = Certificate.load(folder / "certificates/0001.json")
    model = LinearProbe.load_from_checkpoint(folder / "clean-0001.ckpt", backbone=nn.Linear(FEATURES, 8, bias=False))
    first.verify(model)
    callback = METHODS[kind](ids="names", dirpath=folder)
    second = trainer_for(callback).unlearn(["p5"], model=model)
    second.verify(model)
    assert (second.previous, second.num_forgotten, second.num_retained) == (first.digest, 2, 46)

    records = store_of(callback).cache.records()
    rows, labels = (torch.tensor(records[name][records["present"]]).long() for name in ("features", "target"))
    inputs, expected = next(iter(loader(People(sorted(set(range(48)) - {3, 5})), batch_size=48)))
    assert torch.equal(labels, expected)
    assert (rows - model.encode(inputs)[0]).abs().max() <= 1  # another machine may round the backbone differently
    return callback, model, rows, labels


def test_ridge_subtracts_from_its_stored_sums():
    callback, model, rows, labels = forget_another("ridge")
    classes = nn.functional.one_hot(labels).T @ rows
    assert same_bits(kept(callback, "sums"), {"gram.0": rows.T @ rows, "classes": classes, "rows": torch.tensor(46)})
    assert torch.equal((rows.float() @ model.head.weight.T).argmax(dim=1), labels)


def test_newton_steers_by_its_stored_curvature():
    callback, model, rows, labels = forget_another("newton")
    assert (model.head.weight - optimum(rows.double() / 2**15, labels, CLASSES, 0.01)).abs().max() < 6e-4
    assert callback.cost["passes"] <= 6


@pytest.mark.parametrize(
    ("kind", "field", "bits"),
    [("ridge", "features", 1), ("ridge", "target", 1), ("newton", "target", 64), ("newton", "present", 1)],
)
def test_damage_from_before_the_checksums_is_refused_and_changes_no_byte(kind, field, bits):
    cache = store_of(METHODS[kind](dirpath=copied(kind))).cache
    content = np.memmap(cache.path, np.uint8, "r+")
    content[9 * cache.dtype.itemsize + cache.dtype.fields[field][1]] ^= bits
    before = files_in("lineage")
    with pytest.raises(UnlearningError, match=f"{cache.path.name} is damaged"):
        request(kind, ["p5"])
    assert files_in("lineage") == before


@pytest.mark.parametrize("kind", METHODS)
def test_a_migration_that_misses_its_commit_is_made_again(kind, monkeypatch):
    callback = METHODS[kind](dirpath=copied(kind))
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "commit", lambda *args, **kwargs: 1 / 0)
        with pytest.raises(UnlearningError, match="ZeroDivisionError"):
            request(kind, ["p5"])
    assert store_of(callback).state.format_version == 1
    request(kind, [])
    store = store_of(callback)
    assert not len(store.cache.damaged(np.arange(48)))
    assert store.state.checksums.keys() == {path.name for path in store.folder.glob("*.pt")}
    unchecked = [sentence for sentence in request(kind, ["p6"]).assumptions if "checksums" in sentence]
    assert len(unchecked) == (kind == "newton")  # which has no sums to vouch for its cache


def test_a_later_fit_migrates_too():
    model = LinearProbe.load_from_checkpoint(copied("ridge") / "clean-0001.ckpt", backbone=people_probe().backbone)
    trainer = trainer_for(callback := Ridge(ids="names", dirpath="lineage"))
    trainer.fit(model, loader(People(range(60))))
    assert trainer.unlearn(["p5", "p55"]).num_retained == 57
    assert not len(store_of(callback).cache.damaged(np.arange(60)))
