"""A `Stream` under the methods that train: what is recorded, what is dropped, and what is refused."""

import itertools
import multiprocessing
import tarfile
from pathlib import Path

import datasets
import lightning as L
import numpy as np
import pytest
import torch
import webdataset as wds
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_unlearn import SISA, MergedShards, NoisyFinetune, PrivateTraining, Retrain, ShardedModule, Stream
from lightning_unlearn.data import tally
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.idsets import NO_IDS
from lightning_unlearn.records.ledger import Ledger
from tests.streams import Noting, Rows, SizedRows, rows_seen, samples, steps, streamed, triples, write_shards
from tests.support import Net, People, fitted, loader, same_bits, trainer_for

EVERYONE = set(range(48))
pytestmark = pytest.mark.filterwarnings("error:UNLEARNING WOULD BE REFUSED")


def noisy(**options):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, steps=9, **options)


def trained(folder="lineage"):
    history = Ledger(Path(folder)).history()
    return dict(zip(history.trained.astype(str).tolist(), history.counts.tolist(), strict=True))


def no_certificate(folder="lineage"):
    return not any(Path(folder).glob("certificates/*")) and not any(Path(folder).glob("clean-*"))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_step_gets_the_batches_of_the_bare_pipeline(workers):
    pipeline = samples(write_shards())
    trainer_for().fit(Noting(), DataLoader(pipeline, 8, num_workers=workers, collate_fn=triples))
    bare = steps()
    fitted(Retrain(dirpath="lineage"), Noting(), streamed(pipeline, num_workers=workers))
    assert steps() == bare and trained() == {f"p{n}": 1 for n in EVERYONE}


@pytest.mark.parametrize("method", [Retrain, noisy])
def test_a_forgotten_id_is_never_trained_on_again(method):
    others = set(multiprocessing.active_children())
    data = streamed(samples(write_shards()).shuffle(10), num_workers=2, persistent_workers=True)
    trainer, model = fitted(method(), Noting(), data, max_epochs=1)
    steps()
    for ids, gone in [(["p3", "p30"], {3, 30}), (["p47"], {3, 30, 47})]:
        certificate = trainer.unlearn(ids)
        certificate.verify(model)
        assert rows_seen() == EVERYONE - gone
        assert (certificate.num_forgotten, certificate.num_retained) == (len(gone), 48 - len(gone))
        assert any("still hold the forgotten rows" in sentence for sentence in certificate.assumptions)
    later, _ = fitted(method(), model, data, max_epochs=1)
    assert rows_seen() == EVERYONE - gone
    later.certify().verify(model)
    assert set(multiprocessing.active_children()) <= others
    assert len(list(data.dataset)) == 48  # outside a run, nothing is dropped


def test_a_request_leaves_batch_norm_no_batch_of_one_row():
    trainer, _ = fitted(Retrain(), Noting(norm=True), streamed(Rows(range(18)), "name"), max_epochs=1)
    steps()
    trainer.unlearn(["p0"])
    assert steps() == [[*range(1, 9)], [*range(9, 17)]]


