"""Modules, DataModules, callbacks and Trainers from `pytorch_lightning`."""

import ast
import pickle
import re
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F

import lightning_unlearn as lu
from lightning_unlearn.mechanisms.seeding import seeded
from tests.audit.subjects import tiny
from tests.contract.cases import BUDGET, CASES, every_method
from tests.recipes import commands
from tests.support import CLASSES, FEATURES, ROOT, Net, People, loader, same_bits, trainer_for


class OldNet(pl.LightningModule):
    def __init__(self, width=16, norm=False):
        super().__init__()
        self.save_hyperparameters()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(FEATURES, width), middle, nn.ReLU(), nn.Linear(width, CLASSES))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    forward, configure_optimizers = Net.forward, Net.configure_optimizers
    validation_step, test_step = Net.validation_step, Net.test_step


class OldData(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.people = People()

    def train_dataloader(self):
        return loader(self.people)

    def val_dataloader(self):
        return loader(People(range(100, 108)))


old_trainer = partial(trainer_for, namespace=pl)


def old_model(case):
    """Our own modules are the same in both namespaces."""
    model = case.model()
    if isinstance(model, lu.ShardedModule):
        return lu.ShardedModule(partial(OldNet, norm=True), 2)
    with seeded(0):
        return OldNet(**model.hparams) if isinstance(model, Net) else model


@every_method
def test_every_method(case):
    method, data, model = case.method(ids="names"), OldData(), old_model(case)
    trainer = old_trainer(method, saver := ModelCheckpoint("mine", "old"), **case.flags)
    trainer.fit(model, datamodule=data)
    data.people.erased.add(1)
    certificate = trainer.unlearn(["p1"])
    assert (certificate.kind, certificate.num_retained) == (case.kind, 47)
    assert any(path.endswith("old.ckpt") for path in certificate.leftovers)
    assert saver.best_model_path == str(method.checkpoint_path)
    trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    certificate.verify(model)


@pytest.mark.parametrize("name", ["Retrain", "MergedShards"])
def test_an_exact_method_ends_in_the_same_bits_in_both(name):
    case, ends = CASES[name], []
    for make_trainer, make_model in ((trainer_for, case.model), (old_trainer, partial(old_model, case))):
        torch.manual_seed(0)
        trainer = make_trainer(case.method(ids="names", dirpath=f"lineage-{len(ends)}"))
        trainer.fit(model := make_model(), loader())
        trainer.unlearn(["p1"])
        ends.append(model)
    assert same_bits(*ends)


def test_two_ranks_with_several_loaders_of_unequal_length():
    data = CombinedLoader({"all": loader()}, "min_size")

    class Several(OldNet):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["all"], batch_idx)

    trainer = old_trainer(lu.Retrain(ids="names"), strategy="ddp_fork", devices=2, max_epochs=1)
    trainer.fit(model := Several(), data)
    erased = CombinedLoader({"all": loader(People(erased={1}))}, "min_size")
    trainer.unlearn(["p1"], train_dataloaders=erased).verify(model)


def test_a_wrapped_member_with_hooks_of_its_own_on_two_ranks():
    class Member(lu.UnlearnableModule):
        def prepare_data(self):
            """A stage that took this for a hook would wait for the other rank."""

    model = lu.ShardedModule(lambda: Member(nn.Linear(FEATURES, CLASSES)), 3)
    trainer = old_trainer(lu.SISA(slices=1, ids="names"), strategy="ddp_fork", devices=2, max_epochs=1)
    trainer.fit(model, loader())
    trainer.unlearn(["p1"], train_dataloaders=loader()).verify(model)


def test_lightnings_callbacks_are_known_and_reset():
    stopper, average = EarlyStopping("val_loss"), StochasticWeightAveraging(0.01, swa_epoch_start=1)
    trainer = old_trainer(lu.Retrain(ids="names"), stopper, average)
    trainer.fit(OldNet(), datamodule=OldData())
    assert average._average_model is not None and stopper.best_score.isfinite()
    certificate = trainer.unlearn(["p1"])
    assert average._average_model is None and stopper.best_score.isinf()
    assert not any("The callbacks" in assumption for assumption in certificate.assumptions)


