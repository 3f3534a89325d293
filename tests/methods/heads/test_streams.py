"""A head over a `Stream` has the bits of a fresh fit, whatever the order, the workers and the ranks."""

import itertools
from pathlib import Path

import pytest
import torch
import webdataset as wds
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_unlearn import (
    CertifiedRemoval,
    DescentToDelete,
    Langevin,
    LinearProbe,
    NaiveBayes,
    NearestCentroid,
    Newton,
    Ridge,
    Stream,
    UnlearningError,
)
from tests.streams import Rows, samples, streamed, triples, write_shards
from tests.support import CLASSES, FEATURES, People, fitted, loader, same_bits, trainer_for

PRIVACY = {"epsilon": 1.0, "delta": 1e-5}


def probe():
    torch.manual_seed(0)
    return LinearProbe(nn.Sequential(nn.Linear(FEATURES, 12), nn.Tanh()), 12, CLASSES, unpack=first_two)


def first_two(batch):
    return batch[0], batch[1]


def fit(method, data, model=None, **flags):
    return fitted(method, model or probe(), data, **flags)


@pytest.mark.parametrize(("method", "workers"), [(Ridge, 2), (NearestCentroid, 0), (NaiveBayes, 0)])
def test_an_exact_head_has_the_bits_of_a_fresh_fit(method, workers):
    data = streamed(samples(write_shards()).shuffle(9), "user", num_workers=workers, drop_last=True)
    trainer, model = fit(method(), data)
    certificate = trainer.unlearn(["u0", "u5"])
    assert (certificate.num_forgotten, certificate.num_retained) == (8, 40)
    assert any("still hold the forgotten rows" in sentence for sentence in certificate.assumptions)
    gone = [0, 1, 2, 3, 20, 21, 22, 23]
    _, fresh = fit(method(), streamed(samples(write_shards(without=gone, folder="fewer"))))
    assert same_bits(model, fresh)
    assert same_bits(model, fit(method(), loader(People(sorted({*range(48)} - {*gone}))))[1])
    assert same_bits(fit(method(), data, model)[1], fresh)  # the shards still hold those users


def test_a_later_fit_adds_new_rows_and_finds_a_changed_one_among_many():
    class Relabelled(Rows):
        def __iter__(self):
            return (row | {"y": 0} if row["n"] == 301 else row for row in super().__iter__())

    _, model = fit(Ridge(), streamed(Rows(range(900)), "name", batch_size=300))
    later = streamed(Relabelled(range(920)), "name", batch_size=300)
    trainer, _ = fit(Ridge(), later, model)
    assert same_bits(model, fit(Ridge(), later)[1])
    assert not any("did not read again" in sentence for sentence in trainer.unlearn(["p1"]).assumptions)


@pytest.mark.filterwarnings("ignore:Training leaves noise", "ignore:The head gets")
@pytest.mark.parametrize("method", [Newton, DescentToDelete, CertifiedRemoval, Langevin])
def test_a_certified_head_is_served(method):
    trainer, model = fit(method(**PRIVACY, weight_decay=0.1), streamed(Rows(), "name"))
    certificate = trainer.unlearn(["p4"])
    certificate.verify(model)
    assert certificate.num_retained == 47
    if method is Langevin:
        with pytest.raises(UnlearningError, match="new ones: 'p48'"):
            fit(method(**PRIVACY, weight_decay=0.1), streamed(Rows(range(49)), "name"), model)


def test_two_ranks_with_uneven_shards_give_the_bits_of_one():
    data, model = streamed(samples(write_shards((20, 3, 21, 4))), num_workers=1), probe()
    trainer_for(Ridge(dirpath="lineage"), strategy="ddp_fork", devices=2).fit(model, data)
    assert trainer_for(Ridge(dirpath="lineage")).unlearn(["p21"], model=model).num_retained == 47
    assert same_bits(model, fit(Ridge(), streamed(Rows([n for n in range(48) if n != 21]), "name"))[1])


def test_steps_after_the_stream_may_drop_the_id():
    pipeline = wds.DataPipeline(Stream(samples(write_shards()), "__key__"), wds.to_tuple("x", "y"))
    trainer, model = fit(Ridge(), DataLoader(pipeline, 8, num_workers=1))
    trainer.unlearn(["p0"])
    assert same_bits(model, fit(Ridge(), loader(People(range(1, 48))))[1])


def test_augmentation_in_the_collation_is_seeded_by_row_and_in_the_stream_is_listed():
    def jittered(rows):
        inputs, *rest = triples(rows)
        return inputs.add_(torch.randn_like(inputs)), *rest

    trainer, model = fit(Ridge(), streamed(Rows(), "name", collate_fn=jittered))
    assert not any("random numbers" in sentence for sentence in trainer.unlearn(["p0"]).assumptions)
    assert same_bits(model, fit(Ridge(), streamed(Rows(range(1, 48)), "name", collate_fn=jittered))[1])
    with pytest.warns(UserWarning, match="draws random numbers"):
        trainer, _ = fit(Ridge(), streamed(samples(write_shards()).map_dict(x=lambda x: x + torch.rand(()))))
    assert any("random numbers" in sentence for sentence in trainer.unlearn(["p0"]).assumptions)


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(Rows())


def centred(rows):
    inputs, *rest = triples(rows)
    return inputs - inputs.mean(0), *rest


def after(*stages):
    return wds.DataPipeline(Stream(Rows(), "name"), wds.to_tuple("x", "y"), *stages)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: streamed(Rows([]), "name"), "yields nothing"),
        (lambda: streamed(samples(write_shards()).repeat(2)), "repeats the samples 'p0'"),
        (lambda: streamed(Endless(), "name", batch_size=512), "repeats the samples"),
        (lambda: streamed(Rows(), "name", collate_fn=centred), "depend on the other rows"),
        (lambda: streamed(Rows(), "name", collate_fn=lambda rows: triples(rows[::-1])), "reorders"),
        (lambda: DataLoader(after(wds.shuffle(4)), 8), "A step after the Stream"),
        (lambda: DataLoader(after(wds.batched(8, default_collate)), None), "no `batch_size`"),
        (lambda: DataLoader(Rows(), 8), "wrap a stream in `Stream`"),
    ],
)
def test_a_stream_that_a_head_cannot_follow_is_refused_and_leaves_no_features(data, message):
    with pytest.raises(UnlearningError, match=message):
        fit(Ridge(dirpath="lineage"), data())
    assert {path.name for path in Path("lineage").rglob("*") if path.is_file()} <= {"ledger.sqlite", "lock"}
