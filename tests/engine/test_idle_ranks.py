"""Real signals to two ranks, while one is busy and the other waits for it in a collective."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from lightning_unlearn import SISA, LinearProbe, PrivateTraining, Retrain, Ridge, ShardedModule
from lightning_unlearn.engine.ranks import Ranks
from tests.contract.cases import BUDGET
from tests.jobs import TWO, hold, job, statuses, until
from tests.support import CLASSES, FEATURES, Net, loader, trainer_for

METHODS = {
    "Ridge": (Ridge, lambda: LinearProbe(torch.nn.Identity(), FEATURES, CLASSES)),
    "SISA": (SISA, lambda: ShardedModule(Net, 2)),
    "Retrain": (Retrain, Net),
    "PrivateTraining": (lambda **common: PrivateTraining(**BUDGET, **common), Net),
}


def script(name, stage, busy):
    """The `busy` rank is held before its first exchange with the other, once Lightning's handlers would be there."""
    method, model = METHODS[name][0](dirpath="a"), METHODS[name][1]()
    trainer, gather, began = trainer_for(method, max_epochs=1, **TWO), Ranks.gather, []

    def held(ranks, value):
        if began or (stage == "fit" and callable(signal.getsignal(signal.SIGUSR1)) and trainer.training):
            if ranks.rank == busy:
                hold("busy")
            Path(f"waiting-{ranks.rank}").touch()
        return gather(ranks, value)

    Ranks.gather = held
    trainer.fit(model, loader())
    began.append(True)
    trainer.unlearn([1]).verify(model)


def stall(busy):
    until(lambda: Path("busy").exists() and Path(f"waiting-{1 - busy}").exists(), "the ranks to part")
    time.sleep(0.1)  # from the mark into the collective


@pytest.mark.parametrize(
    ("name", "stage", "busy"),
    [("Ridge", "fit", 0), ("SISA", "fit", 1), ("PrivateTraining", "fit", 1), ("Ridge", "request", 1)],
)
def test_the_job_is_requeued_at_once_and_goes_on_unharmed(name, stage, busy):
    with job(lambda: script(name, stage, busy)) as ranks:
        stall(busy)
        for rank in ranks:
            os.kill(rank.pid, signal.SIGUSR1)
        until(Path("requeued").exists, "scontrol")
        Path("go").touch()
        assert statuses(ranks) == [0, 0]
    assert Path("requeued").read_text() == "requeue 7\n"
    assert Path("hpc_ckpt_1.ckpt").exists() is (name == "PrivateTraining")  # only Lightning's own loop resumes one


@pytest.mark.parametrize(("name", "stage", "busy"), [("Ridge", "fit", 0), ("Retrain", "request", 1)])
def test_sigterm_ends_the_idle_rank_and_then_the_busy_one(name, stage, busy):
    with job(lambda: script(name, stage, busy)) as ranks:
        stall(busy)
        for rank in (ranks[1 - busy], ranks[busy]):
            os.kill(rank.pid, signal.SIGTERM)
            assert statuses([rank]) == [128 + signal.SIGTERM]
    assert not list(Path("a").glob("certificates/*"))


def test_sigterm_in_lightnings_own_loop_hangs_no_rank():
    with job(lambda: script("PrivateTraining", "fit", 0)) as ranks:
        stall(0)
        for rank in ranks:
            os.kill(rank.pid, signal.SIGTERM)
        Path("go").touch()
        statuses(ranks)
    assert not list(Path("a").glob("certificates/*"))
