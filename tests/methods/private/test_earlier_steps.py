"""Chains that release 0.1 trained, with noise on padding rows or with a stop in their length."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from tests.methods.private.problems import BUDGET, Bag, Classifier, held_out, loader, sentences
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")

FIXTURES = Path(__file__).with_name("release-0.1")
private = partial(PrivateTraining, **BUDGET, max_forget=2, dirpath="lineage")
langevin = partial(Langevin, **BUDGET, snapshots=3, dirpath="lineage")


def store(kind):
    """How release 0.1 made each folder."""
    if kind in ("private-padded", "private-masked", "langevin-padded"):
        method = langevin if kind == "langevin-padded" else private
        trainer_for(method()).fit(Bag(masked=kind == "private-masked"), sentences())
    else:
        trainer = trainer_for(langevin(), EarlyStopping("val_loss", stopping_threshold=1e9), max_epochs=3)
        trainer.fit(Classifier(), loader(20), held_out())
        trainer.save_checkpoint("lineage/stopped.ckpt")
        if kind == "langevin-resumed":
            trainer_for(langevin(), max_epochs=3).fit(Classifier(), loader(20), ckpt_path="lineage/stopped.ckpt")
        checkpoint = torch.load("lineage/stopped.ckpt")
        checkpoint["lightning_unlearn"]["folder"], checkpoint["callbacks"] = "lineage", {}
        torch.save(checkpoint, "lineage/stopped.ckpt")
    Path("lineage/lock").unlink()
    shutil.move("lineage", kind)


def test_private_training_with_noise_on_padding_that_counts_is_refused():
    shutil.copytree(FIXTURES / "private-padded", "lineage")
    with pytest.raises(UnlearningError, match=r"No bound covers.*padding row"):
        trainer_for(private()).unlearn([0], model=Bag(), train_dataloaders=sentences())


def test_with_a_mask_it_is_certified_after_one_test_on_the_data():
    shutil.copytree(FIXTURES / "private-masked", "lineage")
    model = Bag(masked=True)
    with pytest.raises(UnlearningError, match="pass `train_dataloaders=`"):
        trainer_for(private()).unlearn([0], model=model)
    trainer_for(private()).unlearn([0], model=model, train_dataloaders=sentences()).verify(model)
    certificate = trainer_for(private()).unlearn([1], model=model)
    assert certificate.parameters["stretches"] == [[6, 2]]
    assert any("dropout" in sentence for sentence in certificate.assumptions)


def test_langevin_trains_such_a_chain_again_from_its_start():
    shutil.copytree(FIXTURES / "langevin-padded", "lineage")
    model = Bag()
    certificate = trainer_for(langevin()).unlearn([0], model=model, train_dataloaders=sentences())
    assert (certificate.parameters["steps"], certificate.epsilon) == (6, 0)
    assert not model.words.weight[0].any()
    assert not any("dropout" in sentence for sentence in certificate.assumptions)


@pytest.mark.parametrize(
    ("kind", "resume", "steps"), [("stopped", False, 9), ("stopped", True, 9), ("resumed", False, 18)]
)
def test_a_stop_after_3_of_9_steps_does_not_show_in_the_length(kind, resume, steps):
    shutil.copytree(FIXTURES / f"langevin-{kind}", "lineage")
    model, trainer = Classifier(), trainer_for(langevin(), max_epochs=3)
    if resume:
        trainer.fit(model, loader(20), ckpt_path="lineage/stopped.ckpt")
    parameters = trainer.unlearn([0, 1], model=model, train_dataloaders=loader(20)).parameters
    assert parameters["train_steps"] == steps
    assert parameters["steps"] % 3 == 0
