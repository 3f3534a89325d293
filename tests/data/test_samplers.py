"""Samplers of the user's own that arrange the rows, and ids in a Hugging Face data set's column."""

import datasets
import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Sampler, SubsetRandomSampler, WeightedRandomSampler
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

from lightning_unlearn import (
    SISA,
    LinearProbe,
    NoisyFinetune,
    PrivateTraining,
    Retrain,
    Ridge,
    ShardedModule,
    UnlearningError,
)
from tests.streams import Noting, rows_seen, steps
from tests.support import CLASSES, FEATURES, Net, People, fitted, loader, same_bits, trainer_for

EVERYONE = set(range(48))
pytestmark = pytest.mark.filterwarnings("error:UNLEARNING WOULD BE REFUSED")


class Numbered(People):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.numbers[index]


def lengths(people):
    return [1 + number * 7 % 5 for number in people.numbers]


class Buckets(Sampler):
    """Batches of like lengths, in a random order."""

    def __init__(self, lengths, batch_size, drop_last=False):
        self.lengths, self.batch_size, self.drop_last = lengths, batch_size, drop_last

    def __len__(self):
        return len(self._batches())

    def _batches(self):
        order = sorted(range(len(self.lengths)), key=self.lengths.__getitem__)
        return list(BatchSampler(order, self.batch_size, self.drop_last))

    def __iter__(self):
        batches = self._batches()
        return (batches[turn] for turn in torch.randperm(len(batches)))


class Packed:
    """Keeps nothing but its batches, each of one length."""

    def __init__(self, lengths):
        self.batches = [[row for row, own in enumerate(lengths) if own == length] for length in set(lengths)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Pooled(BatchSampler):
    """Sorts what another sampler gives, and takes Lightning's under DDP."""

    def __init__(self, sampler, lengths, batch_size=8, drop_last=False):
        super().__init__(sampler, batch_size, drop_last)
        self.lengths = lengths

    def __iter__(self):
        return iter(BatchSampler(sorted(self.sampler, key=self.lengths.__getitem__), self.batch_size, self.drop_last))


def pooled(people):
    return DataLoader(people, batch_sampler=Pooled(torch.utils.data.RandomSampler(people), lengths(people)))


@pytest.mark.parametrize(
    "make",
    [
        lambda people: DataLoader(people, batch_sampler=Buckets(lengths(people), 8)),
        lambda people: DataLoader(people, batch_sampler=Buckets(torch.tensor(lengths(people)), 7, drop_last=True)),
        lambda people: loader(people, sampler=LengthGroupedSampler(8, lengths=lengths(people))),
        lambda people: loader(people, sampler=DistributedLengthGroupedSampler(8, None, 1, 0, lengths=lengths(people))),
        pooled,
    ],
)
def test_a_bucketing_sampler_is_made_anew_and_gives_the_bits_of_a_fresh_fit(make):
    def fit(numbers):
        L.seed_everything(0, verbose=False)
        model = Net()
        L.seed_everything(0, verbose=False)
        return fitted(Retrain(ids="names"), model, make(People(numbers)))

    trainer, model = fit(range(48))
    certificate = trainer.unlearn(["p3", "p20"])
    assert certificate.num_retained == 46 and any("made anew" in text for text in certificate.assumptions)
    assert same_bits(model, fit(sorted(EVERYONE - {3, 20}))[1])


@pytest.mark.parametrize("as_list", [False, True])
def test_fixed_batches_lose_the_forgotten_rows_and_keep_their_groups(as_list):
    people = Numbered()
    batches = Packed(lengths(people))
    data = DataLoader(people, batch_sampler=batches.batches if as_list else batches)
    trainer, model = fitted(NoisyFinetune(epsilon=1.0, delta=1e-5, steps=7), Noting(), data, max_epochs=1)
    steps()
    people.erased = {0, *batches.batches[1]}
    certificate = trainer.unlearn(sorted(people.erased))
    assert any("taken out of what" in sentence for sentence in certificate.assumptions)
    fitted(Retrain(), model, data, max_epochs=1)
    assert {*map(tuple, steps())} == {tuple(sorted({*batch} - people.erased)) for batch in batches.batches} - {()}


def test_a_batch_sampler_around_a_split_keeps_to_it():
    people = Numbered()
    data = DataLoader(people, batch_sampler=Pooled(SubsetRandomSampler(range(10, 30)), lengths(people)))
    trainer, _ = fitted(Retrain(), Noting(), data, max_epochs=1)
    steps()
    assert trainer.unlearn([12]).num_retained == 19 and rows_seen() == set(range(10, 30)) - {12}


def test_bucketing_on_two_ranks():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return pooled(Numbered())

    trainer = trainer_for(Retrain(), strategy="ddp_fork", devices=2, max_epochs=1)
    trainer.fit(Noting(), datamodule=Data())
    assert rows_seen(2) == EVERYONE
    assert trainer.unlearn([5, 6, 7], datamodule=Data()).num_retained == 45
    assert rows_seen(2) == EVERYONE - {5, 6, 7}


def test_a_program_that_gave_ids_of_its_own_with_retain_still_works():
    trainer, _ = fitted(Retrain(), None, pooled(People()))
    assert trainer.unlearn(["someone"], retain=pooled(People(range(1, 48)))).num_forgotten == 1


def head():
    return Ridge(), LinearProbe(nn.Identity(), FEATURES, CLASSES)


def sisa():
    return SISA(slices=1), ShardedModule(Net, shards=2)


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (head, loader(sampler=WeightedRandomSampler([1.0, 9.0] * 24, 48))),
        (head, DataLoader(People(), batch_sampler=Packed(lengths(People())))),
        (sisa, pooled(People())),
    ],
)
def test_a_method_with_its_own_batches_says_so_and_has_the_bits_of_a_plain_loader(make, data):
    with pytest.warns(UserWarning, match="makes its own batches"):
        trainer, model = fitted(*make(), data, max_epochs=1)
    plain, other = fitted(*make(), loader(), max_epochs=1)
    assert not any("ampler" in sentence for sentence in trainer.unlearn([3]).assumptions)
    plain.unlearn([3])
    assert same_bits(model, other)