def test_early_stopping_on_the_training_rows_is_refused():
    trainer = old_trainer(lu.PrivateTraining(**BUDGET, max_forget=6, ids="names"), EarlyStopping("val_loss"))
    with pytest.raises(lu.UnlearningError, match="validation rows that are training rows"):
        trainer.fit(OldNet(), loader(), loader())


def test_an_audit_trains_with_a_trainer_of_the_models_namespace():
    assert tiny(model=OldNet).to_json()


def test_the_command_line():
    here = "tests.hosts.test_namespaces"
    words = [f"--model={here}.OldNet", f"--data={here}.OldData", "--method=Retrain", "--method.dirpath=lineage"]
    words += ["--method.ids=names", "--trainer.max_epochs=1", "--trainer.logger=false", *commands.QUIET]
    commands.run("fit", *words, "--trainer.callbacks+=pytorch_lightning.callbacks.LambdaCallback")
    Path("request.txt").write_text("p3")
    certificate, _ = commands.unlearn("--config=lineage/fit-config.yaml", "--forget=request.txt")
    assert certificate.num_retained == 47


def test_mixed_namespaces_are_refused():
    with pytest.raises(lu.UnlearningError, match="OldNet comes from `pytorch_lightning`, but the Trainer from `lightn"):
        trainer_for(lu.Retrain()).unlearn([1], model=OldNet())
    with pytest.raises(lu.UnlearningError, match="Net comes from `lightning`, but the Trainer from `pytorch_l"):
        old_trainer(lu.SISA()).fit(lu.ShardedModule(Net, 2), loader())


def test_a_module_of_ours_keeps_its_class_and_the_hooks_of_a_later_base():
    class Loaded(Net):
        def train_dataloader(self):
            return loader()

    class Wrapped(lu.UnlearnableModule, Loaded):
        pass

    model = lu.UnlearnableModule(nn.Linear(FEATURES, CLASSES))
    old_trainer().fit(model, loader())
    assert type(pickle.loads(pickle.dumps(model))) is lu.UnlearnableModule
    assert Wrapped.train_dataloader is Loaded.train_dataloader


def test_the_package_never_asks_for_a_class_of_one_namespace_alone():
    """Such a check would quietly pass over the other's EarlyStopping or ModelCheckpoint. Wrap the class in `either`."""
    found = []
    for path in (ROOT / "lightning_unlearn").rglob("*.py"):
        text = path.read_text("utf-8")
        nodes = list(ast.walk(ast.parse(text))) if re.search(r"(from|import) lightning\b", text) else []
        names = {
            alias.asname or alias.name
            for node in nodes
            for alias in (node.names if isinstance(node, ast.Import | ast.ImportFrom) else ())
            if (getattr(node, "module", None) or alias.name).partition(".")[0] == "lightning"
        }
        calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
        excused = [call for name, call in calls if name in ("either", "like", "vars", "old_twin")]
        excused += [node for node in nodes if isinstance(node, ast.Subscript)]  # annotations
        skipped = {part for node in excused for part in ast.walk(node)}
        suspects = [call.args[1] for name, call in calls if name in ("isinstance", "issubclass")]
        suspects += [call.func for name, call in calls if name in ("is_overridden", "Trainer")]
        suspects += [
            part
            for node in nodes
            if isinstance(node, ast.Tuple)
            for part in node.elts
            if isinstance(part, ast.Name | ast.Attribute)
        ]
        found += [
            f"{path.relative_to(ROOT)}:{part.lineno} {part.id}"
            for suspect in suspects
            for part in ast.walk(suspect)
            if isinstance(part, ast.Name) and part.id in names and part not in skipped
        ]
    assert [place for place in found if "cli/demo.py" not in place] == []
