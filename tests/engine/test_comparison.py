"""The metrics on both sides of a request, and the warning about a class."""

import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import Subset, TensorDataset

import lightning_unlearn as lu
from lightning_unlearn.engine.classes import warn_of_classes
from tests.contract.cases import CASES
from tests.support import CLASSES, FEATURES, Net, People, files_in, fitted, loader, same_bits, trainer_for


def held_out():
    return loader(People(range(100, 124)))


def measured(model):
    return trainer_for().validate(model, held_out(), verbose=False)[0]


@pytest.mark.parametrize("name", ["NoisyFinetune", "Ridge", "SISA", "PrivateTraining"])
def test_both_sides_reach_the_terminal_and_tensorboard_but_no_file_of_the_lineage(name, capsys):
    method, logger = CASES[name].method(dirpath="lineage", ids="names"), TensorBoardLogger("logs")
    trainer, model = fitted(method, CASES[name].model(), logger=logger, max_epochs=1)
    before = measured(model)
    certificate = trainer.unlearn(["p1", "p2"], model=model, val_dataloaders=held_out())
    certificate.verify(model)
    assert method.metrics == {"before": before, "after": measured(model)}

    printed, events = capsys.readouterr().out, EventAccumulator(logger.log_dir).Reload()
    stored = b"".join(files_in("lineage").values())
    for side, values in method.metrics.items():
        (event,) = events.Scalars(f"unlearn/{side}/val_loss")
        assert event.value == pytest.approx(values["val_loss"]) and f"{values['val_loss']:.4g}" in printed
        assert repr(values["val_loss"]).encode()[:9] not in stored
    assert "val_loss" not in certificate.to_json()


class Keeping(Net):
    """Its validation draws random numbers and keeps what it saw, and its training reads that."""

    def __init__(self):
        super().__init__()
        self.losses = []
        self.register_buffer("best", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + self.best + len(self.losses) + torch.rand(()))

    def validation_step(self, batch, batch_idx):
        self.losses.append(self(batch[0]).abs().mean() + torch.rand(()))
        self.best += self.losses[-1]
        self.log("size", self.losses[-1])


def test_comparing_changes_no_bit_of_the_result():
    results = []
    for compare in (True, False):
        L.seed_everything(0, verbose=False)
        method = lu.Retrain(dirpath=str(compare), ids="names", anchor=Keeping)
        trainer, model = fitted(method, Keeping(), max_epochs=1)
        certificate = trainer.unlearn(["p1"], val_dataloaders=held_out(), compare=compare)
        assert bool(method.metrics) is compare
        results.append((model, (len(model.losses), certificate.assumptions, torch.rand(()))))
    assert same_bits(results[0][0], results[1][0]) and results[0][1] == results[1][1]


def test_the_fits_validation_is_used_without_forgotten_rows_and_cannot_fail_a_request():
    method, people = lu.Ridge(dirpath="lineage", ids="names"), People()
    trainer, model = trainer_for(method), CASES["Ridge"].model()
    trainer.fit(model, loader(people), loader(Subset(people, range(16))))
    people.erased.add(1)
    trainer.unlearn(["p40"])
    assert method.metrics == {}  # a head's request reads no data unasked
    trainer.unlearn(["p1"], compare=True)
    assert method.metrics.keys() == {"before", "after"}
    people.erased.add(5)
    with pytest.warns(match="validation failed"):
        trainer.unlearn(["p2"], compare=True).verify(model)
    assert method.metrics == {}

    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.rows = People(range(100, 108))

        def val_dataloader(self):
            return loader(self.rows)

    trainer_for(method).unlearn(["p3"], model=CASES["Ridge"].model(), datamodule=Data())
    assert method.metrics.keys() == {"after"}  # those weights were never served


@pytest.mark.parametrize("name", ["Retrain", "Ridge", "PrivateTraining"])
def test_losing_most_of_a_class_is_warned_of(name):
    labels = torch.tensor([2] * 8 + [0, 1] * 20)
    data = Subset(TensorDataset(torch.randn(48, FEATURES), labels), range(47, 1, -1))
    trainer, _ = fitted(CASES[name].method(), CASES[name].model(), loader(data), max_epochs=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*most of")
        trainer.unlearn([2, 3, 4])
    with pytest.warns(match=r"most of class 2 \(2 of 3 rows\)\."):
        trainer.unlearn([5, 6, 8])


def test_an_image_folder_tells_of_rows_that_are_erased_already():
    class Folder(People):
        root, class_to_idx = "root", {f"c{label}": label for label in range(CLASSES)}

        @property
        def samples(self):
            return [(Path("root", f"c{number % CLASSES}", f"{number}.png"), 0) for number in self.numbers]

    trainer, _ = fitted(lu.Retrain(), None, loader(Folder()), max_epochs=1)
    gone = range(0, 27, CLASSES)
    with pytest.warns(match=r"most of class 'c0' \(9 of 16 rows\)"):
        trainer.unlearn([f"c0/{n}.png" for n in gone], train_dataloaders=loader(Folder(set(range(48)) - set(gone))))


@pytest.mark.filterwarnings("error")
def test_whole_numbers_that_hardly_repeat_are_no_classes():
    warn_of_classes(np.array([3]), [np.arange(4, 40)])
