"""A folder that the first release stored must go on serving requests, without training again what it holds."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_unlearn import SISA, Certificate, ShardedModule, UnlearnableModule, UnlearningError
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import load
from tests.support import CLASSES, FEATURES, People, loader, make_portable, same_bits, trainer_for

STORED = Path(__file__).parents[2] / "fixtures" / "sisa-format-1"


def parts(folder):
    model = ShardedModule(lambda: UnlearnableModule(nn.Linear(FEATURES, CLASSES)), 2)
    return model, trainer_for(SISA(slices=2, seed=7, ids="names", dirpath=folder))


def store(folder):
    """How the folder was made. A later format gets a folder of its own beside it."""
    model, trainer = parts(folder)
    trainer.fit(model, loader())
    trainer.unlearn(["p3"], request_id="first")
    make_portable(folder)


def test_a_stored_folder_serves_another_request(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "lineage")
    first = Certificate.load(folder / "certificates/0001.json")
    first.verify(folder / "clean-0001.ckpt")
    stored = load(folder / "clean-0001.ckpt")["state_dict"]

    model, trainer = parts(folder)
    retained = People(set(range(48)) - {3, 5})
    second = trainer.unlearn(["p5"], model=model, train_dataloaders=loader(retained))
    second.verify(model)
    assert (second.previous, second.num_forgotten, second.num_retained) == (first.digest, 2, 46)
    assert trainer.callbacks[0].cost["stages"] == 1  # p5 lies in the last slice of shard 1
    assert len(list(folder.glob("state/*/*"))) == 4
    state = model.state_dict()
    kept = {name for name in stored if same_bits({name: stored[name]}, {name: state[name]})}
    assert kept == {"active", "members.0.model.weight", "members.0.model.bias"}

    assert any("rows of shards 0, 1," in sentence for sentence in second.assumptions)
    member = Lineage(folder).read().facts.state["recipe"]["member"]
    assert member["group.0.lr"] == 0.001 and not any(" " in name for name in member)
    (replayed,) = folder.glob("state/shard-001/stage-01-*")
    assert not any(" " in name for platform in load(replayed)["snapshot"]["platforms"] for name in platform)


def test_its_settings_are_still_compared(tmp_path):
    _, trainer = parts(shutil.copytree(STORED, tmp_path / "lineage"))
    model = ShardedModule(lambda: UnlearnableModule(nn.Linear(FEATURES, CLASSES), optimizer=torch.optim.Adamax), 2)
    with pytest.raises(UnlearningError, match="the list of optimizers was"):
        trainer.unlearn(["p5"], model=model, train_dataloaders=loader())


@pytest.mark.parametrize("event", ["later fit", "another start", "a held generator"])
def test_its_stages_are_trained_again_where_they_cannot_be_trusted(tmp_path, event):
    def member():
        layer = nn.Linear(FEATURES, CLASSES)
        if event == "another start":
            nn.init.zeros_(layer.bias)
        return UnlearnableModule(layer)

    _, trainer = parts(shutil.copytree(STORED, tmp_path / "lineage"))
    model, fresh, data = ShardedModule(member, 2), ShardedModule(member, 2), People(set(range(48)) - {3})
    data.generator = torch.Generator() if event == "a held generator" else None
    with pytest.warns(UserWarning, match="stored stages again"):
        if event == "later fit":
            trainer.fit(model, loader(data))
        else:
            trainer.unlearn(["p5"], model=model, train_dataloaders=loader(data))
            data = People(set(range(48)) - {3, 5})
    parts(tmp_path / "fresh")[1].fit(fresh, loader(data))
    assert same_bits(model, fresh)
