"""Data that is not what `fit` saw: reordered, from elsewhere, or smaller by the forgotten rows."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import BatchSampler, DataLoader, Subset

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.engine.positions import SAME_ORDER
from tests.support import Net, People, fitted, loader, trainer_for


def test_a_setup_that_shuffles_anew_is_refused():
    class Resplit(L.LightningDataModule):
        def setup(self, stage):
            self.rows = People(torch.randperm(48)[:40].tolist())

        def teardown(self, stage):
            self.rows = None

        def train_dataloader(self):
            return loader(self.rows)

    trainer = trainer_for(Retrain())
    trainer.fit(Net(), datamodule=Resplit())
    with pytest.raises(UnlearningError, match="other rows there than in `fit`"):
        trainer.unlearn([0, 1])


def test_the_order_of_rebuilt_data_is_an_assumption():
    trainer, model = fitted(fresh := Retrain(anchor="fresh"))
    assert trainer.unlearn([1]).assumptions == ()
    assert trainer_for(fresh).unlearn([2], model=model, train_dataloaders=loader()).assumptions == (SAME_ORDER,)
    later, _ = fitted(fresh, model)
    assert later.unlearn([3]).assumptions == (SAME_ORDER,)


def test_a_constant_field_or_an_index_does_not_make_data_sets_alike():
    class Masked(People):
        def __getitem__(self, index):
            return *super().__getitem__(index), torch.ones(4), index

    trainer, _ = fitted(Retrain(), None, loader(Masked()))
    with pytest.raises(UnlearningError, match="another data set"):
        trainer.unlearn(Subset(Masked(torch.randperm(48).tolist()), [1]))


def test_validation_rows_without_ids_are_an_assumption():
    trainer = trainer_for(Retrain(ids="names", anchor="fresh"))
    trainer.fit(Net(), loader(), loader(list(People(range(8)))))
    (assumption,) = trainer.unlearn(["p1"]).assumptions
    assert "validation data" in assumption


def test_a_smaller_retain_is_counted():
    people = People()
    trainer, _ = fitted(Retrain(), None, loader(people))
    assert trainer.unlearn([1], retain=loader(Subset(people, range(10, 30)))).num_retained == 20


def test_a_request_may_leave_a_last_batch_of_one_row_or_a_shorter_epoch():
    trainer, model = trainer_for(Retrain(), val_check_interval=6), Net(norm=True)
    trainer.fit(model, loader(People(range(42))), loader(People(range(100, 108))))
    for row in (1, 2):
        trainer.unlearn([row]).verify(model)


def test_a_module_may_read_the_size_of_its_data_and_its_loggers_folder():
    sizes = []

    class Curious(Net):
        def on_train_start(self):
            sizes.append(len(self.trainer.train_dataloader.dataset))
            Path(self.logger.log_dir, "samples").mkdir(parents=True, exist_ok=True)

    trainer, _ = fitted(NoisyFinetune(epsilon=1.0, delta=1e-5), Curious(), logger=CSVLogger("logs"))
    trainer.unlearn([1])
    assert sizes == [48, 47, 47]


def loader_methods():
    return [(cls.__init__, cls.__setattr__, cls.__delattr__) for cls in (DataLoader, BatchSampler)]


def test_refused_data_leaves_the_loader_classes_unpatched():
    before = loader_methods()
    trainer, model = fitted(Retrain(ids="names"))
    trainer.unlearn(["p1"])
    with pytest.raises(UnlearningError, match="Every row"):
        fitted(Retrain(ids="names"), model, loader(People([1])))
    assert loader_methods() == before


def test_a_loader_hook_that_fails_in_a_request_leaves_the_loader_classes_unpatched():
    class Gone(L.LightningDataModule):
        def train_dataloader(self):
            raise FileNotFoundError("rows.csv")

    before = loader_methods()
    trainer, _ = fitted(Retrain())
    with pytest.raises(UnlearningError, match="FileNotFoundError"):
        trainer.unlearn([1], datamodule=Gone())
    assert loader_methods() == before
