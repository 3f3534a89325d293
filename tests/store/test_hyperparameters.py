import copy
import functools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningModule
from torch import nn

from lightning_unlearn import Retrain
from lightning_unlearn.store.hyperparameters import with_objects
from lightning_unlearn.store.loading import Call
from tests.support import CLASSES, FEATURES, People, fitted, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:Attribute .* is an instance of")


class Task(LightningModule):
    def __init__(self, network, loss=None, optimizer=torch.optim.Adam, copies=False, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.network = copy.deepcopy(network) if copies else network

    def training_step(self, batch, batch_idx):
        return (self.hparams.loss or nn.functional.cross_entropy)(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.hparams.optimizer([p for p in self.parameters() if p.requires_grad])


def network(width=8):
    return nn.Sequential(nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.Linear(width, CLASSES))


def served(model, **options):
    trainer, _ = fitted(method := Retrain(**options), model, max_epochs=1)
    return trainer.unlearn([3]), method.checkpoint_path


@pytest.mark.parametrize("copies", [False, True])
def test_objects_load_as_from_any_other_checkpoint(copies):
    loss, optimizer = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), functools.partial(torch.optim.SGD, lr=0.25)
    model = Task(network(), loss, optimizer, copies)
    start = model.network[0].weight.detach().numpy().tobytes()
    certificate, path = served(model)
    loaded = Task.load_from_checkpoint(path, weights_only=False)
    certificate.verify(loaded)
    assert loaded.configure_optimizers().defaults["lr"] == 0.25
    assert loaded.hparams.loss.weight.tolist() == [1, 2, 3]
    assert same_bits(loaded.hparams.network, model.network)
    assert start not in path.read_bytes()
    assert path.read_bytes().count(model.network[0].weight.detach().numpy().tobytes()) == 1

    certificate.verify(path)
    assert torch.load(path, weights_only=True)["hyper_parameters"] == {"copies": copies, "extra": None}
    certificate.verify(Task.load_from_checkpoint(path, network=network()))


def test_a_frozen_base_among_them_is_not_written_again():
    model = Task(nn.Sequential(nn.Linear(FEATURES, 300), nn.Linear(300, 300), nn.Linear(300, CLASSES)))
    model.network[:2].requires_grad_(False)
    certificate, path = served(model, public=["network.0", "network.1"])
    assert path.stat().st_size < 30_000
    certificate.verify(loaded := Task.load_from_checkpoint(path, weights_only=False))
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize(
    "extra", [People, network, lambda: np.ones((48, 6)), lambda: functools.partial(print, torch.ones(48, 6))]
)
def test_what_may_hold_rows_or_other_weights_is_left_out(extra):
    with pytest.warns(UserWarning, match="leaves out 'hyper_parameters.extra', which"):
        _, path = served(Task(network(), extra=extra()))
    assert Task.load_from_checkpoint(path, weights_only=False).hparams.extra is None


def test_only_a_load_that_allows_it_unpickles():
    pickles = {"made": pickle.dumps(Call(Path.touch, (Path("ran"),))), "gone": b"cno_such_module\nName\n."}
    torch.save(Call(with_objects, ({}, pickles)), "file.pt")
    assert torch.load("file.pt") == torch.load("file.pt", weights_only=True) == {}
    assert not Path("ran").exists()
    with pytest.warns(UserWarning, match="'gone' cannot be loaded"):
        assert torch.load("file.pt", weights_only=False) == {"made": None}
    assert Path("ran").exists()
