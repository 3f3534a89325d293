"""An id means one row: on every rank, in every process, and behind any wrapper or sampler."""

from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import Dataset, Sampler, Subset

from lightning_unlearn import Retrain, Ridge, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from tests.contract.cases import CASES
from tests.methods.heads.runs import people_probe
from tests.support import Net, People, fitted, loader, trainer_for

TWO = {"strategy": "ddp_fork", "devices": 2, "max_epochs": 1}


class Transformed(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        values, label = self.rows[index]
        return values + torch.randn(()) / 10, label


class ByRank(L.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return loader(self.make(self.trainer.global_rank))


def within_classes(rank):
    """As an unsorted listing of each class's folder: the labels agree, and the images do not."""
    return People([(number + 3 * rank) % 48 for number in range(48)])


@pytest.mark.parametrize(
    ("name", "ids", "make", "message"),
    [
        ("Ridge", "names", lambda rank: People(range(48)[:: 1 - 2 * rank]), "different orders"),
        ("SISA", "names", lambda rank: People(range(rank, 48 + rank)), "hold different rows"),
        ("Retrain", None, lambda rank: Transformed(within_classes(rank)), "other rows than rank 0"),
        ("Ridge", People().names, within_classes, "other rows than rank 0"),
    ],
)
def test_ranks_that_disagree_are_refused_at_fit(name, ids, make, message):
    case = CASES[name]
    with pytest.raises(ProcessRaisedException, match=message):
        trainer_for(case.method(ids=ids), **TWO).fit(case.model(), datamodule=ByRank(make))


def test_ranks_that_disagree_are_refused_at_a_request():
    _, model = fitted(Retrain(dirpath="lineage", ids=People().names))
    trainer = trainer_for(Retrain(dirpath="lineage", ids=People().names), **TWO)
    with pytest.raises(UnlearningError, match="other rows than rank 0"):
        trainer.unlearn(["p1"], model=model, datamodule=ByRank(within_classes))
    trainer.unlearn(["p1"], model=model, datamodule=ByRank(lambda _: Transformed(People()))).verify(model)


def test_rows_that_moved_within_their_classes_are_told_from_a_new_transform():
    trainer, _ = fitted(Retrain())
    with pytest.raises(UnlearningError, match="other rows there than in `fit`"):
        trainer.unlearn([0], train_dataloaders=loader(within_classes(1)))
    assert trainer.unlearn([0], train_dataloaders=loader(Transformed(People()))).num_forgotten == 1


@pytest.mark.parametrize("indices", [[(0, 1)] * 96, dict.fromkeys(range(96)), range(96)], ids=type)
def test_a_wrapper_may_have_indices_of_any_kind(indices):
    class Windows(Transformed):
        def __len__(self):
            return 96

        def __getitem__(self, index):
            return self.rows[index // 2]

    (data := Windows(People())).indices = indices
    assert fitted(Retrain(), None, loader(data), max_epochs=1)[0].unlearn([0]).num_retained == 95


def split(seed, full=None):
    return Transformed(Subset(full or People(), torch.randperm(48, generator=torch.Generator().manual_seed(seed))[:40]))


def test_another_split_behind_a_wrapper_is_refused_in_a_new_trainer():
    _, model = fitted(Retrain(dirpath="lineage"), None, loader(split(0)))
    request = partial(trainer_for(Retrain(dirpath="lineage")).unlearn, [0], model=model)
    with pytest.warns(UserWarning, match="wrapper of 40 rows.*full set of 48"):
        with pytest.raises(UnlearningError, match="other rows there than in `fit`"):
            request(train_dataloaders=loader(split(1)))
        assert "0" in Ledger(Path("lineage")).facts().marks
        request(train_dataloaders=loader(split(0)))
    assert "0" not in Ledger(Path("lineage")).facts().marks
    with pytest.raises(UnlearningError, match="other rows there than in `fit`"):
        fitted(Retrain(), model, loader(split(1)))


@pytest.mark.parametrize("wrap", [lambda rows: rows, Transformed])
def test_a_subset_of_the_full_set_names_its_own_rows(wrap):
    data = split(0, full := People())
    trained = data.rows.indices.tolist()
    trainer, _ = fitted(Retrain(), None, loader(data))
    with pytest.raises(UnlearningError, match="of the full set"):
        trainer.unlearn(wrap(Subset(full, sorted({*range(48)} - {*trained})[:1])))
    full.erased, full.read = set(trained[5:7]), []
    assert trainer.unlearn(wrap(Subset(full, trained[5:7]))).num_forgotten == 2
    assert set(full.read) == set(trained) - full.erased
    full.erased.add(trained[7])
    trainer.unlearn(Subset(full, trained[7:8]), retain=loader(Transformed(Subset(full, trained[:20]))))


def test_a_wrapper_that_reorders_its_split_is_not_seen_through():
    class Reversed(Transformed):
        def __getitem__(self, index):
            return self.rows[len(self) - 1 - index]

    trainer, _ = fitted(Ridge(), people_probe(), loader(Reversed(Subset(full := People(), range(39)))))
    with pytest.raises(UnlearningError, match="another data set"):
        trainer.unlearn(Subset(full, [3]))


class Epochs(Sampler):
    def __init__(self, *epochs):
        self.epochs = list(epochs)

    def __len__(self):
        return len(self.epochs[0])

    def __iter__(self):
        return iter(self.epochs.pop(0) if len(self.epochs) > 1 else self.epochs[0])


@pytest.mark.parametrize("ids", [None, "names"])
def test_a_custom_sampler_is_held_to_the_ledger(ids):
    people = People()
    trainer, _ = fitted(Retrain(ids=ids), None, loader(people))
    trainer.unlearn(Subset(people, [7]))
    people.erased = {7, 30}
    good, bad = range(8, 30), range(7, 29)
    for arguments in [
        {"retain": loader(people, sampler=Epochs(bad))},
        {"retain": {"a": loader(people, sampler=Epochs(bad))}},
        {"val_dataloaders": loader(people, sampler=Epochs(bad))},
        {"retain": loader(people, sampler=Epochs(good, good, bad))},
    ]:
        with pytest.raises(UnlearningError, match="serves a row that is forgotten"):
            trainer.unlearn(Subset(people, [30]), **arguments)
    assert trainer.unlearn([], retain=loader(people, sampler=Epochs(good))).num_forgotten == 2


def test_the_clean_checkpoint_keeps_trained_weights_that_a_hook_drops():
    class Slim(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {}

    model = Slim()
    model.layers[0].requires_grad_(False)
    trainer, _ = fitted(method := Retrain(public="frozen"), model)
    trainer.unlearn([1]).verify(method.checkpoint_path)
    assert [*torch.load(method.checkpoint_path)["state_dict"]] == ["layers.3.weight", "layers.3.bias"]
