"""The promises that hold for a method which forgets no rows."""

import shutil

import pytest

from lightning_unlearn import Certificate, Ferrari, Retrain, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from tests.support import Net, People, files_in, fitted, loader, same_bits, state_of, trainer_for


def ferrari(**options):
    return Ferrari(mask=[0, 0, 0, 0, 0, 1], max_steps=12, target=0.9, ids="names", **options)


def test_two_requests_make_a_chain_that_a_moved_folder_and_retrain_go_on_from():
    trainer, model = fitted(method := ferrari(dirpath="lineage"))
    first = trainer.unlearn(loader(), request_id="T-1")
    first.verify(model)
    assert Certificate.load("lineage/certificates/0001.json") == first
    shutil.move("lineage", "elsewhere")

    later, model = ferrari(), Net()
    second = trainer_for(later).unlearn(loader(), model=model, ckpt_path=f"elsewhere/{method.checkpoint_path.name}")
    second.verify(later.checkpoint_path)
    third = trainer_for(Retrain(ids="names")).unlearn(["p4"], model=model, train_dataloaders=loader(People(erased={4})))
    assert (first.request_id, second.previous, third.previous) == ("T-1", first.digest, second.digest)
    assert [record.num_forgotten for record in (first, second, third)] == [0, 0, 1]


def test_a_refusal_or_a_failure_changes_nothing(monkeypatch):
    trainer, model = fitted(ferrari(dirpath="lineage"))
    weights, files = state_of(model), files_in("lineage")
    with pytest.raises(UnlearningError):
        trainer.unlearn(["p1"])
    assert files_in("lineage") == files
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "commit", lambda *args, **kwargs: 1 / 0)
        with pytest.raises(UnlearningError, match="ZeroDivisionError"):
            trainer.unlearn(loader())
    assert same_bits(model, weights)
    assert trainer.unlearn(loader()).previous is None


def test_two_forked_ranks():
    trainer, model = fitted(method := ferrari(), strategy="ddp_fork", devices=2)
    record = trainer.unlearn(loader())
    record.verify(model)
    record.verify(method.checkpoint_path)
