import copy
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import Subset

from lightning_unlearn import Certificate, Retrain, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from tests.contract.cases import every_method
from tests.support import People, files_in, fitted, loader, same_bits, state_of, trainer_for


def start(case, data=None, *callbacks, **options):
    method = case.method(**{"dirpath": "lineage", "ids": "names"} | options)
    return method, *fitted(method, case.model(), loader(data), *callbacks, **case.flags)


@every_method
def test_two_requests_make_a_chain_and_read_no_forgotten_row(case):
    people = People()
    method, trainer, model = start(case, people)
    people.erased |= {1, 2}
    first = trainer.unlearn(loader(Subset(people, [1, 2])), request_id="T-1")
    first.verify(model)
    people.erased |= {7}
    second = trainer.unlearn(["p2", "p7"])

    assert (first.kind, first.request_id, first.num_forgotten, first.num_retained) == (case.kind, "T-1", 2, 46)
    assert (second.previous, second.request_id, second.num_forgotten, second.num_retained) == (
        first.digest,
        None,
        3,
        45,
    )
    assert "p7" not in second.to_json()
    assert Certificate.load("lineage/certificates/0002.json") == second
    second.verify(model)
    second.verify(method.checkpoint_path)
    assert method.cost["seconds"] > 0 and method.cost["training_seconds"] > 0
    assert trainer.unlearn(["p1"]) == second
    for path in method.dirpath.rglob("*"):
        if path.suffix in (".pt", ".ckpt"):
            assert "format_version" in torch.load(path, weights_only=True)
    with torch.no_grad():
        next(parameter for parameter in model.parameters() if parameter.requires_grad).view(-1)[0] += 1e-3
    with pytest.raises(UnlearningError, match="digest differs"):
        second.verify(model)


@every_method
def test_bad_requests_change_nothing(case):
    _, trainer, model = start(case)
    weights, files = state_of(model), files_in("lineage")
    for forget, message in [
        ([], "empty"),
        (["p1", "q9"], "never trained on 1 of these 2"),
        (People().names, "no rows"),
    ]:
        with pytest.raises(UnlearningError, match=message):
            trainer.unlearn(forget)
    assert same_bits(model, weights) and files_in("lineage") == files


@every_method
def test_a_failure_restores_the_model_and_the_next_call_finishes(case, monkeypatch):
    _, trainer, model = start(case)
    weights = state_of(model)
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "commit", lambda *args, **kwargs: 1 / 0)
        with pytest.raises(UnlearningError, match="ZeroDivisionError"):
            trainer.unlearn(["p3"], request_id="T-1")
    assert same_bits(model, weights)
    with pytest.raises(UnlearningError, match="recorded but not finished"):
        fitted(case.method(dirpath="lineage", ids="names"), copy.deepcopy(model), **case.flags)

    certificate = trainer.unlearn([])
    certificate.verify(model)
    assert (certificate.num_forgotten, certificate.request_id, certificate.previous) == (1, "T-1", None)


@every_method
def test_a_moved_folder_and_rebuilt_data_go_on_from_a_checkpoint(case):
    method, trainer, _ = start(case, None, ModelCheckpoint("lineage/mine", "old"))
    first = trainer.unlearn(["p0"])
    assert "mine/old.ckpt" in first.leftovers
    shutil.move("lineage", "elsewhere")

    later, model = case.method(ids="names", purge_checkpoints=True), case.model()
    second = trainer_for(later, **case.flags).unlearn(
        ["p5"],
        model=model,
        ckpt_path=f"elsewhere/{method.checkpoint_path.name}",
        train_dataloaders=loader(People(set(range(48)) - {0, 5})),
    )
    second.verify(model)
    assert (second.previous, second.num_forgotten, second.num_retained) == (first.digest, 2, 46)
    assert [path.name for path in later.dirpath.rglob("*.ckpt")] == ["clean-0002.ckpt"]
    assert "mine/old.ckpt" not in second.leftovers


@every_method
def test_an_older_model_gets_the_clean_weights_and_is_not_trained_on(case):
    _, trainer, model = start(case, None, ModelCheckpoint("mine", "old"))
    certificate = trainer.unlearn(["p0"])

    again = trainer_for(case.method(dirpath="lineage", ids="names"), **case.flags)
    with pytest.raises(UnlearningError, match="from before a recorded request"):
        again.fit(case.model(), loader(), ckpt_path="mine/old.ckpt")
    older = case.model()
    assert again.unlearn(["p0"], model=older, ckpt_path="mine/old.ckpt") == certificate
    assert same_bits(older, model)


@every_method
def test_a_later_fit_leaves_forgotten_rows_out_and_may_bring_new_ones(case):
    method, trainer, model = start(case)
    trainer.unlearn(["p0", "p60"], missing="ignore")
    people = People(range(64), erased={0, 60})
    later = trainer_for(case.method(ids="names"), **case.flags)
    if not method.accepts_new_rows:
        with pytest.raises(UnlearningError, match="has new ones"):
            later.fit(model, loader(people))
        return
    later.fit(model, loader(people))
    assert Ledger(method.dirpath).issued()[0].superseded
    people.erased.add(50)
    certificate = later.unlearn(["p50"])
    certificate.verify(model)
    assert (certificate.num_forgotten, certificate.num_retained) == (2, 61)


@every_method
def test_retrain_takes_over(case):
    _, _, model = start(case)
    frozen = any(not parameter.requires_grad for parameter in model.parameters())
    retrain = Retrain(ids="names", anchor=case.model, public="frozen" if frozen else ())
    certificate = trainer_for(retrain).unlearn(["p4"], model=model, train_dataloaders=loader(People(erased={4})))
    certificate.verify(model)
    assert certificate.kind == "exact" and not (retrain.dirpath / "state").exists()


@every_method
def test_two_forked_ranks(case):
    method = case.method(ids="names")
    trainer, model = fitted(method, case.model(), strategy="ddp_fork", devices=2, **case.flags)
    first = trainer.unlearn(["p1"], train_dataloaders=loader(People(erased={1})))
    second = trainer.unlearn(["p2", "p3"])
    second.verify(model)
    second.verify(method.checkpoint_path)
    assert (second.previous, second.num_forgotten) == (first.digest, 3)
