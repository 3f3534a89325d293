"""Rows that are coupled only in some batches, in large ones, or where `training_step` does not show it."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import PrivateTraining, UnlearningError
from tests.support import CLASSES, FEATURES, Net, trainer_for


def mix(inputs):
    return (inputs + inputs.roll(1, 0)) / 2


class Mixes(Net):
    def only(self, when):
        self.when = when
        return self

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(mix(batch[0]) if self.when(self, batch_idx) else batch[0]), batch[1])


class Hardest(Net):
    def training_step(self, batch, batch_idx):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        return losses.topk(min(16, len(losses))).values.mean()


class MixesInHook(Net):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0] = mix(batch[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Mixes().only(lambda *_: np.random.rand() < 0.2), "other rows"),
        (lambda: Mixes().only(lambda _, index: index % 2), "other rows"),
        (lambda: Mixes().only(lambda model, _: 0 < model.current_epoch < 3), "other rows"),
        (Hardest, "other rows"),
        (MixesInHook, "changes the batch"),
    ],
    ids=["by chance", "odd batches", "middle epochs", "hardest rows", "hook"],
)
def test_it_is_refused_and_nothing_is_certified(model, message):
    labels = torch.arange(96) % CLASSES
    rows = TensorDataset(torch.randn(96, FEATURES, generator=torch.Generator().manual_seed(0)), labels)
    trainer = trainer_for(PrivateTraining(epsilon=1.0, delta=1e-5, noise_seed=0), max_epochs=4)
    with pytest.raises(UnlearningError, match=message):
        trainer.fit(model(), DataLoader(rows, 32))
    with pytest.raises(UnlearningError):
        trainer.unlearn([0])
