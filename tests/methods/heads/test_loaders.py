"""What users' loaders and folders do that could pair a cached row with the wrong id."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import default_collate, get_worker_info

from lightning_unlearn import SISA, LinearProbe, Ridge, ShardedModule, UnlearningError
from tests.methods.heads import runs
from tests.methods.heads.problems import blobs
from tests.support import CLASSES, FEATURES, Net, People, fitted, loader, same_bits


def probe():
    return LinearProbe(nn.Identity(), FEATURES, CLASSES)


@pytest.mark.parametrize("numbers", [range(48), range(0, 48, CLASSES)], ids=["all classes", "one class"])
@pytest.mark.parametrize("move", [lambda rows: sorted(rows, key=lambda row: row[0].sum()), lambda rows: rows[::-1]])
def test_a_collate_fn_that_reorders_is_refused(numbers, move):
    with pytest.raises(UnlearningError, match="reorders the rows"):
        fitted(Ridge(), probe(), loader(People(numbers), collate_fn=lambda rows: default_collate(move(rows))))


def test_a_collate_fn_may_augment():
    def noisy(rows):
        inputs, labels = default_collate(rows)
        return inputs + torch.randn_like(inputs) / 10, labels

    assert fitted(Ridge(), probe(), loader(collate_fn=noisy))[0].unlearn([0]).num_retained == 47


def test_an_older_copy_of_the_cache_is_refused(tmp_path):
    callback = Ridge(dirpath=tmp_path / "a")
    trainer, _ = runs.fit(callback, *blobs())
    path = runs.store_of(callback).cache.path
    backup = path.read_bytes()
    trainer.unlearn([1])
    trainer.unlearn([2])
    path.write_bytes(backup)
    with pytest.raises(UnlearningError, match="older copy"):
        trainer.unlearn([3])


@pytest.mark.parametrize(("method", "model"), [(Ridge, probe), (SISA, lambda: ShardedModule(Net, 1))])
def test_a_worker_init_fn_finds_the_users_data_set(method, model):
    def open_files(_):
        get_worker_info().dataset.erased.clear()

    data = loader(People(erased=range(48)), num_workers=1, worker_init_fn=open_files)
    assert fitted(method(), model(), data)[0].unlearn([0]).num_retained == 47


class Noisy(People):
    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values + torch.randn(FEATURES) + random.random() + np.random.rand(), label


class Batched(People):
    def __init__(self, move, *args):
        super().__init__(*args)
        self.move = move

    def __getitems__(self, indices):
        return self.move([self[index] for index in indices])


class Hooked(LinearProbe):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.hook(*batch)


class Shaky(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs)


def hooked(hook):
    model = Hooked(nn.Identity(), FEATURES, CLASSES)
    model.hook = hook
    return model


def noisy_batch(rows):
    inputs, labels = default_collate(rows)
    return inputs + torch.randn_like(inputs), labels


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (probe, lambda numbers: loader(Noisy(numbers))),
        (probe, lambda numbers: loader(Noisy(numbers), num_workers=len(numbers) % 3)),
        (probe, lambda numbers: loader(People(numbers), collate_fn=noisy_batch)),
        (probe, lambda numbers: loader(Batched(noisy_batch, numbers), collate_fn=lambda batch: batch)),
        (lambda: hooked(lambda x, y: (x + torch.randn_like(x), y)), lambda numbers: loader(People(numbers))),
        (lambda: LinearProbe(Shaky(), FEATURES, CLASSES), lambda numbers: loader(People(numbers))),
    ],
    ids=["data set", "workers", "collate_fn", "__getitems__", "hook", "backbone"],
)
def test_a_forgotten_row_does_not_shift_the_others_augmentation(model, data):
    torch.manual_seed(0)
    trainer, forgetful = fitted(Ridge(ids="names"), model(), data(range(24)))
    trainer.unlearn(["p0"])
    torch.manual_seed(0)
    assert same_bits(forgetful, fitted(Ridge(ids="names"), model(), data(range(1, 24)))[1])
    assert not same_bits(forgetful, fitted(Ridge(ids="names"), probe(), loader(People(range(1, 24))))[1])


def test_the_rows_of_one_id_get_different_draws_and_the_callers_generator_stays():
    before = torch.get_rng_state()
    fitted(callback := Ridge(dirpath="a", ids=["same"] * 4), probe(), loader(Noisy([0] * 4)))
    assert len(np.unique(runs.store_of(callback).cache.records()["features"], axis=0)) == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("model", "people"),
    [
        (probe, Batched(lambda rows: sorted(rows, key=lambda row: row[0].sum()))),
        (probe, Batched(lambda rows: rows[::-1], range(0, 48, CLASSES))),
        (lambda: hooked(lambda x, y: (x.flip(0), y.flip(0))), People()),
        (lambda: hooked(lambda x, y: (x.roll(1, 0) / 100 + 5, 0 * y)), People()),
        (lambda: hooked(lambda x, y: (x - x.mean(dim=0), y)), People()),
    ],
    ids=["sorted", "reversed", "hook", "rows that are nearly alike", "batch statistics"],
)
def test_rows_that_are_moved_or_mixed_anywhere_are_refused(model, people):
    with pytest.raises(UnlearningError, match="reorders the rows or mixes them"):
        fitted(Ridge(), model(), loader(people))


def test_a_data_set_with_its_own_generator_is_not_taken_to_move_or_change_its_rows():
    generator = torch.Generator().manual_seed(0)
    people = Batched(lambda rows: [(x + 3 * (torch.rand((), generator=generator) < 0.2), y) for x, y in rows])
    _, model = fitted(Ridge(dirpath="a"), probe(), loader(people))
    trainer, _ = fitted(callback := Ridge(dirpath="a"), model, loader(people))
    assert runs.store_of(callback).state.records == 48
    assert any("did not read again" in sentence for sentence in trainer.unlearn([0]).assumptions)
