import os
import random
import shutil
import signal
import sqlite3
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import Certificate, Retrain, Ridge, UnlearningError
from lightning_unlearn.records import contents, tables
from lightning_unlearn.records.contents import Withdrawn
from lightning_unlearn.records.files import now
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.ledger import Ledger
from tests.fixtures.released import probe_on_a_layer, stored
from tests.support import Net, files_in, fitted, flip, in_child, loader, trainer_for

CERTIFICATE = Certificate.load(stored("ridge") / "certificates/0001.json")


def ledger_of(requests):
    """Finished requests, and then a pending one."""
    ledger, ids = Ledger(Path("lineage")), np.array([b"p%02d" % row for row in range(99)])
    ledger.create(History(Facts("Ridge", {}), ids, np.ones(99, np.int64)), ["start"])
    for number in range(1, requests + 1):
        ledger.record_requests([Withdrawn(ids[number : number + 1], f"T-{number}", 0, now())])
        ledger.commit(
            number, CERTIFICATE, {}, checkpoint_weights=f"weights-{number}", state={"mark": f"state-{number}"}
        )
    ledger.record_requests([Withdrawn(ids[-2:], "last", 0, now())])
    ledger.record_checkpoint("/old.ckpt", "../old.ckpt", {"old": 0})
    return ledger


def readings(ledger):
    return [
        lambda: repr(ledger.history()) + ledger.facts().secret,
        lambda: repr(ledger.contents()),
        lambda: [ledger.requests_behind(digest) for digest in ("start", "weights-1", "old", "other")],
        ledger.checkpoints,
    ]


def execute(script):
    with closing(sqlite3.connect("lineage/ledger.sqlite")) as db:
        db.executescript(script)


def released(name="ridge"):
    return Ledger(shutil.copytree(stored(name), Path("lineage")))


def test_a_flipped_bit_changes_no_reading_or_is_named():
    ledger, draw = ledger_of(2), random.Random(0)
    expected, content, refused = [read() for read in readings(ledger)], ledger.path.read_bytes(), 0
    headers = [page + place for page in range(4096, len(content), 4096) for place in range(12)]
    for place in [*range(16, 112), *headers, *draw.sample([n for n, byte in enumerate(content) if byte], 200)]:
        flip(ledger.path, place, bits := 1 << draw.randrange(8))
        for read, right in zip(readings(ledger), expected, strict=True):
            try:
                assert read() == right, (place, bits)
            except UnlearningError as error:
                assert str(ledger.path) in str(error)
                refused += 1
        flip(ledger.path, place, bits)
    assert refused > 300


@pytest.mark.parametrize(
    "script",
    [
        *(f"DELETE FROM {table} WHERE rowid = (SELECT max(rowid) FROM {table})" for table in tables.COLUMNS),
        "INSERT INTO requested VALUES (1, 3, CAST('p50' AS BLOB))",
        "DELETE FROM checksums",
        "DROP TABLE checksums",
        "PRAGMA user_version = 1",
        "PRAGMA user_version = 0",
    ],
)
def test_rows_cannot_vanish_nor_the_checks_be_switched_off(script):
    ledger = ledger_of(1)
    execute(script)
    with pytest.raises(UnlearningError, match=r"ledger\.sqlite is damaged"):
        ledger.contents()


def test_a_write_does_not_vouch_for_damage():
    ledger = ledger_of(1)
    execute("UPDATE requested SET ids = CAST('p09' AS BLOB) WHERE request = 1")
    with pytest.raises(UnlearningError, match="damaged"):
        ledger.record_requests([Withdrawn(np.array([b"p50"]), None, 0, now())])
    ledger.update(swept=True)
    with pytest.raises(UnlearningError, match="damaged"):
        ledger.history()


