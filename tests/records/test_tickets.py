"""A ticket is on disk once it is taken, and counts as served only when the ledger has all its ids."""

import errno
import os
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from lightning_unlearn import UnlearningError
from lightning_unlearn.records import tickets
from lightning_unlearn.records.files import write_once
from lightning_unlearn.records.queue import RequestQueue
from lightning_unlearn.records.standing import standings
from tests.records.folders import after_two_requests, finish, withdraw


@pytest.fixture
def lineage():
    return after_two_requests()


def day(ahead):
    return datetime.now(UTC).date() + timedelta(ahead)


def test_each_ticket_stands_by_all_of_its_ids(lineage):
    queue = RequestQueue(lineage.folder)
    given = [(["a", "b", "x"], None), (["a", "c"], -1), (["b"], -1), (["d", "y", "z"], 0), (["c"], 1), (["d"], 2)]
    for number, (ids, ahead) in enumerate([*given, (["x"], None)]):
        queue.add(ids, request_id=number, due=None if ahead is None else day(ahead).isoformat())
    withdraw(lineage, "c", "x", ignored=1)
    assert [ticket.request_id for ticket in queue.open()] == ["0", "1", "3", "4", "5", "6"]
    every = tickets.stored(lineage.folder)
    assert [one.status for one in standings(every, lineage.ledger.contents())[1:6]] == [
        *("overdue", "served", "due", "due", "open")
    ]
    finish(lineage)
    found = [
        (one.ignored, one.status == "served", one.certificate) for one in standings(every, lineage.ledger.contents())
    ]
    assert found == [
        *((1, True, 2), (0, True, 3), (0, True, 2), (2, False, None), (0, True, 3), (0, False, None), (1, True, None))
    ]
    tickets.mark_served(lineage.folder, every[:3])
    assert tickets.unmarked(lineage.folder) == every[3:] and queue.open() == [every[3], every[5]]


def test_any_one_id_keeps_a_ticket_open_and_a_later_format_is_not_read(lineage, monkeypatch):
    queue = RequestQueue(lineage.folder)
    ticket = queue.add(["A", "a", "b"])
    assert queue.open() == [ticket]
    monkeypatch.setattr(tickets, "FORMAT_VERSION", 0)
    with pytest.raises(UnlearningError, match="Upgrade"):
        queue.open()


def test_the_queue_is_ready_for_a_batch_a_deadline_or_an_unfinished_run(lineage):
    queue = RequestQueue(lineage.folder)
    assert not queue.ready()
    queue.add(["a", "x"], due=day(9))
    assert (queue.ready(), queue.ready(2)) == (True, False)
    queue.add(["c", "d"], due=day(2))
    assert [queue.ready(2), queue.ready(3, days_ahead=0), queue.ready(3, days_ahead=2)] == [True, False, True]
    withdraw(lineage, "c")
    assert queue.ready(9)
    finish(lineage, swept=False)
    assert queue.ready(9)


def test_a_request_id_never_stands_for_other_rows(lineage):
    queue = RequestQueue(lineage.folder)
    withdraw(lineage, "c", request_id="direct")
    first = queue.add(["d"], request_id="queued")
    for ids, request_id in [(["c", "d"], "direct"), (["a"], "direct"), (["c"], "queued")]:
        with pytest.raises(UnlearningError, match="used already"):
            queue.add(ids, request_id=request_id)
    assert queue.add(["d"], request_id="queued", due=day(1)) == first == tickets.find(lineage.folder, "queued")
    assert tickets.find(lineage.folder, "direct") is None
    assert queue.add(["a", "c"], request_id="direct").ids == ("a", "c")


@pytest.mark.parametrize("ids", ["ab", 7, [], [True], [1.5], [" "], ["a\0"], ["x" * 1025], ["\ud800"]])
def test_ids_that_could_not_be_served_are_not_taken(ids):
    assert tickets.Ticket.new([7, "x" * 1024], None, "2027-01-31T23:30-01:00").due == "2027-02-01"
    with pytest.raises(UnlearningError):
        tickets.Ticket.new(ids, None, None)


def test_a_ticket_that_cannot_be_written_or_read_is_never_passed_over():
    ticket, folder = tickets.Ticket.new(["p17"], "T-1", None), Path()
    path = tickets.store(folder, ticket).path(folder)
    path.write_text(path.read_text().replace("p17", "p16"))
    with pytest.raises(UnlearningError, match="is damaged"):
        tickets.unmarked(folder)
    path.unlink(), path.mkdir()
    with pytest.raises(UnlearningError, match="Cannot read the ticket"):
        tickets.unmarked(folder)
    Path("file").touch()
    with pytest.raises(UnlearningError, match="NOT queued"):
        tickets.store(Path("file"), ticket)
    with pytest.raises(UnlearningError, match="Cannot read the queue"):
        tickets.unmarked(Path("file"))
    with pytest.raises(UnlearningError, match="not a folder with a ledger"):
        RequestQueue(folder)


@pytest.mark.parametrize("links", [True, False])
def test_the_first_writer_wins_and_its_file_is_on_disk(monkeypatch, links):
    def fsync(file):
        synced.append("folder" if stat.S_ISDIR(os.fstat(file).st_mode) else os.fstat(file).st_size)

    def no_link(*_):
        raise OSError(errno.EPERM, "This mount has no links.")

    path, synced = Path("queue/file"), []
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "hardlink_to", Path.hardlink_to if links else no_link)
    write_once(path, b"first")
    assert synced == [5, "folder", "folder"]
    write_once(path, b"second")
    assert path.read_bytes() == b"first" and not list(path.parent.glob("*.partial"))
