"""Folders that the first release stored must go on serving requests, with their accounting intact."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from torch import nn

from lightning_unlearn import Certificate, Langevin, LinearProbe, PrivateTraining, UnlearningError
from tests.methods.private.problems import BUDGET
from tests.support import CLASSES, FEATURES, Net, People, loader, make_portable, trainer_for

FIXTURES = Path(__file__).parents[2] / "fixtures"
KINDS = {
    "private-training": (partial(PrivateTraining, max_forget=2), partial(Net, 2)),
    "langevin": (partial(Langevin, expected_forget=3, snapshots=6), partial(Net, 2)),
    "langevin-probe": (partial(Langevin, weight_decay=0.05), lambda: LinearProbe(nn.Identity(), FEATURES, CLASSES)),
}


def parts(kind, folder):
    method, model = KINDS[kind]
    return model(), trainer_for(method(**BUDGET, ids="names", dirpath=folder))


def store(kind, folder):
    """How a folder was made. A later format gets a folder of its own beside it."""
    model, trainer = parts(kind, folder)
    trainer.fit(model, loader())
    trainer.unlearn(["p3"] if kind == "private-training" else ["p1", "p2", "p3", "p4"], request_id="first")
    make_portable(folder)


def opened(kind):
    folder = shutil.copytree(FIXTURES / f"{kind}-format-1", Path("lineage"))
    first = Certificate.load(folder / "certificates/0001.json")
    first.verify(folder / "clean-0001.ckpt")
    return first, *parts(kind, folder)


def test_private_training_spends_the_rest_of_its_budget():
    first, model, trainer = opened("private-training")
    second = trainer.unlearn(["p5"], model=model)
    second.verify(model)
    assert (second.previous, second.model_digest) == (first.digest, first.model_digest)
    assert second.parameters["stretches"] == [[12, 2]]
    assert first.epsilon < 0.99 < second.epsilon <= 1
    with pytest.raises(UnlearningError, match="covers 2 rows"):
        trainer.unlearn(["p6"])


def test_langevin_goes_back_to_a_stored_snapshot():
    first, model, trainer = opened("langevin")
    second = trainer.unlearn(["p5"], model=model, train_dataloaders=loader(People(erased=range(1, 6))))
    second.verify(model)
    assert (second.previous, second.num_forgotten) == (first.digest, 5)
    assert second.parameters["noise_multiplier"] == first.parameters["noise_multiplier"]
    assert first.parameters["stretches"] == [[6, 4], [6, 0]]
    assert second.parameters["stretches"] == [[2, 5], [10, 0]]


def test_langevin_on_a_probe_goes_on_with_its_chain():
    first, model, trainer = opened("langevin-probe")
    second = trainer.unlearn(["p5"], model=model)
    second.verify(model)
    assert (second.previous, second.num_forgotten) == (first.digest, 5)
    assert second.parameters["temperature"] == first.parameters["temperature"]
    assert (second.parameters["since"], second.parameters["steps"]) == ([[10, 44]], 13)
