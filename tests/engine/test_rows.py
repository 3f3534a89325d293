"""Exactly the right rows are forgotten, retained and validated on."""

import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from torchvision.datasets import ImageFolder

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from tests.support import Net, People, fitted, loader, trainer_for

EVERYONE = set(range(48))


def rows_read(people, call, *args, **kwargs):
    people.read.clear()
    call(*args, **kwargs)
    return set(people.read)


def test_the_validation_split_stays_out():
    people = People()
    train, _ = random_split(people, [30, 18])
    trainer, _ = fitted(Retrain(), None, loader(train, shuffle=True))
    assert rows_read(people, trainer.unlearn, Subset(train, [0, 1])) == set(train.indices[2:])
    assert rows_read(people, trainer.unlearn, [train.indices[2]], train_dataloaders=loader(people)) == set(
        train.indices[3:]
    )


@pytest.mark.parametrize(
    "forget",
    [
        lambda people: DataLoader(Subset(people, [3, 4, 47]), batch_size=2, drop_last=True),
        lambda people: Subset(people, torch.tensor([3, 4, -1])),
        lambda people: Subset(Subset(people, range(47, -1, -1)), np.array([0, 43, 44])),
        lambda people: DataLoader(people, sampler=data.SubsetRandomSampler([3, 4, 47])),
        lambda people: ConcatDataset([Subset(people, [3]), Subset(people, [4, 47, 4])]),
        lambda people: Subset(People(), [3, 4, 47]),
        lambda people: torch.tensor([3, 4, 47]),
        lambda people: [torch.tensor(3), np.int32(4), "47"],
        lambda people: {3, 4, 47},
    ],
)
def test_ways_to_name_rows(forget):
    people = People()
    trainer, _ = fitted(Retrain(), None, loader(people))
    people.erased = {3, 4, 47}
    assert rows_read(people, trainer.unlearn, forget(people)) == EVERYONE - {3, 4, 47}


@pytest.mark.parametrize(
    ("forget", "message"),
    [
        (torch.arange(48) < 2, "boolean mask"),
        (Subset(People(), [False, True, True]), "boolean mask"),
        ([-1], "count from 0"),
        ([1.0], "whole number or text"),
        (3, "sequence of ids"),
        (b"\x01", "sequence of ids"),
        ("request.txt", "positions"),
        (Subset(People(range(47)), [1]), "positions mean other rows"),
        (Subset(People(range(100, 148)), [1]), "another data set"),
        (Subset(People(), [48]), "no row 48"),
        (range(40, 60), "'48', '49', '50', '51', '52' and 7 more"),
    ],
)
def test_what_does_not_name_trained_rows_is_refused(forget, message):
    trainer, _ = fitted(Retrain())
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn(forget)


def test_concatenated_data_sets_count_as_one_root():
    first, second = People(range(20)), People(range(20, 48))
    trainer, _ = fitted(Retrain(), None, loader(ConcatDataset([first, second])))
    assert rows_read(second, trainer.unlearn, Subset(second, [0])) == set(range(21, 48))


@pytest.mark.parametrize(
    "ids", [[f"person {n // 4}" for n in range(48)], lambda d: [f"person {n // 4}" for n in d.numbers]]
)
def test_rows_that_share_an_id_go_together(ids):
    people = People()
    trainer, _ = fitted(Retrain(ids=ids), None, loader(people))
    people.erased = {4, 5, 6, 7}
    certificate = trainer.unlearn(Subset(people, [5]))
    assert (certificate.num_forgotten, certificate.num_retained) == (4, 44)


def test_a_request_file_as_a_spreadsheet_saves_it():
    people = People()
    trainer, _ = fitted(Retrain(ids=[f"{n:03}" for n in range(48)]), None, loader(people))
    Path("request.csv").write_bytes(
        "\ufeffWithdrawals\r\n\r\nid;date\r\n 007 ;1 May\r\n010;2 May\r\n007;3 May\r\n".encode()
    )
    assert rows_read(people, trainer.unlearn, "request.csv") == EVERYONE - {7, 10}


def test_ignored_ids_are_kept_out_of_later_training():
    trainer, model = fitted(Retrain(ids="names"))
    with pytest.raises(UnlearningError, match="nothing to certify"):
        trainer.unlearn(["p50"], missing="ignore")
    certificate = trainer.unlearn(["p1", "p51"], missing="ignore")
    assert certificate.num_forgotten == 1 and trainer.unlearn(["p52"], missing="ignore") == certificate
    people = People(range(54))
    assert rows_read(people, fitted, Retrain(ids="names"), model, loader(people)) == set(range(54)) - {1, 50, 51, 52}


class Splitting(L.LightningDataModule):
    """Splits anew, with no seed, on every `setup`."""

    def __init__(self):
        super().__init__()
        self.people, self.transfers = People(), 0

    def setup(self, stage):
        self.train, self.val = random_split(self.people, [32, 16])

    def train_dataloader(self):
        return loader(self.train)

    def val_dataloader(self):
        return loader(self.val)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return batch


