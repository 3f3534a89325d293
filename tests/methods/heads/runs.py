"""Short ways to fit a probe and to look into its folder."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn import LinearProbe
from lightning_unlearn.methods.heads.store import HeadState, HeadStore
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import load
from tests.support import CLASSES, FEATURES, trainer_for

TARGET = {"epsilon": 1.0, "delta": 1e-5}


def loader(inputs, targets, rows=None, **options):
    dataset = TensorDataset(inputs, targets)
    return DataLoader(dataset if rows is None else Subset(dataset, list(rows)), **{"batch_size": 32} | options)


def fit(callback, inputs, targets, outputs=3, rows=None, model=None, **options):
    model = model or LinearProbe(nn.Identity(), inputs.shape[1], outputs, **options)
    trainer = trainer_for(callback)
    trainer.fit(model, loader(inputs, targets, rows, shuffle=True, drop_last=True))
    return trainer, model


def store_of(callback):
    lineage = Lineage(callback.given_dirpath)
    return HeadStore(lineage.state, HeadState.of(lineage.ledger.facts().state))


def kept(callback, name):
    store = store_of(callback)
    return load(store.folder / store.state.files[name])["tensors"]


def snapshot(callback, model):
    """All that a refusal must leave as it was."""
    lineage = Lineage(callback.given_dirpath)
    history = lineage.ledger.history()
    files = {path.name: path.read_bytes() for path in lineage.state.iterdir()}
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    return files, weights, history.trained.tolist(), history.facts.state, lineage.ledger.issued()


class Steady(nn.Linear):
    """Adds its products in order. Some processors round a matrix product's row by its place in the batch."""

    def forward(self, inputs):
        return (inputs.unsqueeze(-2) * self.weight).cumsum(-1)[..., -1]


def people_probe():
    """A probe for `People`, whose backbone is the same in every process."""
    network = Steady(FEATURES, 8, bias=False)
    network.weight.data = torch.randn(8, FEATURES, generator=torch.Generator().manual_seed(0))
    return LinearProbe(network, 8, CLASSES)


def backbone(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 8))
