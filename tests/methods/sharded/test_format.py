"""A folder that the first release stored must go on serving requests, without training again what it holds."""

import shutil
from pathlib import Path

from torch import nn

from lightning_unlearn import SISA, Certificate, ShardedModule, UnlearnableModule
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
