"""A ledger of format 1 has no checksums, so each value that can be held against another must be."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import UnlearningError
from lightning_unlearn.records.ledger import Ledger
from tests.fixtures.released import FOLDERS, stored


def released(name):
    Path("lineage").mkdir()
    shutil.copytree(stored(name) / "certificates", "lineage/certificates")
    shutil.copy(stored(name) / "ledger.sqlite", "lineage")
    return Ledger(Path("lineage"))


def execute(statement, *values):
    with closing(sqlite3.connect("lineage/ledger.sqlite")) as db, db:
        return db.execute(statement, values).fetchall()


def set_fact(name, value):
    execute("UPDATE facts SET value = ? WHERE name = ?", value, name)


def set_count(name, count):
    ((width, ids, counts),) = execute("SELECT * FROM trained")
    counts = np.frombuffer(counts, "<u4").copy()
    counts[np.frombuffer(ids, f"S{width}") == name] = count
    execute("UPDATE trained SET counts = ?", counts.tobytes())


def rename(old, new):
    ((ids,),) = execute("SELECT ids FROM trained")
    execute("UPDATE trained SET ids = ?", ids.replace(old, new))


def refused(ledger, message):
    for action in (ledger.history, ledger.contents, ledger.update):
        with pytest.raises(UnlearningError, match=f"is damaged: .*{message}"):
            action()


@pytest.mark.parametrize("name", FOLDERS)
def test_what_the_release_wrote_agrees_with_itself(name):
    assert released(name).history().certificate.num_forgotten > 0


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("ridge", lambda: rename(b"p47", b"p46"), "out of order"),
        ("ridge", lambda: rename(b"p1\0", b"p0\0"), "out of order"),
        ("ridge", lambda: set_count(b"p5", 0), "out of order"),
        ("ridge", lambda: execute("UPDATE trained SET counts = substr(counts, 5)"), "match their counts"),
        ("pending", lambda: rename(b"p4\0", b"p3a"), "request 2 names ids"),
        ("pending", lambda: execute("UPDATE requests SET ids = 2 WHERE number = 2"), "request 2 does not"),
        ("pending", lambda: execute("UPDATE requests SET status = 'done'"), "request 2 does not"),
        ("pending", lambda: execute("UPDATE requests SET ignored = 1 WHERE number = 2"), "request 2 does not"),
        ("ridge", lambda: execute("UPDATE weights SET requests = 0"), "latest clean checkpoint"),
        ("ridge", lambda: set_fact("checkpoint", '"clean-0003.ckpt"'), "latest clean checkpoint"),
        ("unswept", lambda: execute("UPDATE certificates SET cost = '{}' WHERE number = 1"), "lacks its seconds"),
        ("ridge", lambda: set_fact("method", '"Ridgd"'), "its method"),
        ("ridge", lambda: set_fact("assumptions", '["Another."]'), "its assumptions"),
        ("ridge", lambda: set_fact("scheme", '{"positionr": false}'), "makes no sense"),
        ("ridge", lambda: set_count(b"p5", 2), "counts of rows"),
        ("pending", lambda: set_count(b"p3", 2), "counts of rows"),
        ("pending", lambda: rename(b"p9\0", b"") or execute("UPDATE trained SET counts = substr(counts, 5)"), "rows"),
    ],
)
def test_a_value_that_contradicts_another_is_not_sealed(name, damage, message):
    ledger = released(name)
    damage()
    refused(ledger, message)


def test_more_rows_than_were_retained_are_no_damage_after_a_later_fit_or_with_retain():
    ledger = released("pending")
    set_count(b"p5", 2)
    assert ledger.history().counts.sum() == 49
    set_count(b"p3", 2)
    execute("UPDATE certificates SET superseded = 'later'")
    assert ledger.history().counts.sum() == 50


def test_a_damaged_index_is_found():
    ledger = released("ridge")
    ledger.path.write_bytes(ledger.path.read_bytes().replace(b"adopted", b"adoptee", 1))
    refused(ledger, "index")


def test_a_ledger_with_checksums_cannot_pass_for_one_without():
    ledger = released("ridge")
    ledger.update()
    execute("PRAGMA user_version = 1")
    refused(ledger, "not those of its format")
