"""Real kills and real write failures in a child process, at points spread over a request."""

import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from lightning_unlearn import UnlearningError
from lightning_unlearn.cli import main
from lightning_unlearn.records.ledger import Ledger
from tests.contract.cases import CASES, every_method
from tests.support import People, files_in, fitted, in_child, loader, trainer_for

EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "sqlite3.connect"}


def prepare(case):
    method = case.method(dirpath="before", ids="names")
    trainer, _ = fitted(method, case.model(), **case.flags)
    return trainer.unlearn(["p0"])


def request(case, ids):
    """What a new process does: it knows only the folder."""
    model, folder = case.model(), Path("lineage")
    certificate = trainer_for(case.method(dirpath=folder, ids="names"), **case.flags).unlearn(
        ids,
        model=model,
        ckpt_path=folder / Ledger(folder).facts().checkpoint,
        train_dataloaders=loader(People(erased={0, 1, 2})),
    )
    certificate.verify(model)
    return certificate


def die_at(case, point):
    count = itertools.count()

    def watch(event, args):
        if event in EVENTS and "lineage" in str(args[0]):
            step = next(count)
            os.write(tally, b".")
            if step == point:
                os.kill(os.getpid(), signal.SIGKILL)

    tally = os.open("events", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    sys.addaudithook(watch)
    request(case, ["p1", "p2"])


def reset():
    shutil.rmtree("lineage", ignore_errors=True)
    shutil.copytree("before", "lineage")


def kept(folder="lineage"):
    """The files that may hold something of the rows."""
    return {path: content for path, content in files_in(folder).items() if path.suffix not in (".json", ".sqlite")}


def caches(files):
    return [content for path, content in sorted(files.items()) if path.suffix == ".bin"]


def check_recovery(case, first):
    """Return the status in which the request was found."""
    ledger = Ledger(Path("lineage"))
    status = next((entry.status for entry in ledger.entries("p1")), "unrecorded")
    for issued in ledger.issued()[1:]:  # a certificate exists only for finished work
        issued.certificate.verify(Path("lineage", ledger.facts().checkpoint))
    assert len(list(Path("lineage/certificates").glob("*.json"))) <= len(ledger.issued()) == 1 + (status == "done")
    reported, left = main(["history", "lineage"]) == 1, kept()

    certificate = request(case, [] if status == "pending" else ["p1", "p2"])
    assert (certificate.num_forgotten, certificate.previous) == (3, first.digest)
    assert [path.name for path in Path("lineage").glob("clean-*")] == ["clean-0002.ckpt"]
    assert not list(Path("lineage").rglob("*.partial"))
    assert main(["history", "lineage"]) == 0
    if status == "done":  # repeating the request is the remedy that `history` names
        assert reported or left == kept()
        assert len(kept()) == len(kept("finished")) and caches(kept()) == caches(kept("finished"))
    else:
        assert not reported
    return status


@every_method
@pytest.mark.slow
def test_a_kill_at_any_point_loses_nothing(case):
    first = prepare(case)
    reset()
    assert in_child(die_at, case, -1) == 0
    shutil.copytree("lineage", "finished")
    events = len(Path("events").read_bytes())
    stride = 1 if case is CASES["Retrain"] else events // 8
    seen = set()
    for point in {*range(events - 1, -1, -stride), 0}:
        reset()
        assert in_child(die_at, case, point) == -signal.SIGKILL
        seen.add(check_recovery(case, first))
    assert seen == {"unrecorded", "pending", "done"}


def fill_disk(case, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        request(case, ["p1", "p2"])
    except UnlearningError:
        os._exit(3)


@every_method
def test_a_full_disk_loses_nothing(case):
    first = prepare(case)
    for limit in (0, 5000):
        reset()
        assert in_child(fill_disk, case, limit) == 3
        assert check_recovery(case, first) != "done"
