"""A feature's record among requests that forget rows, in other processes, and on several ranks."""

import json
import os
import signal
from functools import partial

import pytest
from torch.utils.data import Subset

from lightning_unlearn import SISA, Certificate, Ferrari, Retrain, ShardedModule, UnlearningError
from lightning_unlearn.cli import main
from lightning_unlearn.records.ledger import Ledger
from tests.methods.ferrari.common import LEAK, QUICK, batches, trained
from tests.support import Net, People, fitted, in_child, loader, same_bits, state_of, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:The sensitivity on held-out rows")


def remove(model, data, ids="names", **arguments):
    return trainer_for(Ferrari(mask=LEAK, ids=ids, **QUICK)).unlearn(data, model=model, **arguments)


def history(capsys, *options):
    assert main(["history", "checkpoints/unlearning/0", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_after_a_row_certificate(capsys):
    trainer, model = fitted(Retrain(ids="names"))
    certificate = trainer.unlearn(["p1", "p2"])
    record = remove(model, loader(People(range(20), erased={1, 2})))  # reading either row is an error
    assert (record.kind, record.previous, record.num_forgotten) == ("empirical", certificate.digest, 2)
    assert "does not extend them" in record.reference and not record.assumptions
    assert "none forgotten by this request; 2 under earlier certificates" in str(record)
    assert history(capsys, "--id", "p1")["receipt"]["certificate"]["kind"] == "exact"
    assert history(capsys, "--id", "p3")["receipt"]["status"] == "retained"
    with pytest.raises(UnlearningError, match="says nothing about rows"):
        trainer.unlearn(["p1"])
    with pytest.raises(UnlearningError, match="Every row of this data has been forgotten"):
        remove(model, loader(People([1, 2])))
    last = trainer.unlearn(["p3"])
    assert (last.kind, last.previous, last.num_forgotten) == ("exact", record.digest, 3)
    assert history(capsys)["chain_intact"]


def test_rows_that_cannot_be_matched_are_the_users_word():
    trainer, model = fitted(Retrain(ids="names"))
    trainer.unlearn(["p1"])
    with pytest.warns(UserWarning, match="cannot be left out"):
        record = remove(model, loader(), ids=None)
    assert record.assumptions == ("The data given with this request holds no forgotten row.",)


def test_positions_are_matched_through_subsets():
    data = People()
    trainer, model = fitted(Retrain(), data=loader(data))
    trainer.unlearn([1])
    data.erased.add(1)
    assert not remove(model, Subset(data, range(20)), ids=None, train_dataloaders=loader(data)).assumptions


def test_rows_that_only_ferrari_trained_on_can_be_forgotten(capsys):
    trainer, model = fitted(Retrain(ids="names"))
    assert remove(model, loader(People(range(100, 110)))).num_retained == 58
    assert history(capsys, "--id", "p100")["receipt"]["status"] == "retained"
    assert trainer.unlearn([f"p{number}" for number in range(100, 110)]).num_forgotten == 10


def test_it_does_not_launder_a_model_from_before_a_row_request():
    trainer, model = fitted(Retrain(ids="names"))
    trainer.save_checkpoint("old.ckpt")
    old = state_of(model)
    trainer.unlearn(["p1"])
    remove(model, loader())
    with pytest.raises(UnlearningError, match="still carries them"):
        remove(Net(), loader(), ckpt_path="old.ckpt")
    model.load_state_dict(old)
    with pytest.raises(UnlearningError, match="still carries them"):
        remove(model, loader())


def test_it_does_not_finish_a_pending_row_request(monkeypatch):
    trainer, model = fitted(Retrain(ids="names"))
    with monkeypatch.context() as patch, pytest.raises(UnlearningError, match="request failed"):
        patch.setattr(Retrain, "forget", None)
        trainer.unlearn(["p1"])
    with pytest.raises(UnlearningError, match="not finished"):
        remove(model, loader())
    assert trainer.unlearn([]).num_forgotten == 1


def test_another_try_from_the_original_checkpoint_says_so():
    trainer, _, data = trained(**QUICK)
    trainer.save_checkpoint("original.ckpt")
    first = trainer.unlearn(data)
    second = trainer.unlearn(data, ckpt_path="original.ckpt")
    assert second.model_digest == first.model_digest and first.leftovers == ("../../../original.ckpt",)
    assert "from before record 1" in second.assumptions[0]


def test_a_prepared_method_cannot_answer_for_the_changed_weights():
    trainer, model = fitted(SISA(ids="names"), ShardedModule(Net, 2))
    with pytest.warns(UserWarning, match="SISA's stored state"):
        remove(model, loader())
    with pytest.raises(UnlearningError, match="last unlearned with Ferrari"):
        trainer.unlearn(["p1"])


def test_adoption_takes_the_manifest_for_later_row_requests():
    model = Net()
    method = Ferrari(mask=LEAK, ids="names", dirpath="lineage", min_agreement=None, **QUICK)
    trainer_for(method).unlearn(People(range(10)), model=model, train_dataloaders=loader())
    certificate = trainer_for(Retrain(ids="names")).unlearn(["p40"], model=model, train_dataloaders=loader())
    assert (certificate.num_forgotten, certificate.num_retained) == (1, 47)


def test_a_new_process_goes_on_after_a_kill():
    def request(killed):
        if killed:
            Ledger.commit = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        remove(Net.load_from_checkpoint("model.ckpt"), batches(), ids=None).save("record.json")

    assert in_child(lambda: trained()[0].save_checkpoint("model.ckpt")) == 0
    assert in_child(request, True) == -signal.SIGKILL
    assert in_child(request, False) == 0
    record = Certificate.load("record.json")
    record.verify("checkpoints/unlearning/0/clean-0001.ckpt")
    assert record.previous is None and not record.assumptions


class Uneven(Net):
    uneven = None

    def setup(self, stage):
        if self.uneven and self.global_rank:
            self.uneven(self.trainer.callbacks[0])


def test_two_ranks_give_the_model_of_one_and_fail_together():
    def unlearn(model, folder, flags=None, **settings):
        method = Ferrari(mask=LEAK, dirpath=folder, **QUICK | settings)
        return trainer_for(method, **flags or {}).unlearn(batches(), model=model)

    weights, (alone, shared) = trained(Net(norm=True))[1].state_dict(), (Uneven(norm=True) for _ in range(2))
    alone.load_state_dict(weights)
    shared.load_state_dict(weights)
    on_two = partial(unlearn, shared, "two", {"strategy": "ddp_fork", "devices": 2})
    with pytest.raises(UnlearningError, match="collapsed"):
        on_two(lr=1e30)
    shared.uneven = lambda method: setattr(method.reader, "mask", ~LEAK)
    with pytest.raises(UnlearningError, match="different masks"):
        on_two()
    shared.uneven = None
    assert on_two().parameters == unlearn(alone, "one").parameters and same_bits(shared, alone)