def test_a_datamodule_keeps_its_split_and_its_hooks():
    module = Splitting()
    trainer, model = fitted(NoisyFinetune(epsilon=1.0, delta=1e-5, steps=3), None, module)
    train = module.train
    trainer.test(model, loader(), verbose=False)  # this calls `setup` again
    module.transfers = 0
    assert rows_read(module.people, trainer.unlearn, Subset(train, [0])) == EVERYONE - {train.indices[0]}
    assert module.transfers == 3 + 2 * (4 + 2) + 2 * 2 and module.trainer is trainer


def test_an_unseeded_split_in_a_new_process_is_caught():
    module = Splitting()
    _, model = fitted(Retrain(), None, module)
    with pytest.raises(UnlearningError, match="seed any random split"):
        trainer_for(Retrain()).unlearn(module.train.indices[:1], model=model, datamodule=Splitting())


def test_a_loader_built_early_leaves_forgotten_rows_out():
    class Early(Net):
        def setup(self, stage):
            self.total = self.trainer.estimated_stepping_batches

    _, model = fitted(Retrain(), Early())
    trainer_for(Retrain(), max_epochs=None, max_steps=9).unlearn([47], model=model, train_dataloaders=loader())
    people = People()
    assert rows_read(people, fitted, Retrain(), model, loader(people)) == EVERYONE - {47}


def test_reloaded_loaders_are_all_recorded():
    class Growing(Net):
        def train_dataloader(self):
            return loader(People(range(16 * (self.current_epoch + 1))))

    trainer, model = trainer_for(Retrain(ids="names"), reload_dataloaders_every_n_epochs=1), Growing()
    trainer.fit(model)
    assert trainer.unlearn(["p31"]).num_retained == 31


@pytest.mark.parametrize(
    ("sampler", "served"),
    [
        (lambda people: data.SubsetRandomSampler(range(20)), set(range(20))),
        (lambda people: data.WeightedRandomSampler([1.0] * 10 + [0.0] * 38, 200), set(range(10))),
        (lambda people: data.DistributedSampler(people, 1, 0), EVERYONE),
    ],
)
def test_samplers_are_resolved_to_rows(sampler, served):
    people = People()
    trainer, _ = fitted(Retrain(), None, loader(people, sampler=sampler(people)))
    people.read.clear()
    certificate = trainer.unlearn([3])
    assert set(people.read) == served - {3} and certificate.num_retained == len(served) - 1
    assert any("sampler's weights" in text for text in certificate.assumptions) == (len(served) == 10)


def test_the_padding_of_a_distributed_sampler_is_not_counted():
    data = loader(People(range(11)))
    trainer, _ = fitted(Retrain(), None, data, strategy="ddp_fork", devices=2)
    certificate = trainer.unlearn([0], train_dataloaders=data)
    assert (certificate.num_forgotten, certificate.num_retained) == (1, 10)


class Stream(data.IterableDataset):
    def __init__(self, people):
        self.people = people

    def __iter__(self):
        return (self.people[index] for index in range(len(self.people)))


class EveryOther(data.Sampler):
    def __iter__(self):
        return iter(range(0, 48, 2))


@pytest.mark.parametrize("opaque", [loader(Stream(People())), loader(sampler=EveryOther())], ids=["stream", "sampler"])
@pytest.mark.parametrize("method", [Retrain, lambda: NoisyFinetune(epsilon=1.0, delta=1e-5)])
def test_opaque_data_needs_retain(opaque, method):
    trainer, model = fitted(method(), Net(norm=True), opaque)
    with pytest.raises(UnlearningError, match="Pass `retain=`"):
        trainer.unlearn(["p0"])
    certificate = trainer.unlearn(["p0"], retain=loader(Stream(People(range(2, 48)))))
    certificate.verify(model)
    assert (certificate.num_forgotten, certificate.num_retained) == (1, None)
    assert any("`retain`" in sentence for sentence in certificate.assumptions)
    with pytest.warns(UserWarning, match="cannot be left out"):
        fitted(method(), model, loader(Stream(People(range(2, 48)))))


def test_a_later_fit_that_cannot_leave_rows_out_is_refused():
    trainer, model = fitted(Retrain())
    trainer.unlearn([0])
    with pytest.raises(UnlearningError, match="cannot be left out"):
        fitted(Retrain(), model, loader(Stream(People())))


def test_retain_cannot_bring_forgotten_rows_back():
    people = People()
    trainer, _ = fitted(Retrain(), None, loader(people))
    trainer.unlearn([0])
    assert rows_read(people, trainer.unlearn, [1], retain=loader(Subset(people, range(9)))) == set(range(2, 9))


def test_an_image_folder_with_erased_files_and_a_deleted_class():
    def images(**options):
        pixels = lambda image: torch.tensor(np.array(image)[..., 0]).flatten() / 255  # noqa: E731
        return loader(ImageFolder("images", pixels, **options))

    for name in ("ant/1", "bee/1", "bee/2", "cow/1", "cow/2"):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (3, 2)).save(f"images/{name}.png")
    trainer, _ = fitted(Retrain(), None, images())
    Path("images/bee/1.png").unlink()
    assert trainer.unlearn(["bee/1.png"]).num_retained == 4

    shutil.rmtree("images/ant")
    with pytest.raises(UnlearningError, match="class folder"):
        trainer.unlearn(["ant/1.png"], train_dataloaders=images())
    Path("images/ant").mkdir()
    assert trainer.unlearn(["ant/1.png"], train_dataloaders=images(allow_empty=True)).num_retained == 3
