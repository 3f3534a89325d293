"""Two real processes under each launcher, over loopback."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_unlearn import Certificate, Retrain, UnlearningError
from tests.support import Net, fitted, loader, python, same_bits, state_of

SCRIPT = Path(__file__).with_name("distributed_script.py")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ddp", "torchrun"])
def test_ranks_end_with_the_same_bits_and_the_full_noise(launcher):
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    python(*["-m", "torch.distributed.run", "--nproc-per-node=2", *address] * (launcher == "torchrun"), SCRIPT, "ddp")
    zero, one = torch.load("rank0.pt"), torch.load("rank1.pt")
    assert zero["noise"] == pytest.approx(1, rel=0.025)
    assert same_bits(zero["noisy"], one["noisy"]) and same_bits(zero["retrained"], one["retrained"])
    assert (zero["first"], zero["second"]) == (one["first"], one["second"])
    assert Certificate.from_json(zero["second"]).previous == Certificate.from_json(zero["first"]).digest


@pytest.mark.slow
def test_spawn_hands_the_model_back():
    python(SCRIPT, "ddp_spawn")
    assert torch.load("rank0.pt")["noise"] == pytest.approx(1, rel=0.025)


class Failing(Net):
    failure = None

    def training_step(self, batch, batch_idx):
        if self.failure == "kill" and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert not (self.failure and self.global_rank == 1), "a bad batch"
        return super().training_step(batch, batch_idx)


def test_failures_in_workers_reach_the_caller():
    trainer, model = fitted(Retrain(), Failing(), strategy="ddp_fork", devices=2)
    weights = state_of(model)
    with pytest.raises(UnlearningError, match="Pass `train_dataloaders=`"):
        trainer.unlearn([1])
    for model.failure, message in [("error", "a bad batch"), ("kill", "request failed")]:
        with pytest.raises(UnlearningError, match=message):
            trainer.unlearn([1], train_dataloaders=loader())
        assert same_bits(model, weights)
    model.failure = None
    assert trainer.unlearn([], train_dataloaders=loader()).num_forgotten == 1


def test_ctrl_c_restores_the_model_and_the_handler():
    class Interrupted(Net):
        def on_train_epoch_start(self):
            if Path("press").exists():
                raise KeyboardInterrupt

    trainer, model = fitted(Retrain(), Interrupted())
    weights, handler = state_of(model), signal.getsignal(signal.SIGINT)
    Path("press").touch()
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        trainer.unlearn([1])
    assert same_bits(model, weights) and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_cuda_devices():
    python(SCRIPT, "ddp", "cuda")
    zero, one = torch.load("rank0.pt"), torch.load("rank1.pt")
    assert zero["noise"] == pytest.approx(1, rel=0.025) and same_bits(zero["retrained"], one["retrained"])
