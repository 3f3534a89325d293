"""MergedShards refuses a start that is known to have seen the rows, since no request could take them out."""

from pathlib import Path

import pytest

from lightning_unlearn import MergedShards, Retrain, UnlearningError
from tests.support import Net, People, loader, trainer_for


def merge(model, **options):
    trainer = trainer_for(MergedShards(shards=2, slices=1, ids="names", dirpath="lineage"), max_epochs=1)
    trainer.fit(model, loader(), **options)
    return trainer


@pytest.mark.parametrize("way", ["plain fit", "resume", "another lineage"])
def test_a_trained_start_is_refused_each_time(way):
    earlier = trainer_for(*[Retrain(dirpath="other")] * (way == "another lineage"), max_epochs=1)
    earlier.fit(model := Net(), loader())
    earlier.save_checkpoint("earlier.ckpt")
    model = model if way == "plain fit" else Net.load_from_checkpoint("earlier.ckpt")
    for _ in range(2):
        with pytest.raises(UnlearningError, match="trained already"):
            merge(model, ckpt_path="earlier.ckpt" if way == "resume" else None)
    assert not Path("lineage/ledger.sqlite").exists()


def test_pretraining_on_other_rows_is_a_start():
    trainer_for(max_epochs=1).fit(model := Net(), loader(People(range(100, 148))))
    merge(model).unlearn(["p1"]).verify(model)
