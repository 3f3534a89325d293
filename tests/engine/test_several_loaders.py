"""Dicts and lists of loaders, and ranks that have rows of their own."""

import copy
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.multiprocessing import ProcessRaisedException
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset, Subset

from lightning_unlearn import NoisyFinetune, Retrain, Ridge, UnlearningError
from lightning_unlearn.engine.agreement import APART
from tests.contract.cases import BUDGET
from tests.methods.heads.runs import people_probe
from tests.support import Net, People, fitted, loader, same_bits, trainer_for

SHAPES = {
    "dict": lambda a, b: {"a": a, "b": b},
    "nested list": lambda a, b: [a, {"b": b}],
    **{mode: lambda *two, mode=mode: CombinedLoader(list(two), mode) for mode in ("min_size", "max_size")},
}


class Joining(Net):
    def training_step(self, batch, batch_idx):
        tensors = [tensor for tensor in tree_leaves(batch) if tensor is not None]
        return super().training_step((torch.cat(tensors[::2]), torch.cat(tensors[1::2])), batch_idx)


def two(people, shape="dict", without=()):
    parts = [[row for row in rows if row not in without] for rows in (range(12), range(10, 40))]
    return SHAPES[shape](*(loader(Subset(people, rows)) for rows in parts))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_request_and_a_later_fit_train_as_on_loaders_without_the_rows(shape):
    people, plain = People(), copy.deepcopy(model := Joining())
    trainer, _ = fitted(Retrain(), model, two(people, shape))
    people.erased = {3, 11, 20}
    certificate = trainer.unlearn([3, 11, 20])
    trainer_for().fit(plain, two(people, shape, people.erased))
    assert same_bits(model, plain) and (certificate.num_forgotten, certificate.num_retained) == (3, 37)
    fitted(Retrain(), model, two(people, shape))
    trainer_for().fit(plain, two(people, shape, people.erased))
    assert same_bits(model, plain)


@pytest.mark.filterwarnings("error:.*ONE COPY")
@pytest.mark.parametrize("ids", [None, "names"])
def test_loaders_of_separate_data_sets(ids):
    first, second = People(range(16)), People(range(16, 48))
    method = NoisyFinetune(**BUDGET, steps=3, ids=ids)
    trainer, model = fitted(method, Joining(norm=True), [loader(first), loader(second, batch_size=4, shuffle=True)])
    second.erased, second.read = {18}, []
    certificate = trainer.unlearn(Subset(second, [2]))
    certificate.verify(model)
    assert set(second.read) == set(range(16, 48)) - {18} and (APART in certificate.assumptions) == (ids is None)


def test_the_same_loaders_in_another_order_are_refused():
    first, second = loader(People(range(16))), loader(People(range(16, 32)))
    trainer, model = fitted(Retrain(), Joining(), [first, second], max_epochs=1)
    with pytest.raises(UnlearningError, match="other rows there"):
        trainer.unlearn([2], train_dataloaders=[second, first])
    trainer.unlearn([2])
    first.dataset.erased, trainer.fit_loop.max_epochs = {2}, 2
    with pytest.raises(UnlearningError, match="other rows there"):
        trainer.fit(model, [second, first])


def test_two_views_of_the_same_rows_need_ids():
    with pytest.warns(UserWarning, match="ONLY ONE COPY"):
        fitted(Retrain(), Joining(), [loader(), loader()], max_epochs=1)
    views = People(), People()
    trainer, _ = fitted(Retrain(ids="names"), Joining(), [*map(loader, views)], max_epochs=1)
    for view in views:
        view.erased = {3}
    assert trainer.unlearn(["p3"]).num_forgotten == 2


def test_a_request_that_empties_a_loader_needs_the_others_as_retain():
    trainer, _ = fitted(Retrain(), Joining(), two(people := People()))
    with pytest.raises(UnlearningError, match=r"loader number 1.*`retain=`"):
        trainer.unlearn(range(12))
    people.erased = set(range(12))
    assert trainer.unlearn(range(12), retain={"b": two(people)["b"]}).num_retained == 28


