"""Private steps on two real processes, over loopback."""

import math
import multiprocessing
import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from scipy import stats
from torch.multiprocessing import ProcessRaisedException

from lightning_unlearn import Certificate, Langevin, PrivateTraining
from tests.methods.private import distributed_script
from tests.methods.private.problems import BUDGET, ROWS, At, Classifier, Quadratic, crash, flat, loader, stop
from tests.support import python, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:Be aware that when using")

TWO = {"devices": 2, "strategy": "ddp_fork"}
both_methods = pytest.mark.parametrize(
    "method",
    [partial(PrivateTraining, **BUDGET, max_forget=3), partial(Langevin, **BUDGET, expected_forget=2)],
    ids=["PrivateTraining", "Langevin"],
)
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def on_two_ranks(accelerator):
    """Rank 1 is a new interpreter, so the two share no state. On the CPU, rank 0 forks and spares the imports."""
    if accelerator != "cpu":
        return python(distributed_script.__file__, accelerator)
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "WORLD_SIZE": "2"}
    os.environ.update(world, LOCAL_RANK="0")
    zero = multiprocessing.get_context("fork").Process(target=distributed_script.main, args=["cpu"], daemon=True)
    zero.start()
    os.environ["LOCAL_RANK"] = "1"
    python(distributed_script.__file__, "cpu")
    zero.join(300)
    assert zero.exitcode == 0


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=needs_two_gpus)])
@pytest.mark.slow
def test_ranks_share_one_draw_and_one_full_noise(accelerator):
    on_two_ranks(accelerator)
    zero, one = torch.load("rank0.pt"), torch.load("rank1.pt")
    for name in ("private", "langevin", "classifier"):
        assert zero[name]["certificate"] == one[name]["certificate"]
        assert torch.equal(zero[name]["weights"], one[name]["weights"])
    for name in ("private", "langevin"):  # over half of these ranks' batches were empty
        parameters = Certificate.from_json(zero[name]["certificate"]).parameters
        assert parameters["sample_rate"] == pytest.approx(4 / ROWS)
        assert parameters["steps"] > 0
        assert zero[name]["weights"].std() == pytest.approx(parameters["noise_scale"] * math.sqrt(12), rel=0.025)

    drawn = np.zeros((30, ROWS))
    for rank in (zero, one):
        for index, batch in enumerate(rank["classifier"]["served"]):
            np.add.at(drawn[index // 2], batch, 1)
    drawn = drawn[:, 1:]  # row 0 also stands in for an empty batch
    assert drawn.max() == 1
    assert stats.binomtest(int(drawn.sum()), drawn.size, 1 / 3).pvalue > 1e-6
    assert drawn.sum(axis=1).std() > 1  # it is 3.6 for independent rows, and 0.5 for batches of a fixed size


@both_methods
@pytest.mark.parametrize(("before", "after"), [(TWO, {}), ({}, TWO)], ids=["two-then-one", "one-then-two"])
def test_a_run_resumes_on_another_number_of_ranks_with_its_noise_and_count(method, before, after):
    saver = ModelCheckpoint("saved", "last", every_n_train_steps=4)
    with pytest.raises((OSError, ProcessRaisedException), match="went down"):
        trainer_for(method(), saver, At(6, crash), **before).fit(Quadratic(), loader(10 // before.get("devices", 1)))
    model, trainer = Quadratic(), trainer_for(method(), **after)
    trainer.fit(model, loader(7), ckpt_path="saved/last.ckpt")
    certificate = trainer.unlearn([0, 1], model=model, train_dataloaders=loader(7))
    certificate.verify(model)
    parameters = certificate.parameters
    assert (parameters["stretches"], parameters["sample_rate"]) == ([[12, 2]], pytest.approx(1 / 6))
    assert flat(model).std() == pytest.approx(parameters["noise_scale"] * math.sqrt(12), rel=0.025)
    assert not any("stopped short" in sentence for sentence in certificate.assumptions)


@both_methods
@pytest.mark.parametrize(
    ("stopper", "assumed"),
    [(partial(At, 4, stop), True), (partial(EarlyStopping, "val_loss", stopping_threshold=1e9), False)],
    ids=["by the clock", "by the model"],
)
def test_ranks_that_stop_early_are_accounted_as_one_is(method, stopper, assumed):
    model, trainer = Classifier(), trainer_for(method(), stopper(), **TWO)
    trainer.fit(model, loader(5), loader(5))
    certificate = trainer.unlearn([0], model=model, train_dataloaders=loader(5))
    certificate.verify(model)
    assert certificate.parameters["stretches"] == [[12, 1]]
    assert any("before its plan" in sentence for sentence in certificate.assumptions) == assumed


@both_methods
def test_a_used_trainer_can_be_sent_to_spawned_workers(method):
    model, trainer = Classifier(), trainer_for(method())
    trainer.fit(model, loader())
    trainer.unlearn([0, 1, 2])
    sent, _ = pickle.loads(pickle.dumps((trainer.callbacks, model.net)))
    assert trainer_for(*sent).unlearn([0], model=model).num_forgotten == 3