def test_poisson_sampling_takes_the_batch_size_of_a_batch_sampler_or_refuses():
    def parameters(data):
        trainer, _ = fitted(PrivateTraining(epsilon=1.0, delta=1e-5), None, data, max_epochs=1)
        return trainer.unlearn([3]).parameters

    with pytest.warns(UserWarning, match="makes its own batches"):
        assert parameters(pooled(People())) == parameters(loader())
    with pytest.raises(UnlearningError, match="a Packed has no `batch_size`"):
        parameters(DataLoader(People(), batch_sampler=Packed(lengths(People()))))


def test_ids_come_from_a_hugging_face_column_without_decoding_an_image():
    columns = {"image": [{"bytes": b"no image", "path": None}] * 48, "user_id": [n // 4 for n in range(48)]}
    table = datasets.Dataset.from_dict(columns | {"n": range(48)}).cast_column("image", datasets.Image(decode=False))

    def read(rows):
        return {"row": [Numbered()[n] for n in rows["n"]]}

    def data_of(table):
        return loader(table, collate_fn=lambda rows: torch.utils.data.default_collate([row["row"] for row in rows]))

    table = table.cast_column("image", datasets.Image()).shuffle(0).select(range(40))
    numbers, table = set(table["n"]), table.with_transform(read, columns=["n"])
    trainer, _ = fitted(Retrain(ids="user_id"), Noting(), data_of(table), max_epochs=1)
    steps()
    first = table[0]["row"][2] // 4
    trainer.unlearn(table.select([0]))
    assert rows_seen() == {n for n in numbers if n // 4 != first}
    with pytest.raises(UnlearningError, match="its columns are 'image', 'user_id', 'n'"):
        fitted(Retrain(ids="user"), None, data_of(table))
