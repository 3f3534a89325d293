"""Ranks take whole shards, and their number leaves no trace in the result."""

import os
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torchmetrics.classification import MulticlassAccuracy

from lightning_unlearn import ShardedModule
from tests.methods.sharded.common import Member, bits, fit, loader, placed, trainer, without
from tests.support import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


class Chatty(Member):
    """Does all that would wait for other ranks."""

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(2)

    def prepare_data(self):
        pass

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True, on_step=False)
        self.log("process", float(os.getpid()), on_epoch=True, on_step=False, sync_dist=True)
        return super().training_step(batch, batch_idx)


class Data(L.LightningDataModule):
    def __init__(self, gone=()):
        super().__init__()
        self.gone = gone

    def prepare_data(self):
        pass

    def train_dataloader(self):
        return loader(without(self.gone))

    def val_dataloader(self):
        return loader(["v1", "v2", "v3", "v4"], shuffle=False)


def ranks(count, **options):
    return {"strategy": DDPStrategy(start_method="fork", **options), "devices": count}


def test_the_number_of_ranks_does_not_change_the_bits(tmp_path):
    model, logger = ShardedModule(Chatty, 2), CSVLogger(tmp_path, version=0)
    trainer(tmp_path / "a", logger=logger, **ranks(2)).fit(model, Data())
    alone = fit(tmp_path / "b", Data(), Chatty)[0]
    saved = model.state_dict()  # a fork hands back no more than this
    assert [bits(model)[name] for name in saved] == [bits(alone)[name] for name in saved]

    header, *rows = (
        line.split(",") for line in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split()
    )
    processes = [{row[header.index(f"shard_{shard}/process")] for row in rows} - {""} for shard in (0, 1)]
    assert processes[0] and processes[1] and processes[0].isdisjoint(processes[1])

    gone = placed(0, 1)[:1] + placed(1, 2)[:1]
    trainer(tmp_path / "a", **ranks(3)).unlearn(gone, model=model, datamodule=Data()).verify(model)
    assert bits(model) == bits(fit(tmp_path / "c", Data(gone), Chatty)[0])


@pytest.mark.slow
def test_nor_do_the_threads_that_lightning_deals_out_to_the_ranks():
    python(Path(__file__).with_name("threads_script.py"))


def test_an_idle_rank_outwaits_the_strategys_timeout(tmp_path, monkeypatch):
    model, _ = fit(tmp_path)
    monkeypatch.setattr(Member, "on_train_start", lambda self: time.sleep(5))
    impatient = trainer(tmp_path, **ranks(2, timeout=timedelta(seconds=4)))
    impatient.unlearn(placed(1, 2)[:1], model=model, train_dataloaders=loader()).verify(model)


def test_a_failure_on_one_rank_ends_all_of_them(tmp_path, monkeypatch):
    model, _ = fit(tmp_path)
    before = bits(model)
    monkeypatch.setattr(Member, "on_train_end", lambda self: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        trainer(tmp_path, **ranks(2)).unlearn(["p0"], model=model, train_dataloaders=loader())
    assert bits(model) == before
