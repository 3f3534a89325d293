import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from lightning_unlearn import Retrain, UnlearningError
from lightning_unlearn.cli import main
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.records.lineage import Lineage
from tests.fixtures.released import stored
from tests.support import files_in, fitted, flip, python


@pytest.fixture
def trainer():
    """Two finished requests, the second of which named a stranger too."""
    trainer, _ = fitted(Retrain(dirpath="lineage", ids="names"), max_epochs=1)
    trainer.unlearn(["p1", "p2"], request_id="T-1")
    trainer.unlearn(["p3", "stranger"], missing="ignore", request_id="T-2\x1b[2J")
    return trainer


def report(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["history", "lineage", "--json", *words]) == status
    return json.loads(capsys.readouterr().out)


def edit_ledger(statement):
    with closing(sqlite3.connect("lineage/ledger.sqlite")) as db, db:
        db.execute(statement)


def test_requests_costs_and_certificates_are_listed(trainer, capsys):
    found = report(capsys)
    assert [(r["ids"], r["ignored"], r["status"], r["certificate"]) for r in found["requests"]] == [
        (2, 0, "done", 1),
        (2, 1, "done", 2),
    ]
    assert [entry["certificate"]["num_forgotten"] for entry in found["certificates"]] == [2, 3]
    assert found["chain_intact"] and all(entry["cost"]["seconds"] > 0 for entry in found["certificates"])

    assert main(["history", "lineage"]) == 0
    text = capsys.readouterr().out
    assert "'T-1'" in text and "intact" in text and "\x1b" not in text


def test_a_receipt_says_what_became_of_one_id(trainer, capsys, monkeypatch):
    monkeypatch.setattr(Ledger, "commit", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(UnlearningError):
        trainer.unlearn(["p4"])
    expected = {
        "p2": ("forgotten", 1),
        "p3": ("forgotten", 2),
        "p4": ("pending", None),
        "p30": ("retained", None),
        "stranger": ("excluded", None),
        "p": ("unknown", None),
        "p300": ("unknown", None),
        "' OR 1=1 --": ("unknown", None),
    }
    for name, outcome in expected.items():
        receipt = report(capsys, "--id", name)["receipt"]
        assert (receipt["status"], receipt["number"]) == outcome

    assert main(["history", "lineage", "--id", "p2"]) == 0
    text = capsys.readouterr().out
    assert "under certificate 1" in text and "p1" not in text


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("DELETE FROM certificates WHERE number = 1", "does not follow"),
        ("DELETE FROM certificates WHERE number = 2", "not in the ledger"),
        ("UPDATE certificates SET json = replace(json, 'T-1', 'T-9')", "does not follow"),
        ("UPDATE requested SET ids = CAST('p8p9' AS BLOB) WHERE request = 1", "not about the ids"),
    ],
)
def test_an_edited_ledger_breaks_the_chain(trainer, capsys, statement, problem):
    edit_ledger(statement)
    found = report(capsys, status=1)
    assert not found["chain_intact"] and problem in " ".join(found["problems"])


def test_an_edited_copy_breaks_the_chain(trainer, capsys):
    copy = Path("lineage/certificates/0002.json")
    copy.write_text(copy.read_text().replace('"num_forgotten": 3', '"num_forgotten": 30'))
    assert "differs from the ledger's copy" in report(capsys, status=1)["problems"][0]


def test_a_damaged_ledger_gives_no_receipt(trainer, capsys):
    ledger = Path("lineage/ledger.sqlite")
    flip(ledger, ledger.read_bytes().index(b"T-1"), 2)
    found = report(capsys, "--id", "p1", status=1)
    assert "receipt" not in found and "ledger.sqlite is damaged" in found["problems"][0]


def test_repair_writes_damaged_and_missing_copies_again(trainer, capsys):
    intact = files_in("lineage")
    flip("lineage/certificates/0001.json", 0, 1)
    Path("lineage/certificates/0002.json").unlink()
    assert "--repair" in report(capsys, status=1)["problems"][0]
    assert report(capsys, "--repair")["chain_intact"] and files_in("lineage") == intact


def test_an_unfinished_erasure_is_a_problem_unless_it_is_running(capsys):
    lineage = Lineage(shutil.copytree(stored("unswept"), Path("lineage")))
    found = report(capsys, "--id", "p4", status=1)
    assert found["receipt"]["status"] == "erasing" and not found["erased"]
    assert "Repeat the request with Ridge" in found["problems"][0]
    assert report(capsys, "--id", "p3", status=1)["receipt"]["status"] == "forgotten"
    with lineage.locked():
        found = report(capsys, "--id", "p4")
    assert (found["receipt"]["status"], found["erased"], found["problems"]) == ("erasing", False, [])
    assert len(report(capsys, status=1)["problems"]) == 1  # the lock's file is no sign of a process


def test_a_wrong_folder_points_to_the_right_one(trainer, capsys):
    assert main(["history", "."]) == 1
    assert "These have one: 'lineage'" in capsys.readouterr().err


def test_history_and_verify_import_no_torch(trainer):
    program = """
import sys
from lightning_unlearn.cli import main
statuses = main(["history", "lineage"]), main(["verify", "lineage/certificates/0001.json"])
print(statuses, "torch" in sys.modules)
"""
    assert python("-c", program).splitlines()[-1] == "(0, 0) False"
