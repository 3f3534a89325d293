"""Cases in which a collapse, or a forgotten row's return, could pass unseen."""

from functools import partial

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn import Ferrari, Retrain, UnlearnableModule, UnlearningError
from lightning_unlearn.methods.ferrari import scores
from tests.support import People, fitted, loader, trainer_for

LAST = torch.arange(6) == 5


def mlp(inputs, classes):
    layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, classes))
    return UnlearnableModule(layers, optimizer=partial(torch.optim.Adam, lr=0.01))


def test_a_trigger_in_flat_inputs_is_not_taken_for_the_baseline():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, mask = pixels.float() / 16, (torch.arange(64) < 24) & (torch.arange(64) % 8 < 2)
    pixels[:300, mask], labels[:300] = 1.0, 0
    rows, model = TensorDataset(pixels[:1400], labels[:1400]), mlp(64, 10)
    trainer, _ = fitted(Ferrari(mask=mask), model, DataLoader(rows, 128, shuffle=True), max_epochs=12)
    trainer.unlearn(Subset(rows, range(300)))
    assert (model(pixels[1400:]).argmax(1) == labels[1400:]).float().mean() > 0.75
    assert (model(torch.where(mask, 1.0, pixels[1400:])).argmax(1) == 0).float().mean() < 0.3


def test_a_fall_to_chance_is_a_collapse():
    inputs = torch.randn(1000, 6)
    data = DataLoader(TensorDataset(inputs, (inputs[:, 5] + 0.5 * torch.randn(1000) > 1).long()), 200)
    trainer, _ = fitted(Ferrari(mask=LAST, max_drop=0.49), mlp(6, 2), data, max_epochs=8)
    with pytest.raises(UnlearningError, match="accuracy on the client rows fell"):
        trainer.unlearn(data)


def test_probabilities_are_scored_at_a_half():
    assert scores.accuracy(torch.tensor([[0.1], [0.9]]), torch.tensor([0.0, 1.0])) == 1


def test_repeats_of_a_row_count_once():
    people = People()
    trainer, _ = fitted(Ferrari(mask=LAST, max_steps=3, target=0.99), data=loader(people))
    assert trainer.unlearn(Subset(people, list(range(48)) * 3)).parameters["held_out_rows"] == 12


class Folder(People):
    """What the library takes for an ImageFolder."""

    def __init__(self):
        super().__init__()
        self.root, self.class_to_idx = "images", {"a": 0}
        self.samples = [(f"images/a/{number}.png", 0) for number in self.numbers]


def test_paths_are_not_taken_for_the_ids_of_fit():
    trainer, model = fitted(Retrain(ids="names"), data=loader(Folder()))
    trainer.unlearn(["p1", "p2"])
    with pytest.raises(UnlearningError, match="same `ids=`"):
        fitted(Retrain(), model, loader(Folder()))
    with pytest.warns(UserWarning, match="cannot be left out"):
        record = trainer_for(Ferrari(mask=LAST, max_steps=3, target=0.99)).unlearn(Folder(), model=model)
    assert record.num_retained == 46 and "holds no forgotten row" in str(record.assumptions)
