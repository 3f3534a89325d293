"""Streams and samplers as people chain, wrap, size and store them."""

import tarfile
from pathlib import Path

import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_unlearn import NoisyFinetune, Retrain, Stream, UnlearningError
from lightning_unlearn.engine.request import Request
from tests.streams import Noting, Rows, rows_seen, samples, steps, streamed, triples, write_shards
from tests.support import Net, People, fitted, trainer_for


def batched(stream):
    return wds.DataPipeline(stream, wds.to_tuple("x", "y", "n"), wds.batched(8))


def test_a_step_chained_onto_a_stream_keeps_it():
    stream = Stream(samples(write_shards()), "__key__").shuffle(5)
    trainer, _ = fitted(Retrain(), Noting(), data := DataLoader(stream, 8, collate_fn=triples), max_epochs=1)
    steps()
    trainer.unlearn(["p3"], retain=data)
    assert rows_seen() == {*range(48)} - {3}
    with pytest.raises(UnlearningError, match="Put the Stream before any step that drops the id"):
        fitted(Retrain(), None, DataLoader(stream.to_tuple("x", "y"), 8))


def test_a_stream_that_cannot_be_followed_is_refused():
    class Ahead(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Prefetcher:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    trainer, _ = fitted(Retrain(), None, data := streamed(Rows(), "name"), max_epochs=1)
    for hidden in Ahead(data.dataset, 8, collate_fn=triples), Prefetcher(data), [data, Prefetcher(data)]:
        with pytest.raises(UnlearningError, match="The Stream in `retain` is read by a"):
            trainer.unlearn(["p3"], retain=hidden)
    for hidden in Prefetcher(data), batched(data.dataset):
        with pytest.raises(UnlearningError, match="The Stream in the training data is read by a"):
            fitted(Retrain(), None, hidden)


def test_an_epoch_that_forgetting_leaves_short_of_its_length_still_validates():
    class Validating(Noting):
        def on_validation_epoch_end(self):
            validated.append(self.global_step)

    validated, trainer, rows = [], trainer_for(Retrain()), Rows()
    data = DataLoader(batched(Stream(rows, "user")).with_length(6), None)
    trainer.fit(Validating(), data, streamed(Rows(range(60, 64)), "user"))
    steps()
    assert trainer.unlearn(["u1", "u2"], compare=False).num_retained == 40
    assert validated == [6, 12, 6, 12] and rows_seen() == {*range(48)} - {*range(4, 12)}
    rows.numbers = range(40)
    with pytest.raises(UnlearningError, match="lacks retained rows"):
        trainer.unlearn(["u3"], compare=False)


@pytest.mark.parametrize("prefix", ["", "file:", "pipe:cat "])
def test_a_truncated_shard_is_named_however_it_is_given(prefix):
    trainer, _ = fitted(Retrain(), None, streamed(samples(write_shards([20]))), max_epochs=1)
    path = Path(write_shards([8], folder="cut")[0]).resolve()
    with tarfile.open(path) as archive:
        path.write_bytes(path.read_bytes()[: archive.getmembers()[12].offset])
    data = streamed(samples([f"{prefix}{path}"]))
    for attempt in (lambda: trainer.unlearn(data), lambda: fitted(Retrain(), None, data)):
        with pytest.raises(UnlearningError, match=f"{path} is truncated"):
            attempt()


def test_a_compressed_shard_need_not_be_named_so():
    path = Path(write_shards([8], suffix=".tar.gz")[0]).rename("compressed.tar")
    fitted(Retrain(), Noting(), streamed(samples([str(path)])), max_epochs=1)
    assert rows_seen() == {*range(8)}


def test_workers_serve_a_list_once():
    fitted(Retrain(), Noting(), streamed(list(Rows(range(20))), "name", num_workers=2), max_epochs=1)
    assert steps() == [[*range(8)], [*range(8, 16)], [*range(16, 20)]]


def noisy(**options):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, steps=9, **options)


@pytest.mark.parametrize("method", [Retrain, noisy])
def test_a_batch_sampler_leaves_batch_norm_no_batch_of_one_row(method):
    people = People(range(8))
    data = DataLoader(people, batch_sampler=[[row, row + 1] for row in range(0, 8, 2)])
    trainer, model = fitted(method(), Net(norm=True), data, max_epochs=1)
    people.read.clear()
    trainer.unlearn([3]).verify(model)
    assert set(people.read) == {*range(8)} - {3}


def test_fewer_weighted_draws_than_a_batch_are_not_dropped():
    data = DataLoader(People(range(18)), 8, sampler=WeightedRandomSampler([1.0] * 18, 5))
    assert fitted(Retrain(), Net(norm=True), data)[0].unlearn([3]).num_retained == 17


def test_a_rank_with_nothing_left_for_the_noisy_steps_ends_the_other(monkeypatch):
    def reporting(request, serve=Request.serve):
        try:
            serve(request)
        except UnlearningError as error:
            Path(f"error-{request.trainer.global_rank}").write_text(str(error))
            torch.distributed.barrier()  # both have raised by themselves
            raise

    data = streamed(samples(write_shards((8, 4))), "user")
    _, model = fitted(Retrain(dirpath="lineage"), None, data, max_epochs=1)
    monkeypatch.setattr(Request, "serve", reporting)
    trainer = trainer_for(noisy(dirpath="lineage"), strategy="ddp_fork", devices=2)
    with pytest.raises(UnlearningError, match="gave no batch"):
        trainer.unlearn(["u2"], model=model, train_dataloaders=data)
    assert Path("error-0").read_text().startswith("On rank 1")