def test_a_program_of_release_0_1_may_still_give_ids_of_its_own():
    trainer, _ = fitted(Retrain(), Joining(), two(people := People()))
    for number, name in enumerate(["ada", "bo"], 1):
        assert trainer.unlearn([name], retain=two(people, without=range(number))).num_forgotten == number


def test_a_method_that_picks_rows_refuses_several_loaders_at_fit():
    with pytest.raises(UnlearningError, match="Pass one DataLoader"):
        fitted(Ridge(), people_probe(), two(People()))


class Noting(Joining):
    """Each rank leaves the number of rows in each of its latest training's batches in a file."""

    def on_train_start(self):
        self.path = Path(f"rank-{self.global_rank}")
        self.path.write_text("")

    def on_train_batch_start(self, batch, batch_idx):
        self.path.write_text(f"{self.path.read_text()}{len(tree_leaves(batch)[0])}")


class ByRank(L.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.trainer.global_rank)


class Shard(IterableDataset):
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        rows = range(24, 48) if torch.distributed.get_rank() else range(self.first, 24)
        return (People()[row] for row in rows)


def on_two_ranks(method, **flags):
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=120))
    return trainer_for(method, strategy=strategy, devices=2, **flags)


def batches():
    return [Path(f"rank-{rank}").read_text() for rank in range(2)]


def test_a_person_with_rows_on_two_ranks_is_counted_on_both():
    data = ByRank(lambda rank: loader(People(range(18, 40) if rank else range(18))))
    method = Retrain(ids=lambda people: [number // 4 for number in people.numbers])
    trainer = on_two_ranks(method, use_distributed_sampler=False, max_epochs=1)
    trainer.fit(Joining(), datamodule=data)
    certificate = trainer.unlearn([4], datamodule=data)
    assert (certificate.num_forgotten, certificate.num_retained) == (4, 36)


@pytest.mark.parametrize("method", [Retrain, partial(NoisyFinetune, **BUDGET, steps=2)])
def test_each_rank_keeps_its_own_rows_and_the_shorter_starts_over(method):
    def own(rank, erased=()):
        return loader(Subset(People(erased=erased), range(24 * rank, 24 * rank + 24)))

    trainer, model = on_two_ranks(method(), use_distributed_sampler=False), Noting(norm=True)
    trainer.fit(model, datamodule=ByRank(own))
    without = ByRank(partial(own, erased=[*range(9), 30]))
    certificate = trainer.unlearn([*range(9), 30], datamodule=without)
    certificate.verify(model)
    assert batches() == ["878878", "887887"] and (certificate.num_forgotten, certificate.num_retained) == (10, 38)
    if method is Retrain:
        on_two_ranks(method(), use_distributed_sampler=False, max_epochs=1).fit(model, datamodule=without)
        assert batches() == ["878", "887"]


def test_a_stream_that_is_left_short_or_empty_hangs_no_rank():
    trainer, model = on_two_ranks(Retrain()), Noting()
    trainer.fit(model, loader(Shard(0)))
    with pytest.raises(UnlearningError, match="one rank no batch"):
        trainer.unlearn(range(9), retain=loader(Shard(24)))
    trainer.unlearn([], retain=loader(Shard(9))).verify(model)
    assert batches() == ["878878", "888888"]


def test_a_combined_loader_is_shared_out_among_the_ranks():
    trainer, model = on_two_ranks(Retrain(), max_epochs=1), Noting()
    trainer.fit(model, two(People(), "min_size"))
    trainer.unlearn([0, 1], train_dataloaders=two(People(erased=[0, 1]), "min_size")).verify(model)
    assert batches() == ["5", "5"]


def test_positions_in_data_sets_of_the_ranks_own_are_refused_at_fit():
    data = ByRank(lambda rank: loader(People(range(20 * rank, 20 + 21 * rank))))
    with pytest.raises(ProcessRaisedException, match="data sets of their own"):
        on_two_ranks(Retrain()).fit(Net(), datamodule=data)