class Cycled(Noting):
    """Its schedule rests on the length of an epoch."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@pytest.mark.parametrize(("kind", "module"), [(Rows, Noting), (SizedRows, Cycled)])
def test_retraining_has_the_bits_of_a_fit_without_the_rows(kind, module):
    def fit(numbers):
        L.seed_everything(0, verbose=False)
        return fitted(Retrain(), module(), streamed(kind(numbers), "user"))

    trainer, model = fit(range(48))
    certificate = trainer.unlearn(["u1", "u7"])
    assert (certificate.num_forgotten, certificate.num_retained) == (8, 40)
    assert same_bits(model, fit([n for n in range(48) if n // 4 not in (1, 7)])[1])


def test_a_forgotten_key_is_dropped_before_the_pipeline_shuffles_or_decodes_it():
    def fit(paths):
        L.seed_everything(0, verbose=False)
        pipeline = samples(paths).select(lambda row: not decoded.append(row["n"])).shuffle(10, seed=1)
        return fitted(Retrain(), None, streamed(pipeline), max_epochs=1)

    decoded = []
    trainer, model = fit(write_shards())
    decoded.clear()
    trainer.unlearn(["p2", "p33"])
    assert set(decoded) == EVERYONE - {2, 33}
    assert same_bits(model, fit(write_shards(without=[2, 33], folder="fewer"))[1])


def test_a_streaming_hugging_face_data_set(monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    table = datasets.Dataset.from_list([row | {"x": row["x"].tolist()} for row in Rows()])
    for number in range(3):
        table.shard(3, number).to_parquet(f"part-{number}.parquet")
    stream = datasets.IterableDataset.from_parquet([f"part-{number}.parquet" for number in range(3)])

    class Epochs(Noting):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + 1)

    data = streamed(stream.shuffle(0, buffer_size=8).with_format("torch"), "user", num_workers=2)
    trainer, _ = fitted(Retrain(), Epochs(), data)
    assert rows_seen() == EVERYONE and data.dataset.epoch == 2
    assert trainer.unlearn(["u2"]).num_forgotten == 4
    assert rows_seen() == EVERYONE - {8, 9, 10, 11}


def test_steps_after_the_stream_may_drop_the_id_and_make_the_batches():
    def pipeline():
        stream = Stream(samples(write_shards()), "__key__")
        return wds.DataPipeline(stream, wds.shuffle(5), wds.to_tuple("x", "y", "n"), wds.batched(8))

    for data in DataLoader(pipeline(), None), wds.WebLoader(pipeline(), None, num_workers=2).unbatched().batched(6):
        if isinstance(data, wds.WebLoader):
            data = data.map(torch.utils.data.default_convert)
        trainer, _ = fitted(Retrain(), Noting(), data, max_epochs=1)
        steps()
        assert trainer.unlearn(["p5"]).num_retained == 47 and rows_seen() == EVERYONE - {5}


def test_a_worker_init_fn_finds_the_users_data_set():
    def share(number):
        get_worker_info().dataset.numbers = range(number, 48, 2)

    fitted(Retrain(dirpath="lineage"), data=streamed(Rows(), "name", num_workers=2, worker_init_fn=share), max_epochs=1)
    assert trained() == {f"p{n}": 1 for n in EVERYONE}


@pytest.mark.parametrize("limit", [{"max_epochs": -1, "max_steps": 3}, {"max_epochs": 1, "limit_train_batches": 3}])
def test_an_endless_stream_records_what_training_met_and_then_what_the_request_did(limit):
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(Rows())

    trainer, _ = fitted(Retrain(dirpath="lineage"), Noting(), streamed(Endless(), "n"), **limit)
    assert set(map(int, trained())) == rows_seen() == set(range(24))
    with pytest.raises(UnlearningError, match="never trained on"):
        trainer.unlearn([24])
    trainer.unlearn([0])
    assert set(map(int, trained())) - {0} == rows_seen() == set(range(1, 25))
    assert trainer.unlearn([24]).num_forgotten == 2


@pytest.mark.parametrize("kind", [Rows, SizedRows])
def test_a_stream_that_samples_its_rows_is_not_held_to_all_of_them(kind):
    class Drifting(kind):
        def __iter__(self):
            self.numbers = next(windows)
            return super().__iter__()

    windows = itertools.cycle([range(24), range(24, 48)])
    trainer, _ = fitted(Retrain(), None, streamed(Drifting(range(24)), lambda row: row["n"]))
    assert trainer.unlearn([1]).num_retained == 47


def test_resampled_shards_count_each_key_once():
    pipeline = samples(write_shards((9, 5)), resampled=True).with_epoch(70)
    trainer, _ = fitted(Retrain(dirpath="lineage"), data=streamed(pipeline, batch_size=35), max_epochs=1)
    assert set(trained().values()) == {1} and trainer.unlearn([next(iter(trained()))]).num_forgotten == 1


def test_the_ids_are_in_the_ledger_before_a_checkpoint_is_on_disk():
    class Watching(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            found.append(len(trained()))

    found, saver = [], Watching("saved", every_n_train_steps=2, save_top_k=-1)
    fitted(Retrain(dirpath="lineage"), None, streamed(Rows(), "name"), saver, max_epochs=1)
    assert found == [16, 32, 48]


def test_validation_and_the_forget_set_may_be_streams():
    class Validating(Net):
        def validation_step(self, batch, batch_idx):
            validated.update(batch[2].tolist())

    validated, trainer = set(), trainer_for(Retrain(), max_epochs=1)
    trainer.fit(Validating(), streamed(Rows(), "user"), streamed(Rows(range(40, 60)), "user"))
    validated.clear()
    certificate = trainer.unlearn(streamed(Rows([41]), "user"))
    assert certificate.num_forgotten == 4 and validated == set(range(44, 60))
    assert not any("validation" in sentence for sentence in certificate.assumptions)


def test_a_lineage_of_named_rows_goes_on_as_a_stream_and_one_of_positions_does_not():
    trainer, _ = fitted(Retrain(ids="names"))
    assert trainer.unlearn(["p1"], train_dataloaders=streamed(Rows(), "name")).num_retained == 47
    with pytest.raises(UnlearningError, match="known by their positions"):
        fitted(Retrain(), None, loader(People()))[0].unlearn([1], retain=streamed(Rows(), "n"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (streamed(Rows(), "user"), "has `id='user'`, and had `id='name'`"),
        (streamed(Rows(), lambda row: row["n"]), "'1' was forgotten as 'p1'"),
        (streamed(Rows(range(50, 98)), lambda row: row["n"]), "none that `fit` recorded"),
        (streamed(Rows(range(40)), "name"), "lacks retained rows that `fit` trained on: 'p40'"),
    ],
)
def test_a_request_on_another_stream_is_refused(data, message):
    trainer, _ = fitted(Retrain(dirpath="lineage"), None, streamed(Rows(), "name"), max_epochs=1)
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn(["p1"], train_dataloaders=data)
    assert no_certificate() and len(trained()) == 48
    assert trainer.unlearn(["p1"], retain=streamed(Rows(range(40)), "name")).num_retained == 39


@pytest.mark.parametrize(
    ("method", "model"),
    [
        (SISA(), lambda: ShardedModule(Net, shards=2)),
        (MergedShards(shards=2), Net),
        (PrivateTraining(epsilon=1.0, delta=1e-5), Net),
    ],
)
def test_other_methods_refuse_at_fit(method, model):
    with pytest.raises(UnlearningError, match=f"{method.name} picks .* cannot train on a stream"):
        fitted(method, model(), streamed(Rows(), "name"))


class Spoilt(Rows):
    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def __iter__(self):
        return (self.spoil(row) if row["n"] == 17 else row for row in super().__iter__())


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (Spoilt(lambda row: {"x": row["x"]}), "Sample 17, after the id 'p16', has no id .* the keys 'x'"),
        (Spoilt(lambda row: (row["x"], row["y"])), "Sample 17.* It is a tuple"),
        *((Spoilt(lambda row, bad=bad: row | {"name": bad}), "Sample 17") for bad in (None, "", 1.5, ["a", "b"])),
        (Rows([]), "yields nothing"),
        (iter(Rows()), "yields nothing.* only once"),
    ],
)
def test_bad_samples_are_named(stream, message):
    with pytest.raises(UnlearningError, match=message):
        fitted(Retrain(), None, streamed(stream, "name"))


@pytest.mark.parametrize("cut", ["data", "header", "between", "gzip"])
def test_a_truncated_shard_is_named(cut):
    paths = write_shards(suffix=".tar.gz" if cut == "gzip" else ".tar")
    data, shard = streamed(samples(paths)), Path(paths[2])
    trainer, _ = fitted(Retrain(dirpath="lineage"), None, data, max_epochs=1)
    with tarfile.open(shard) as archive:
        member = archive.getmembers()[12]
    whole = shard.read_bytes()
    ends = {"data": member.offset_data + 1, "header": member.offset + 9, "between": member.offset, "gzip": -30}
    shard.write_bytes(whole[: ends[cut]])
    for attempt in (lambda: trainer.unlearn(["p1"]), lambda: fitted(Retrain(), None, data)):
        with pytest.raises(UnlearningError, match=f"{paths[2]} is truncated"):
            attempt()
    assert no_certificate()
    shard.write_bytes(whole)
    assert trainer.unlearn(["p1"]).num_retained == 47


def test_a_shard_from_a_pipe_that_ends_early_is_named():
    (path,) = write_shards([20])
    with pytest.raises(UnlearningError, match=f"(?s)The stream failed after the id 'p0'.*{path}"):
        fitted(Retrain(), None, streamed(samples([f"pipe:head -c 11800 {path}"]), num_workers=1))


def test_a_sample_that_bypasses_the_stream_is_refused():
    with pytest.raises(UnlearningError, match="has come through no Stream"):
        fitted(Retrain(), None, DataLoader(Rows() + Stream(Rows(), "name"), 8))


def on_two_ranks(method, **flags):
    return trainer_for(method, strategy="ddp_fork", devices=2, **flags)


def test_two_ranks_with_uneven_shards():
    class Looking(Noting):
        def on_train_start(self):
            if self.global_rank == 0:
                next(iter(self.trainer.train_dataloader))

    data, model = streamed(samples(write_shards((20, 3, 21, 4))), num_workers=1), Looking()
    trainer = on_two_ranks(noisy(dirpath="lineage"), max_epochs=1)
    trainer.fit(model, data)
    first, second = steps(0), steps(1)
    assert len(first) == len(second) == 6 and second == [[20, 21, 22, 44, 45, 46, 47]] * 6
    assert trained() == {f"p{n}": 1 for n in EVERYONE}
    certificate = trainer.unlearn(["p0", "p45"], train_dataloaders=data)
    certificate.verify(model)
    assert certificate.num_retained == 46 and rows_seen(2) == EVERYONE - {0, 45}


def test_the_noisy_steps_of_every_rank_enter_the_ledger():
    _, model = fitted(Retrain(dirpath="lineage"), Noting(), streamed(Rows(range(4)), "name"), max_epochs=1)
    data = streamed(samples(write_shards((20, 12))), lambda row: row["__key__"])
    on_two_ranks(noisy(dirpath="lineage", recovery_epochs=0)).unlearn(["p0"], model=model, retain=data)
    assert set(trained()) == {f"p{n}" for n in rows_seen(2)} and len(trained()) == 32


def test_a_rank_that_fails_or_has_no_shard_ends_the_other(monkeypatch):
    def reporting(trainer, run=L.Trainer._run_stage):
        try:
            run(trainer)
        except UnlearningError as error:
            Path(f"error-{trainer.global_rank}").write_text(str(error))
            torch.distributed.barrier()  # both have raised by themselves
            raise

    monkeypatch.setattr(L.Trainer, "_run_stage", reporting)
    paths = write_shards((20, 12))
    nameless = streamed(samples(paths), lambda row: None if row["n"] == 30 else row["n"])
    for data, message in (nameless, "'p30' of shards/1.tar"), (streamed(samples(paths[:1])), "nothing on rank 1"):
        with pytest.raises(Exception, match=message):
            on_two_ranks(Retrain()).fit(Net(), data)
        assert all(message in Path(f"error-{rank}").read_text() for rank in (0, 1))


def test_the_tally_agrees_with_counting_by_hand(monkeypatch):
    monkeypatch.setattr(tally, "_LEAST", 20)
    random, counter, most = np.random.default_rng(0), tally.Tally(NO_IDS, np.empty(0, np.int64)), {}
    for top, whole in (9, True), (300, True), (5000, False), (300, True):
        names = random.integers(top, size=400).astype(str)
        counter.begin_pass()
        for batch in names.reshape(-1, 8):
            counter.add(np.array(batch.tolist(), "S"))
        counter.count_pass() if whole else counter.settle()
        for name, count in zip(*np.unique(names, return_counts=True), strict=True):
            most[name] = max(most.get(name, 1), count if whole else 1)
    assert [*zip(counter.ids.astype(str), counter.counts, strict=True)] == sorted(most.items())
