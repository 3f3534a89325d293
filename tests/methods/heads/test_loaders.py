"""What users' loaders and folders do that could pair a cached row with the wrong id."""

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate, get_worker_info

from lightning_unlearn import SISA, LinearProbe, Ridge, ShardedModule, UnlearningError
from tests.methods.heads import runs
from tests.methods.heads.problems import blobs
from tests.support import CLASSES, FEATURES, Net, People, fitted, loader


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


def test_a_wrong_bit_in_the_sums_is_refused(tmp_path):
    callback = Ridge(dirpath=tmp_path / "a")
    trainer, _ = runs.fit(callback, *blobs())
    store = runs.store_of(callback)
    path = store.folder / store.state.files["sums"]
    content = bytearray(path.read_bytes())
    content[content.index(runs.kept(callback, "sums")["classes"].numpy().tobytes()) + 2] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(UnlearningError, match="damaged"):
        trainer.unlearn([3])
