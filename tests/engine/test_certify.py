"""`trainer.certify`: which weights get a certificate after a later fit, and which never do."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from torch.utils.data import DataLoader

import lightning_unlearn as lu
from lightning_unlearn import Certificate, UnlearningError
from lightning_unlearn.records.chain import inspect
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.records.lineage import Lineage
from tests.contract.cases import CASES, every_method
from tests.fixtures.released import FOLDERS, stored
from tests.support import FEATURES, Net, People, files_in, fitted, loader, same_bits, state_of, trainer_for

UNKNOWN = "does not know these weights to descend"


def retrain():
    return lu.Retrain(dirpath="lineage", ids="names")


def train_on(model, *callbacks, data=None, ckpt_path=None, **flags):
    trainer = trainer_for(retrain(), *callbacks, **{"max_epochs": 1} | flags)
    trainer.fit(model, loader(People(erased={1})) if data is None else data, ckpt_path=ckpt_path)
    return trainer


@pytest.fixture
def cleaned():
    """A model that has forgotten p1, its certificate, and its weights from before."""
    trainer, model = fitted(retrain(), None, None, ModelCheckpoint("mine", "old"), max_epochs=1)
    old = copy.deepcopy(model.state_dict())
    return model, trainer.unlearn(["p1"]), old


@every_method
def test_a_later_fit_is_certified_and_the_chain_goes_on(case):
    def method():
        return case.method(dirpath="lineage", ids="names")

    trainer, model = fitted(method(), case.model(), **case.flags)
    with pytest.raises(UnlearningError, match="nothing to certify"):
        trainer.certify()
    deletion = trainer.unlearn(["p1"], request_id="W-1")
    assert trainer.certify() == deletion
    rows = 56 if method().accepts_new_rows else 48
    later, _ = fitted(method(), model, loader(People(range(rows), erased={1})), **case.flags)

    certificate = later.certify()
    certificate.verify(model)
    assert certificate.model_digest != deletion.model_digest and certificate.renews(deletion)
    assert (certificate.previous, certificate.kind, certificate.epsilon) == (
        deletion.digest,
        case.kind,
        deletion.epsilon,
    )
    assert (certificate.num_forgotten, certificate.num_retained, certificate.request_id) == (1, rows - 1, None)
    assert later.certify() == certificate == Certificate.load("lineage/certificates/0002.json")
    assert lu.verify_export(lu.export(model, certificate, "release")) == certificate

    following = later.unlearn(["p2"])
    assert following.previous == certificate.digest and not following.descends_from
    following.verify("lineage/clean-0003.ckpt")
    assert inspect(Lineage(later.callbacks[0].dirpath)).problems == []


def test_checkpoints_of_later_fits_are_certified_and_stay_usable(cleaned, recwarn):
    model, deletion, _ = cleaned
    train_on(model, ModelCheckpoint("later", "{epoch}", save_top_k=-1), max_epochs=2)
    trainer, other = trainer_for(retrain()), Net()
    early = trainer.certify(other, ckpt_path="later/epoch=0.ckpt")
    early.verify("later/epoch=0.ckpt")
    final = trainer.certify(model)
    assert (final.previous, final.descends_from) == (early.digest, deletion.digest)
    assert trainer.certify(Net(), ckpt_path="lineage/clean-0001.ckpt") == deletion
    trainer.validate(other, loader(), ckpt_path="later/epoch=1.ckpt", verbose=False)
    assert not [warning for warning in recwarn if "before a request" in str(warning.message)]

    resumed = train_on(Net(), ckpt_path="later/epoch=0.ckpt", max_epochs=3)
    assert all(entry.superseded for entry in Ledger(trainer.callbacks[0].dirpath).issued())
    assert resumed.certify().previous == final.digest


def test_old_weights_are_refused_and_nothing_changes(cleaned):
    model, _, old = cleaned
    trainer = train_on(model)
    weights, files = state_of(model), files_in("lineage")
    with pytest.raises(UnlearningError, match="from before certificate 1"):
        trainer.certify(ckpt_path="mine/old.ckpt")
    with pytest.raises(UnlearningError, match="Nothing was certified"):
        trainer.certify(ckpt_path="missing.ckpt")
    assert same_bits(model, weights) and files_in("lineage") == files
    model.load_state_dict(old)
    with pytest.raises(UnlearningError, match="from before certificate 1"):
        trainer.certify()


def test_weights_changed_by_hand_are_refused_even_after_more_training(cleaned):
    model, _, old = cleaned
    trainer = train_on(model)
    model.load_state_dict({"layers.0.weight": old["layers.0.weight"]}, strict=False)
    trainer.save_checkpoint("edited.ckpt")
    for attempt in (
        trainer.certify,
        lambda: trainer.certify(Net(), ckpt_path="edited.ckpt"),
        lambda: train_on(model).certify(),
        lambda: train_on(model).certify(),
        lambda: train_on(Net(), ckpt_path="edited.ckpt", max_epochs=2).certify(),
    ):
        with pytest.raises(UnlearningError, match=UNKNOWN):
            attempt()


def test_other_starts_and_unseen_training_are_refused(cleaned):
    model = cleaned[0]
    with pytest.warns(match="does not know this model"), pytest.raises(UnlearningError, match=UNKNOWN):
        train_on(Net()).certify()
    trainer_for().fit(model, loader())
    with pytest.raises(UnlearningError, match=UNKNOWN):
        train_on(model).certify()
    with pytest.raises(UnlearningError, match="No ledger"):
        trainer_for(lu.Retrain()).certify(Net())


@pytest.mark.parametrize(
    ("hook", "whole"),
    [("on_fit_start", False), ("on_train_start", False), ("on_train_epoch_end", True), ("on_train_end", False)],
)
def test_a_hook_that_loads_old_weights_is_refused(cleaned, hook, whole):
    model, _, old = cleaned
    loads = [old if whole else {"layers.0.weight": old["layers.0.weight"]}]
    setattr(model, hook, lambda: loads and model.load_state_dict(loads.pop(), strict=False))
    with pytest.raises(UnlearningError, match=UNKNOWN):
        train_on(model, max_epochs=2).certify()


def test_an_old_buffer_that_no_state_dict_holds_is_refused():
    class Remembering(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(FEATURES), persistent=False)

        def on_train_batch_start(self, batch, batch_idx):
            self.seen += batch[0].sum(0)

    method = lu.Retrain(dirpath="lineage", ids="names", anchor=Remembering)
    trainer, model = fitted(method, Remembering(), max_epochs=1)
    stale = Remembering()
    stale.seen.copy_(model.seen)
    deletion = trainer.unlearn(["p1"])
    assert trainer_for(retrain()).certify(Remembering(), ckpt_path="lineage/clean-0001.ckpt") == deletion
    stale.load_state_dict(model.state_dict())
    with pytest.raises(UnlearningError, match=UNKNOWN):
        train_on(stale).certify()
    train_on(Remembering(), ckpt_path="lineage/clean-0001.ckpt").certify().verify()


@pytest.mark.parametrize("way", ["state dict", "resume", "validate", "certify"])
def test_clean_weights_in_an_old_object_with_learnt_attributes_are_refused(way):
    class Banking(Net):
        bank = 0.0

        def on_train_batch_start(self, batch, batch_idx):
            self.bank += float(batch[0].sum())

    trainer, model = fitted(retrain(), Banking(), max_epochs=1)
    stale = Banking()
    stale.bank, stale.lightning_unlearn = model.bank, model.lightning_unlearn
    trainer.unlearn(["p1"])
    clean = {"ckpt_path": "lineage/clean-0001.ckpt"}
    if way == "state dict":
        stale.load_state_dict(model.state_dict())
    elif way == "validate":
        trainer_for(retrain()).validate(stale, loader(), verbose=False, **clean)
    elif way == "certify":
        trainer_for(retrain()).certify(stale, **clean)
    with pytest.raises(UnlearningError, match=f"{UNKNOWN}.*Build the module anew"):
        train_on(stale, **clean if way == "resume" else {}).certify()
    train_on(model).certify().verify(model)


def test_a_fit_on_rows_without_ids_is_refused():
    batches = DataLoader(People(), batch_sampler=[range(2, 8), range(8, 16)])
    trainer, model = fitted(retrain(), None, batches, max_epochs=1)
    trainer.unlearn(["p1"], retain=loader(People(range(2, 16))))
    with pytest.warns(match="cannot be left out"), pytest.raises(UnlearningError, match=UNKNOWN):
        train_on(model, data=batches).certify()


def test_averaging_a_cast_and_an_interruption_keep_the_descent(cleaned):
    model = cleaned[0]
    train_on(model, WeightAveraging(), ModelCheckpoint("mean", "w")).certify().verify(model)
    train_on(Net(), WeightAveraging(), ckpt_path="mean/w.ckpt", max_epochs=2).certify()
    failing = LambdaCallback(on_train_batch_end=lambda trainer, *_: 1 / (trainer.global_step - 2))
    with pytest.raises(ZeroDivisionError):
        train_on(model, failing)
    train_on(model, precision="64-true").certify().verify(model)


def test_a_head_is_certified_from_its_state_but_not_after_a_failed_fit(monkeypatch):
    case = CASES["Ridge"]
    trainer, model = fitted(case.method(dirpath="lineage", ids="names"), case.model())
    edited = copy.deepcopy(model.state_dict())
    edited["head.weight"] += 1e-3
    trainer.unlearn(["p1"])
    model.load_state_dict(edited)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(lu.Ridge, "fit_head", lambda *_: 1 / 0)
        fitted(case.method(ids="names"), model)
    with pytest.raises(UnlearningError, match=UNKNOWN):
        trainer.certify()
    later, new = fitted(case.method(dirpath="lineage", ids="names"), case.model(), loader(People(range(48, 56))))
    _, fresh = fitted(case.method(ids="names"), case.model(), loader(People(set(range(56)) - {1})))
    later.certify().verify(fresh)
    assert same_bits(new, fresh)


@pytest.mark.parametrize("name", ["Newton, one step", "DescentToDelete, fixed steps"])
def test_a_later_fit_with_fixed_steps_keeps_nothing_of_the_forgotten_row(name):
    class Other(People):
        def __getitem__(self, index):
            values, label = super().__getitem__(index)
            return -values if index == 1 else values, label

    heads = []
    for people in (People(), Other()):
        options = {"dirpath": type(people).__name__, "ids": "names", "noise_seed": 0}
        trainer, model = fitted(
            CASES[name].method(**options), CASES[name].model().double(), loader(people), precision="64-true"
        )
        trainer.unlearn(["p1"])
        heads.append(fitted(CASES[name].method(**options), model, loader(people), precision="64-true")[1])
    assert same_bits(*heads)


@pytest.mark.parametrize("name", ["noisy", "langevin-probe", "newton-step", "private-training", "ferrari", "pending"])
def test_a_folder_of_the_first_release(name):
    folder = shutil.copytree(stored(name), "lineage")
    method, model = FOLDERS[name]
    trainer, model = trainer_for(method(dirpath=folder, ids="names"), max_epochs=1), model()
    clean = f"{folder}/{Ledger(stored(name)).facts().checkpoint}"
    if problem := {"ferrari": "says nothing about rows", "pending": "still open"}.get(name):
        with pytest.raises(UnlearningError, match=problem):
            trainer.certify(model, ckpt_path=clean)
        return
    deletion = trainer.certify(model, ckpt_path=clean)
    trainer.fit(model, loader())
    assert trainer.certify().renews(deletion)


def test_a_changed_claim_is_no_renewal(cleaned):
    model, deletion, _ = cleaned
    trainer = train_on(model)
    certificate, lineage = trainer.certify(), Lineage(trainer.callbacks[0].dirpath)
    with pytest.raises(UnlearningError, match="follows no certificate"):
        replace(certificate, previous=None).verify()
    lineage.ledger.renew(3, replace(certificate, previous=certificate.digest, num_forgotten=deletion.num_forgotten + 1))
    assert inspect(lineage).problems == ["Certificate 3: It does not repeat the claim of the latest request before it."]


def test_forked_ranks_serve_the_queue_compare_and_certify():
    flags = {"strategy": "ddp_fork", "devices": 2, "max_epochs": 1}
    trainer, model = fitted(retrain(), Net(norm=True), **flags)
    lu.RequestQueue("lineage").add(["p1"])
    deletion = trainer.unlearn([], train_dataloaders=loader(), val_dataloaders=loader(People(range(60, 76))))
    assert trainer.callbacks[0].metrics.keys() == {"before", "after"}
    certificate = train_on(model, **flags).certify()
    certificate.verify(model)
    assert certificate.renews(deletion)
