"""Dropout and augmentation are secret, and leave no state by which a batch's size would show."""

import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from tests.methods.private.problems import BUDGET, Classifier, flat, loader
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")

SHARED = np.random.default_rng(0)


def everywhere():
    return [torch.rand(()).item(), np.random.rand(), random.random(), SHARED.random()]


def states(data, model):
    held = (data.dataset.own.getstate(), data.generator.get_state().tolist(), model.own.get_state().tolist())
    numpy = np.random.get_state()
    return (
        torch.get_rng_state().tolist(),
        numpy[1].tolist(),
        numpy[2],
        random.getstate(),
        SHARED.bit_generator.state,
        held,
    )


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.own = loader(rows=12).dataset, random.Random(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return *self.rows[index], torch.tensor([*everywhere(), self.own.random()], dtype=torch.float64)


def collate(rows, source):
    return *default_collate(rows), source.random()


class Draws(Classifier):
    """`drawn` has, for each batch, the first number from each generator that the batch reaches."""

    def __init__(self):
        super().__init__(nn.Dropout(0.5))
        self.own, self.drawn = torch.Generator().manual_seed(0), []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return *batch, everywhere()

    def training_step(self, batch, batch_idx):
        own = torch.rand((), generator=self.own).item()
        self.drawn.append([*batch[3][0].tolist(), batch[4], *batch[5], *everywhere(), own])
        return super().training_step(batch, batch_idx)


def seed_worker(number):
    L.seed_everything(0, verbose=False)


def parts(batch_size=12, **options):
    L.seed_everything(0, verbose=False)
    SHARED.bit_generator.state = np.random.default_rng(0).bit_generator.state
    own = {"collate_fn": partial(collate, source=np.random.RandomState(0)), "generator": torch.Generator()}
    return Draws(), DataLoader(Augmented(), batch_size, **own, **options)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True, "worker_init_fn": seed_worker}])
def test_no_draw_of_a_fit_or_a_replay_follows_from_the_users_seeds(workers):
    def drawn():
        (model, data), trainer = parts(**workers), trainer_for(Langevin(**BUDGET))
        trainer.fit(model, data)
        fitted, model.drawn = model.drawn, []
        assert trainer.unlearn(range(8)).parameters["steps"] == 2
        return fitted + model.drawn

    numbers = np.array(drawn() + drawn())
    assert numbers.shape == (8, 15)
    assert all(len(set(column)) == 8 for column in numbers.T)


def test_with_a_noise_seed_the_draws_repeat_whatever_the_users_seed():
    def train(seed):
        model, data = parts(4)
        L.seed_everything(seed, verbose=False)
        trainer_for(PrivateTraining(**BUDGET, noise_seed=0)).fit(model, data)
        return model.drawn, flat(model).tolist()

    assert train(0) == train(1)


def test_between_the_batches_every_generator_is_as_it_was():
    model, data = parts(4)
    seen = []

    def note(*_):
        seen.append(states(data, model))

    watcher = L.pytorch.callbacks.LambdaCallback(on_train_start=note, on_train_batch_end=note)
    trainer_for(PrivateTraining(**BUDGET), watcher).fit(model, data)
    assert [*seen, states(data, model)] == seen[:1] * 8


class SeedsItself(Classifier):
    def training_step(self, batch, batch_idx):
        noise = torch.randn(batch[0].shape, generator=torch.Generator().manual_seed(batch_idx))
        return F.cross_entropy(self.net(batch[0] + noise), batch[1])


def test_a_step_that_sets_its_own_seed_is_refused():
    with pytest.raises(UnlearningError, match="place in the batch"):
        trainer_for(PrivateTraining(**BUDGET)).fit(SeedsItself(), loader())
