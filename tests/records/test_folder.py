"""A lineage's folder: what it holds, what it deletes, and what a look at it finds."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import Certificate, UnlearningError
from lightning_unlearn.records import ledger as ledger_module
from lightning_unlearn.records import lineage as lineage_module
from lightning_unlearn.records import tables
from lightning_unlearn.records.chain import inspect
from lightning_unlearn.records.files import atomic_write
from lightning_unlearn.records.history import Facts, History, Scheme
from lightning_unlearn.records.lineage import Lineage
from tests.records.folders import CERTIFICATE, TRAINED, after_two_requests, finish, ids, withdraw


@pytest.fixture
def lineage():
    return after_two_requests()


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_the_ledger_gives_back_what_it_was_told(lineage, monkeypatch):
    monkeypatch.setattr(ledger_module, "_BLOB_BYTES", 8)
    ledger = lineage.ledger
    withdraw(lineage, "c", "stranger", "x", request_id="T-3", ignored=2)
    withdraw(lineage, "y", ignored=1)
    ledger.record_fit((ids("a", "b", "c", "d", "e"), np.array([1, 2, 3, 70_000, 5])), tracked=False)
    history = lineage.read()
    assert (history.trained.tolist(), history.counts.tolist()) == ([*TRAINED[0], b"e"], [*TRAINED[1], 5])
    assert (history.forgotten.tolist(), history.pending.tolist()) == ([b"a", b"b", b"y"], [b"c", b"stranger", b"x"])
    assert (history.requests, history.facts.tracked, history.facts.scheme) == (2, False, Scheme(False, 4, {}))
    assert history.certificate == Certificate.load(lineage.certificate(2))
    assert (history.pending_request_id, history.facts.checkpoint) == ("T-3", "clean-0002.ckpt")

    finish(lineage, TRAINED)
    assert ledger.history().trained.tolist() == TRAINED[0].tolist()
    assert [(e.number, e.request_id, e.ids, e.ignored, e.status, e.certificate) for e in ledger.entries()[1:]] == [
        (2, None, 1, 0, "done", 2),
        (3, "T-3", 3, 2, "done", 3),
        (4, None, 1, 1, "unmatched", None),
    ]
    assert [entry.number for entry in ledger.entries("x")] == [3]
    assert ledger.covered_by(3).tolist() == [b"c", b"stranger", b"x"]
    assert [(issued.cost["seconds"], bool(issued.superseded)) for issued in ledger.issued(2)] == [(2, True), (3, False)]


@pytest.mark.parametrize("rows", [0, 4])
def test_trained_ids_fill_whole_blocks_and_no_row_can_follow_them(monkeypatch, rows):
    monkeypatch.setattr(ledger_module, "_BLOB_BYTES", 4)
    monkeypatch.setattr(tables, "_BLOCK", 2)
    ledger = Lineage(Path("lineage")).ledger
    ledger.create(History(Facts("Ridge", {}), TRAINED[0][:rows], TRAINED[1][:rows]))
    assert ledger.history().counts.tolist() == TRAINED[1][:rows].tolist()
    assert inspect(Lineage(Path("lineage"))).problems == []
    ledger.record_fit(TRAINED)
    with closing(sqlite3.connect(ledger.path)) as db, db:
        assert db.execute("INSERT INTO trained SELECT * FROM trained").rowcount == 4
    with pytest.raises(UnlearningError, match="damaged"):
        ledger.history()


def test_a_read_is_one_transaction_and_a_write_is_durable_and_overwrites(lineage, monkeypatch):
    monkeypatch.setattr(ledger_module, "sync_folder", (synced := []).append)
    with lineage.ledger._writing() as written:
        assert written.db.in_transaction
    assert synced == [lineage.folder]
    with lineage.ledger._reading() as read:
        settings = [read.db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("synchronous", "secure_delete")]
        assert read.db.in_transaction and settings == [2, 1]


def test_a_certificate_is_superseded_by_the_first_later_fit(lineage, monkeypatch):
    for time in ("first", "second"):
        monkeypatch.setattr(ledger_module, "now", lambda time=time: time)
        lineage.ledger.record_fit(None)
    assert [issued.superseded for issued in lineage.ledger.issued()] == [None, "first"]


def test_old_weights_stay_old_and_each_checkpoint_is_listed_once(lineage):
    ledger = lineage.ledger
    ledger.update(weights={"start": 2, "later": 2})
    for path, relative in [("/a", "../a"), ("/b", "../b"), ("/a", "../../a")]:
        ledger.record_checkpoint(path, relative, {"clean 1": 2, "saved": 1})
    names = ("start", "clean 1", "later", "saved", "other")
    assert [ledger.requests_behind(name) for name in names] == [0, 1, 2, 1, None]
    assert ledger.checkpoints() == [("/a", "../../a"), ("/b", "../b")]


@pytest.mark.parametrize("number", [2, 4])
def test_a_ledger_that_was_replaced_during_a_request_takes_no_certificate(lineage, number):
    with pytest.raises(UnlearningError, match="was replaced"):
        lineage.ledger.commit(number, CERTIFICATE, {}, checkpoint_weights="clean")


def test_a_later_format_is_not_read(lineage):
    with closing(sqlite3.connect(lineage.ledger.path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(UnlearningError, match="Upgrade"):
        lineage.read()


def test_a_ledger_that_lacks_a_request_is_refused(lineage):
    shutil.copy(lineage.ledger.path, "backup")
    withdraw(lineage, "c")
    finish(lineage)
    shutil.copy("backup", lineage.ledger.path)
    with pytest.raises(UnlearningError, match="older than"):
        lineage.read()
    assert inspect(lineage).problems == [
        "Certificate 3 was issued, but is not in the ledger. Restore the latest ledger."
    ]
    lineage.ledger.path.unlink()
    for number in (2, 3):
        lineage.certificate(number).unlink()
    with pytest.raises(UnlearningError, match="missing beside"):
        lineage.read()
    with pytest.raises(UnlearningError, match="it is missing"):
        lineage.ledger.update()


def test_a_copy_is_mended_unless_it_shows_another_request(lineage):
    assert inspect(lineage).problems == []
    path, certificate = lineage.certificate(2), lineage.read().certificate
    replace(certificate, model_digest="0" * 64).save(path)
    lineage.certificate(1).write_text("{")
    assert ["--repair" in problem for problem in inspect(lineage).problems] == [True, True]
    lineage.sweep(lineage.read())
    assert Certificate.load(path) == certificate and inspect(lineage).problems == []

    (foreign := replace(certificate, model_digest="0" * 64, request_digest="0" * 64)).save(path)
    lineage.certificate(1).unlink()
    assert ["another certificate" in problem for problem in inspect(lineage).problems] == [True]
    lineage.restore_copies()
    assert Certificate.load(path) == foreign and sorted(lineage.copies()) == [1, 2]
    with pytest.raises(UnlearningError, match="did not issue"):
        lineage.read()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"previous": "0" * 64}, "does not follow"),
        ({"request_digest": "0" * 64}, "not about the ids"),
        ({"epsilon": 1.0}, "not consistent"),
    ],
)
def test_a_certificate_that_does_not_fit_the_chain_is_found(lineage, change, problem):
    withdraw(lineage, "c")
    finish(lineage, **change)
    (found,) = inspect(lineage).problems
    assert found.startswith("Certificate 3") and problem in found


@pytest.mark.parametrize("change", [{}, {"num_forgotten": 2}, {"assumptions": ()}, {"parameters": {"bound": "exact"}}])
def test_a_renewal_repeats_the_latest_requests_claim_and_is_no_request(lineage, change):
    deletion = latest = lineage.read().certificate
    parameters = {"descends_from": deletion.digest, "retained_at_deletion": deletion.num_retained}
    for number, changed in ((3, {}), (4, change)):
        renewal = replace(deletion, previous=latest.digest, request_digest=lineage.read().digest_request(ids()))
        latest = replace(renewal, **changed)
        lineage.ledger.renew(number, latest := replace(latest, parameters=latest.parameters | parameters))
        latest.save(lineage.certificate(number))
    history = lineage.read()
    assert (history.requests, history.certificate, history.issued, history.latest) == (2, deletion, 4, latest)
    assert [lineage.has_request_after(number) for number in (0, 1, 2, 4)] == [True, True, False, False]
    assert ["not repeat" in problem for problem in lineage.ledger.contents().chain_problems()] == [True] * len(change)
    lineage.ledger.record_fit(None)
    assert [bool(issued.superseded) for issued in lineage.ledger.issued()] == [False, True, True, True]
    lineage.certificate(5).write_text("{")
    assert lineage.has_request_after(2)


def test_a_damaged_ledger_says_what_it_has_lost(lineage):
    with closing(sqlite3.connect(lineage.ledger.path)) as db, db:
        db.execute("DELETE FROM certificates WHERE number = 2")
    found = inspect(lineage)
    assert found.contents is None and "is damaged" in found.problems[0] and "Certificate 2 was" in found.problems[1]


def test_an_erasure_is_due_until_it_is_done_and_a_problem_unless_it_is_running(lineage):
    write(lineage.folder, "state/old.pt")
    lineage.ledger.update(swept=False, obsolete=["state/old.pt", "state/gone.pt"])
    with lineage.locked():
        found = inspect(lineage)
    assert found.running and "still deleting" in found.unerased and not found.problems
    (problem,) = inspect(lineage).problems
    assert "counts on 'state/old.pt' being" in problem


def test_a_sweep_deletes_what_saw_the_rows_and_nothing_else(lineage):
    old = ["clean-0001.ckpt", "clean-0003.ckpt.partial", "state/old.pt", "state/0/a", "state/1/b.partial", "scratch/c"]
    kept = ["clean-0002.ckpt", "state/new.pt", "mine.ckpt", "mine/d"]
    write(lineage.folder, *old, *kept)
    (lineage.state / "link").symlink_to(lineage.folder / "mine")
    lineage.ledger.update(obsolete=["state/old.pt", "state/0", "state/link", "state/gone.pt"])
    lineage.sweep(lineage.read())
    assert [name for name in (*old, *kept, "state/link") if (lineage.folder / name).exists()] == kept


def test_the_librarys_files_are_told_from_the_users():
    lineage = Lineage(Path("lineage"))
    ours, theirs = ["clean-0001.ckpt", "state/a.ckpt", "scratch/b/c"], ["mine.ckpt", "mine/clean-0001.ckpt"]
    assert [name for name in (*ours, *theirs) if lineage.owns(Path("lineage", name))] == ours
    write(lineage.folder, *theirs)
    lineage.check_unused()
    for number, name in enumerate(ours):
        write(Path(str(number)), name)
        with pytest.raises(UnlearningError, match="a name that this library uses"):
            Lineage(Path(str(number))).check_unused()


def test_each_lineage_has_a_folder_and_one_process_at_a_time(monkeypatch):
    monkeypatch.setattr(lineage_module, "LOCK_SECONDS", 0)
    assert [Lineage.numbered(Path("a/b")).folder.name for _ in range(2)] == ["0", "1"]
    lineage = Lineage(Path("c/d"))
    with lineage.locked(), pytest.raises(UnlearningError, match="Another process"), lineage.locked():
        pass
    assert not lineage.is_locked()


def test_a_file_is_whole_on_disk_before_it_has_its_name_and_its_name_before_the_write_returns(monkeypatch):
    path, synced = Path("a/b/file"), []

    def fsync(file):
        status = os.fstat(file)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_write(path) as file:
        file.write(b"whole")
    assert synced == [(5, False), ("folder", True)]
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError("The disk is full.")
    assert [found.read_bytes() for found in path.parent.iterdir()] == [b"whole"]
