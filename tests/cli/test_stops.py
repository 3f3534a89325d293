"""Real signals, sent to a forked command once it has reached a given place."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_unlearn import Certificate, UnlearnableModule
from lightning_unlearn.cli import main
from lightning_unlearn.store import checkpoints
from tests.recipes.commands import run, unlearn
from tests.recipes.test_commands import BUDGET, NET, PROBE, WRAPPED, Data, config, sharded
from tests.support import Net, People

FORK = multiprocessing.get_context("fork")
SIGNALS = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
UNLEARN = ["unlearn", "--config=lineage/fit-config.yaml", "--id=p1"]


def assert_stops(words, number, owner, name):
    """Send the signal during the first call of `owner.name`, which goes on afterwards if it is let."""
    reached, sent = FORK.Value("b", lock=False), FORK.Value("b", lock=False)

    def command():
        original = getattr(owner, name)

        def pausing(*args, **options):
            reached.value = 1
            while not sent.value:
                time.sleep(0.005)
            return original(*args, **options)

        setattr(owner, name, pausing)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # the tests may run as a background job
        sys.stderr = Path("errors.txt").open("w", buffering=1)  # noqa: SIM115 - for the rest of this process
        sys.exit(main(words))

    child = FORK.Process(target=command)
    child.start()
    while child.is_alive() and not reached.value:
        time.sleep(0.005)
    os.kill(child.pid, number)
    sent.value = "--trainer.devices=2" not in words  # ranks that are left alone would never end
    child.join(120)
    child.kill()
    errors = Path("errors.txt").read_text()
    assert child.exitcode == 128 + number, errors
    assert errors.splitlines()[-1].startswith(f"lightning-unlearn {words[0]}: Stopped by") and "Traceback" not in errors


@SIGNALS
def test_a_stopped_request_fails_and_can_be_repeated(number):
    run("fit", *config("NoisyFinetune", NET, BUDGET))
    for place in [(Data, "train_dataloader"), (Net, "training_step"), (checkpoints, "save")]:
        assert_stops(UNLEARN, number, *place)
        assert not list(Path("lineage").glob("certificates/*"))
    assert isinstance(unlearn(*UNLEARN[1:])[0], Certificate)


@pytest.mark.parametrize(
    ("name", "model", "number"),
    [
        ("Retrain", NET, signal.SIGINT),
        ("Ridge", PROBE, signal.SIGTERM),
        ("SISA", sharded(WRAPPED), signal.SIGTERM),
    ],
    ids=["Retrain", "Ridge", "SISA"],
)
def test_a_stopped_fit_fails_and_leaves_no_model(name, model, number):
    assert_stops(["fit", *config(name, model)], number, People, "__getitem__")
    assert not list(Path("lineage").glob("trained-*"))


def test_sigterm_lets_lightning_finish_its_batch():
    saver = {"class_path": OnExceptionCheckpoint.__name__, "init_args": {"dirpath": "."}}
    options = config(trainer={"max_epochs": 2, "logger": False, "callbacks": [saver]})
    assert_stops(["fit", *options], signal.SIGTERM, Net, "training_step")
    assert torch.load("on_exception.ckpt")["global_step"] == 1


def test_forked_ranks_end_with_the_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)  # the command is a fork itself, on the CPU
    words = ["fit", *config(), "--trainer.strategy=ddp_fork", "--trainer.devices=2"]
    assert_stops(words, signal.SIGTERM, Net, "training_step")


@SIGNALS
@pytest.mark.parametrize("words", [["demo"], ["audit", "Retrain"]], ids=["demo", "audit"])
def test_the_other_long_commands(words, number):
    assert_stops(words, number, UnlearnableModule, "training_step")


def test_an_exit_from_the_users_code_is_no_success(monkeypatch):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    options = config()
    run("fit", *options)
    monkeypatch.setattr(Net, "training_step", lambda *_: sys.exit())
    for words in (UNLEARN, ["fit", *options, "--method.dirpath=other"]):
        assert "before it had finished" in run(*words, status=1)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
