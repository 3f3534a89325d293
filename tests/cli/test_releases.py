"""From `request` to `verify-export`, in a shell."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import lightning_unlearn as lu
from lightning_unlearn.cli import main
from tests.contract.cases import CASES
from tests.recipes.commands import run, unlearn
from tests.recipes.test_commands import PROBE, config
from tests.releases.keys import write_keys
from tests.support import fitted, python

CONTROL = "p\x1b[2J\x07\x9b\r\u202e"


@pytest.fixture
def trainer():
    return fitted(lu.Ridge(dirpath="lineage", ids="names"), CASES["Ridge"].model())[0]


def day(offset):
    return datetime.now(UTC).date() + timedelta(offset)


def history(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["history", "lineage", "--json", *words]) == status
    return json.loads(capsys.readouterr().out)


def test_from_a_ticket_to_a_verified_release():
    options = config("Ridge", PROBE)
    run("fit", *options)
    Path("people.csv").write_text("name,patient_id\nx,p3\ny,p17\n")
    run("request", "lineage", "--forget", "people.csv", "--request-id", "W-1", "--due", day(9))
    run("unlearn", *options, "--queued", "--min-batch=3", status=3)
    run("request", "lineage", "--id", "p4")
    deletion, _ = unlearn(*options, "--queued", "--min-batch=3")
    assert deletion.num_forgotten == 3

    run("fit", *options, "--ckpt-path=latest", "--data.rows=56")
    run("request", "lineage", "--id", "p5", "--request-id", "W-3")
    write_keys()
    with pytest.warns(match="still open"):
        report = json.loads(run("certify", *options, "--json"))
        printed = run("export", *options, "--output=release", "--private-key=key.pem")
    assert report["open_tickets"] == ["W-3"] and lu.Certificate.load(report["certificate_path"]).renews(deletion)
    assert "Ridge promises nothing" in printed and "0002.json" in printed
    verdict = json.loads(run("verify-export", "release", "--public-key=key.pub", "--json"))
    assert verdict["certificate"] == report["certificate"] and verdict["signature_checked"] and verdict["model_checked"]
    assert "No signature was checked" in run("verify_export", "release")
    write_keys()
    assert run("verify-export", "release", "--public-key=key.pub", status=1).count("\n") == 1


def test_request_imports_nothing_heavy(trainer):
    script = (
        "import sys; from lightning_unlearn.cli import main;"
        "assert main(['request', 'lineage', '--id', 'p1', '--request-id', 'W', '--due', '2031-01-31']) == 0;"
        "assert not {'torch', 'numpy', 'scipy', 'lightning'} & sys.modules.keys()"
    )
    assert "'W', for 1 id," in python("-c", script)
    assert trainer.unlearn([]).request_id == "W"


def test_history_shows_what_is_open_due_and_overdue_and_each_receipt(trainer, capsys):
    assert "No ticket is overdue" in run("history", "lineage", "--overdue")
    for name, ids, left in [("open", "p1 p2", 2), ("due", "p2", 0), ("overdue", "p3 stranger", -1)]:
        run("request", "lineage", "--id", *ids.split(), "--request-id", name, "--due", day(left))
    tickets = history(capsys)["tickets"]
    assert sorted((t["request_id"], t["status"], t["ignored"]) for t in tickets) == [
        ("due", "due", 0),
        ("open", "open", 0),
        ("overdue", "overdue", 1),
    ]
    assert "Tickets: 3 open, 0 served." in run("history", "lineage")
    assert [ticket["request_id"] for ticket in history(capsys, "--overdue", status=1)["tickets"]] == ["overdue"]
    for words in (["--id", "p1"], ["--request-id", "open"]):
        assert history(capsys, *words)["receipt"]["status"] == "queued"

    with pytest.warns(match="never trained on"):
        trainer.unlearn([])
    assert history(capsys, "--overdue")["tickets"] == []
    for ticket in tickets:
        receipt = history(capsys, "--request-id", ticket["request_id"])["receipt"]
        assert (receipt["status"], receipt["number"], receipt["received"]) == ("forgotten", 1, ticket["received"])
    text = run("history", "lineage", "--request-id", "due")
    assert "under certificate 1" in text and "overdue" not in text and "p2" not in text


def test_bad_input_gets_one_line(trainer):
    run("request", "lineage", "--id", "p1", "--request-id", "W")
    fitted(lu.Ridge(dirpath="positions"), CASES["Ridge"].model())
    Path("ids.txt").write_text("1\n")
    for message, words in {
        "as a date": ["request", "lineage", "--id", "p2", "--due", "31.1.27"],
        "for other rows": ["request", "lineage", "--id", "p2", "--request-id", "W"],
        "not a folder with a ledger": ["request", "nowhere", "--id", "p2"],
        "positions": ["request", "positions", "--forget", "ids.txt"],
        "No ticket or request": ["history", "lineage", "--request-id", "X"],
        "certificate.json is missing": ["verify-export", "lineage"],
    }.items():
        complaint = run(*words, status=1)
        assert message in complaint and complaint.count("\n") == 1
    assert not Path("nowhere").exists()


def test_control_characters_never_reach_the_terminal(trainer, recwarn):
    printed = [run("request", "lineage", "--id", CONTROL, "p1", "--request-id", CONTROL), run("history", "lineage")]
    certificate = trainer.unlearn([])
    replace(certificate, assumptions=(CONTROL,), leftovers=(CONTROL,)).save("handed.json")
    with pytest.raises(lu.UnlearningError) as caught:
        trainer.unlearn([CONTROL + "x"])
    printed += [
        *(
            run("history", "lineage", *words)
            for words in ([], ["--json"], ["--id", CONTROL], ["--request-id", CONTROL])
        ),
        run("verify", "handed.json"),
        run("verify", CONTROL, status=1),
        run("request", "lineage", "--id", "p2", "--request-id", CONTROL, status=1),
        run("request", "lineage", "--forget", CONTROL, status=1),
        run("history", "lineage", CONTROL, status=2),
        run("history", "lineage", f"--re={CONTROL}", status=2),
        run("unlearn", CONTROL, status=2),
        str(caught.value),
        str(recwarn.pop(UserWarning).message),
    ]
    for text in printed:
        assert text.replace("\n", "").isprintable() and ("\\x1b" in text or "\\u001b" in text), text
