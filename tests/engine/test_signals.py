"""Real signals, in a job whose `scontrol` is a stand-in."""

import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from tests.contract.cases import BUDGET
from tests.engine.test_attributes import Outlier
from tests.jobs import slurm_environment
from tests.support import Net, fitted, in_child, loader, same_bits, state_of, trainer_for


@pytest.fixture
def slurm(monkeypatch):
    for name, value in slurm_environment().items():
        monkeypatch.setenv(name, value)
    assert SLURMEnvironment.detect()


class Signalled(Net):
    """Gets the signal that the file `signal` names, in a second batch."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1 and Path("signal").exists():
            number = int(Path("signal").read_text())
            Path("signal").unlink()
            os.kill(os.getpid(), number)
            Path("seen").write_text(repr([*Path().rglob("hpc_ckpt*")]))


@pytest.mark.usefixtures("slurm")
def test_a_requeue_during_the_noisy_steps_saves_and_resumes_nothing():
    trainer, model = fitted(NoisyFinetune(**BUDGET, recovery_epochs=0), Signalled(norm=True), loader(Outlier()))
    assert model.layers[1].running_var.max() > 1e6
    Path("signal").write_text(str(int(signal.SIGUSR1)))
    trainer.unlearn([1]).verify(model)
    assert Path("requeued").read_text() == "requeue 7\n" and Path("seen").read_text() == "[]"
    assert model.layers[1].running_var.max() < 100


@pytest.mark.usefixtures("slurm")
def test_no_stage_after_a_request_loads_the_checkpoint_of_an_earlier_requeue():
    Path("signal").write_text(str(int(signal.SIGUSR1)))
    trainer, model = fitted(Retrain(), Signalled())
    assert trainer.unlearn([1]).leftovers == ("../../../hpc_ckpt_1.ckpt",)
    clean = state_of(model)
    for stage in (trainer.test, trainer.validate, trainer_for(Retrain()).test):
        with pytest.warns(UserWarning, match="was skipped"):
            stage(model, loader(), verbose=False)
        assert same_bits(model, clean)
    with pytest.raises(UnlearningError, match="before a request"):
        trainer_for(Retrain()).test(Net(), loader())
    with pytest.raises(UnlearningError, match="before a recorded request"):
        trainer_for(Retrain()).fit(model, loader())


def test_sigterm_is_no_success():
    trainer, _ = fitted(Retrain(), Signalled())
    Path("signal").write_text(str(int(signal.SIGTERM)))
    assert in_child(trainer.unlearn, [1]) == 128 + signal.SIGTERM


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize("adopted", [True, False])
def test_a_new_job_refuses_an_old_requeue_of_an_adopted_model_or_a_moved_folder(adopted):
    Path("signal").write_text(str(int(signal.SIGUSR1)))
    trainer_for(*() if adopted else [Retrain(dirpath="a")]).fit(model := Signalled(), loader())
    certificate = trainer_for(Retrain(dirpath="a")).unlearn([1], model=model, train_dataloaders=loader())
    assert certificate.leftovers == ("../hpc_ckpt_1.ckpt",)
    Path("a").rename("b")
    with pytest.raises(UnlearningError, match="before a request"):
        trainer_for(Retrain(dirpath="b")).test(Net.load_from_checkpoint("b/clean-0001.ckpt"), loader())