def test_tables_span_blocks_and_outlast_a_vacuum(monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK", 2)
    ledger = ledger_of(5)
    ledger.record_requests([Withdrawn(np.array([b"stranger"]), "unmatched", 1, now())])
    ledger.record_requests([Withdrawn(np.array([b"p50"]), None, 0, now())])
    execute("VACUUM")
    history = ledger.history()
    assert history.forgotten.tolist() == [b"p01", b"p02", b"p03", b"p04", b"p05", b"stranger"]
    assert (history.pending.tolist(), history.pending_request_id) == ([b"p50", b"p97", b"p98"], "last")
    ledger.commit(6, CERTIFICATE, {}, checkpoint_weights="weights-1")
    ledger.update(weights={"weights-1": 0})
    assert [entry.certificate for entry in ledger.entries()] == [1, 2, 3, 4, 5, 6, None, 6]
    assert [ledger.requests_behind(digest) for digest in ("start", "weights-1", "weights-5")] == [0, 6, 5]


def test_replaced_state_leaves_no_trace():
    assert b"state-1" not in ledger_of(2).path.read_bytes()


def test_a_new_fact_needs_no_new_format(monkeypatch):
    @dataclass
    class Later(Facts):
        novelty: int = 7

    ledger = ledger_of(1)
    monkeypatch.setattr(contents, "Facts", Later)
    assert ledger.facts().novelty == 7
    ledger.update(novelty=8)
    assert ledger.facts().novelty == 8


def test_the_first_write_migrates_and_keeps_every_value():
    ledger = released("pending")
    before = [read() for read in readings(ledger)]
    ledger.update()
    with closing(sqlite3.connect(ledger.path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)  # which the first release refuses to read
    assert [read() for read in readings(ledger)] == before


def die_migrating(ledger):
    tables.Tables.seal = lambda self: (self.db.execute("PRAGMA cache_size = 0"), os.kill(os.getpid(), signal.SIGKILL))
    ledger.update()


def test_a_kill_during_the_migration_leaves_format_1():
    ledger = released()
    before, content = repr(ledger.contents()), ledger.path.read_bytes()
    assert in_child(die_migrating, ledger) == -signal.SIGKILL
    assert repr(ledger.contents()) == before and ledger.path.read_bytes() == content
    ledger.update()
    assert repr(ledger.contents()) == before


def test_a_refused_request_does_not_migrate():
    released()
    before = files_in("lineage")
    with pytest.raises(UnlearningError, match="never trained on"):
        trainer_for(Ridge(dirpath="lineage", ids="names")).unlearn(["stranger"], model=probe_on_a_layer())
    assert files_in("lineage") == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"p3\0p30", b"p2\0p30"),  # a trained id
        (b"\1\0\0\0" * 48, b"\1\0\0\0" * 47 + b"\3\0\0\0"),  # a count
        (b"\2p3", b"\2p7"),  # the withdrawn id
        (b"done", b"dond"),
        (b'"seconds"', b'"secondr"'),
        (b"trackedtrue", b"trackeetrue"),
        (b'"num_retained": 47', b'"num_retained": 46'),
        (b'"request_id": "first"', b'"request_id": "firsu"'),
    ],
)
def test_damage_to_format_1_is_not_sealed(old, new):
    ledger = released()
    content = ledger.path.read_bytes()
    assert old in content
    ledger.path.write_bytes(damaged := content.replace(old, new))
    for action in (ledger.history, ledger.update):
        with pytest.raises(UnlearningError, match=r"ledger\.sqlite is damaged"):
            action()
    assert ledger.path.read_bytes() == damaged


def test_a_damaged_ledger_does_not_make_its_model_look_new():
    trainer, model = fitted(Retrain(ids="names"), max_epochs=1)
    trainer.unlearn(["p1"])
    path = Path("checkpoints/unlearning/0/ledger.sqlite")
    flip(path, path.read_bytes().index(b"secret"), 1)
    (unstamped := Net()).load_state_dict(model.state_dict())
    for candidate in (model, unstamped):
        with pytest.raises(UnlearningError, match=r"0/ledger\.sqlite is damaged"):
            trainer_for(Retrain(ids="names")).fit(candidate, loader())


def test_a_request_mends_a_copy_but_keeps_another_ledgers():
    trainer, _ = fitted(Retrain(dirpath="lineage", ids="names"), max_epochs=1)
    first, path = trainer.unlearn(["p1"]), Path("lineage/certificates/0001.json")
    replace(first, request_digest="0" * 64, model_digest="0" * 64).save(path)
    with pytest.raises(UnlearningError, match=r"did not issue .*0001\.json"):
        trainer.unlearn(["p2"])
    replace(first, num_retained=46).save(path)
    trainer.unlearn(["p2"])
    assert Certificate.load(path) == first
