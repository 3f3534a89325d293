"""Tickets, as a fit, a request and `certify` meet them."""

import multiprocessing
import os
import signal
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_unlearn as lu
from lightning_unlearn import RequestQueue, UnlearningError
from lightning_unlearn.records import files, tickets
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.records.lineage import Lineage
from tests.contract.cases import CASES
from tests.support import FEATURES, People, files_in, fitted, flip, in_child, loader, same_bits, trainer_for


def start(name="Ridge", data=None, *callbacks):
    method = CASES[name].method(dirpath="lineage", ids="names")
    return *fitted(method, CASES[name].model(), data, *callbacks, max_epochs=1), RequestQueue("lineage")


def entries():
    return [(e.request_id, e.ids, e.status, e.certificate) for e in Ledger(Path("lineage")).entries()]


def day(offset):
    return datetime.now(UTC).date() + timedelta(offset)


def test_one_run_serves_every_ticket_once():
    trainer, model, queue = start()
    for reference, ids in {"A": ["p1", "p2"], "B": ["p2", "p3"], "C": ["p3"], "D": ["stranger"]}.items():
        queue.add(ids, request_id=reference)
    with pytest.warns(match="'D' name ids that the model was never trained on: 'stranger'"):
        certificate = trainer.unlearn([])
    assert (certificate.num_forgotten, certificate.request_id, queue.open()) == (3, None, [])
    assert entries() == [("A", 2, "done", 1), ("B", 1, "done", 1), ("D", 1, "unmatched", None)]
    assert not tickets.unmarked(Path("lineage"))
    _, fresh = fitted(lu.Ridge(ids="names"), CASES["Ridge"].model(), loader(People(set(range(48)) - {1, 2, 3})))
    assert same_bits(model, fresh)

    queue.add(["p2", "p1"], request_id="A")
    with pytest.raises(UnlearningError, match="none is queued"):
        trainer.unlearn([])
    queue.add(["p4"], request_id="E")
    assert trainer.unlearn([]).request_id == "E"
    queue.add(["p5"], request_id="F")
    assert trainer.unlearn(["p6"], request_id="direct").num_forgotten == 6
    assert entries()[-2:] == [("F", 1, "done", 3), ("direct", 1, "done", 3)]


def test_a_request_id_stands_for_one_set_of_rows():
    trainer, _, queue = start()
    trainer.unlearn(["p1"], request_id="direct")
    first = queue.add(["p2", 7], request_id="W", due="2031-01-31")
    assert queue.add(["7", "p2", "p2"], request_id="W", due="2032-01-01") == first
    before = files_in("lineage")
    for attempt in (
        lambda: queue.add(["p2"], request_id="W"),
        lambda: queue.add(["p1", "p9"], request_id="direct"),
        lambda: trainer.unlearn(["p9"], request_id="W"),
    ):
        with pytest.raises(UnlearningError, match="used already, for other rows"):
            attempt()
    assert files_in("lineage") == before
    queue.add(["p1"], request_id="direct")
    assert queue.open() == [first]


def test_bad_tickets_are_refused_and_damage_is_named():
    trainer, model, queue = start()
    for ids in ("p1", [], [""], ["a\0"], [True], [1.5], ["x" * 1025], ["\udc80"], 5):
        with pytest.raises(UnlearningError):
            queue.add(ids)
    for due in ("31/01/2027", "2027-02-30", "soon", "", 20270131):
        with pytest.raises(UnlearningError, match="as a date"):
            queue.add(["p1"], due=due)
    with pytest.raises(UnlearningError, match="These have one: 'lineage'"):
        RequestQueue(".")
    assert queue.open() == []
    for due in (date(2031, 1, 31), " 2031-01-31 ", "2031-02-01T00:30+02:00"):
        ticket = queue.add(["p1"], due=due)
        assert ticket.due == "2031-01-31"
    path = ticket.path(queue.folder)
    flip(path, path.read_bytes().index(b"p1") + 1, 2)
    for attempt in (lambda: trainer.unlearn([]), lambda: fitted(lu.Ridge(ids="names"), model)):
        with pytest.raises(UnlearningError, match=f"{path.name} is damaged"):
            attempt()


def test_a_file_system_without_links_takes_tickets(monkeypatch):
    def unsupported(*_):
        raise PermissionError

    queue = start()[2]
    monkeypatch.setattr(Path, "hardlink_to", unsupported)
    ticket = queue.add(["p1"], request_id="W")
    with pytest.raises(UnlearningError, match="for other rows"):
        queue.add(["p2"], request_id="W")
    assert queue.open() == [ticket]


def test_the_queue_waits_for_a_batch_or_the_first_deadline():
    trainer, _, queue = start()
    trainer.unlearn(["p0"])
    assert not queue.ready()
    queue.add(["p0", "p1", "stranger"], due=day(5))
    queue.add(["p1", "p2"])
    assert queue.ready() and queue.ready(2) and not queue.ready(3)
    assert queue.ready(3, days_ahead=5) and not queue.ready(3, days_ahead=4)


@pytest.mark.parametrize("name", ["Retrain", "PrivateTraining"])
def test_a_fit_leaves_out_an_open_ticket_and_certify_and_export_name_it(name):
    trainer, model, queue = start(name)
    trainer.unlearn(["p0"])
    queue.add(["p1"], request_id="W-12", due=day(-1))
    people = People(erased={0, 1})
    later = trainer_for(CASES[name].method(ids="names"), max_epochs=1)
    later.fit(model, loader(people), loader(people))
    with pytest.warns(match="1 queued ticket is still open, 1 overdue: 'W-12'"):
        certificate = later.certify()
    assert certificate.num_forgotten == 1 and "still open" in certificate.assumptions[-1]
    with pytest.warns(match="still open.*'W-12'"):
        lu.export(model, certificate, "release")
    assert later.unlearn([]).num_forgotten == 2


@pytest.mark.parametrize("name", ["Ridge", "NaiveBayes", "SISA", "MergedShards"])
def test_an_exact_method_fits_without_the_stored_rows_of_a_ticket(name):
    def new():
        torch.manual_seed(0)
        return CASES[name].model()

    _, model = fitted(CASES[name].method(dirpath="lineage", ids="names"), new(), max_epochs=1)
    RequestQueue("lineage").add(["p1"])
    later, _ = fitted(CASES[name].method(ids="names"), model, loader(People(range(52), erased={1})), max_epochs=1)
    _, fresh = fitted(
        CASES[name].method(dirpath="fresh", ids="names"), new(), loader(People({*range(52)} - {1})), max_epochs=1
    )
    assert same_bits(model, fresh)
    certificate = later.unlearn([])
    assert same_bits(model, fresh) and (certificate.num_forgotten, certificate.num_retained) == (1, 51)


def test_a_fit_that_would_build_on_stored_rows_of_a_ticket_is_refused():
    name = "Newton"
    _, model, queue = start(name)
    queue.add(["p50"])
    fitted(CASES[name].method(ids="names"), model, loader(People(range(52), erased={50})), max_epochs=1)
    queue.add(["p1"], request_id="W")
    with pytest.raises(UnlearningError, match=r"open tickets .*'W'.* Serve the queue first"):
        fitted(CASES[name].method(ids="names"), model, loader(People(range(52))), max_epochs=1)


def test_a_request_about_a_feature_neither_reads_nor_serves_a_ticket():
    _, model, queue = start("Retrain")
    queue.add(["p1"])
    lenient = {"max_steps": 6, "target": 0.99, "min_agreement": None, "max_drop": None}
    ferrari = lu.Ferrari(mask=[False] * (FEATURES - 1) + [True], **lenient, ids="names")
    assert trainer_for(ferrari).unlearn(loader(People(erased={1})), model=model).num_forgotten == 0
    assert len(queue.open()) == 1


def test_tickets_are_taken_while_a_fit_or_a_request_holds_the_lock():
    names = iter(["p1", "p2"])

    def withdraw(*_):
        assert Lineage(Path("lineage")).is_locked()
        assert in_child(RequestQueue("lineage").add, [next(names)]) == 0

    trainer, _, queue = start("Retrain", None, LambdaCallback(on_train_end=withdraw))
    assert trainer.unlearn([]).num_forgotten == 1
    assert [ticket.ids for ticket in queue.open()] == [("p2",)]


def kill_at(owner, name, when=lambda *_: True):
    own = getattr(owner, name)

    def call(*args, **options):
        return os.kill(os.getpid(), signal.SIGKILL) if when(*args) else own(*args, **options)

    setattr(owner, name, call)


def test_twenty_writers_and_a_server_with_kills_lose_and_repeat_nothing():
    trainer, _, queue = start("Ridge", loader(People(range(100))))
    context = multiprocessing.get_context("fork")
    gate, tidying = context.Barrier(21), (Path, "unlink", lambda path: path.name.endswith(files.PARTIAL))
    deaths = [None, (os, "fsync"), (Path, "hardlink_to"), tidying, (files, "sync_folder")]

    def write(number):
        gate.wait()
        queue.add(["p99"], request_id="shared")
        queue.add([f"p{number}"], request_id=f"first-{number}")
        if death := deaths[number % 5]:
            kill_at(*death)
        queue.add([f"p{20 + number}", f"p{40 + number}"], request_id=f"second-{number}")

    def serve(*death):
        kill_at(*death)
        trainer.unlearn([])

    writers = [context.Process(target=write, args=(number,)) for number in range(20)]
    for writer in writers:
        writer.start()
    queue.add(["p98"], request_id="early")
    gate.wait()
    for death in ((Ledger, "record_requests"), (Ledger, "commit"), (Lineage, "sweep")):
        assert in_child(serve, *death) == -signal.SIGKILL
    for writer in writers:
        writer.join()
    assert Counter(writer.exitcode for writer in writers) == {0: 4, -signal.SIGKILL: 16}
    known = {ticket.request_id for ticket in queue.open()} | {entry[0] for entry in entries()}
    whole = {f"second-{number}" for number in range(20) if number % 5 not in (1, 2)}
    assert known == {"early", "shared", *whole, *(f"first-{number}" for number in range(20))}

    for number in range(20):  # whoever got no answer asks again
        queue.add([f"p{20 + number}", f"p{40 + number}"], request_id=f"second-{number}")
    certificate = trainer.unlearn([])
    served = Counter((reference, status) for reference, _, status, _ in entries())
    assert len(served) == served.total() == 42 and {status for _, status in served} == {"done"}
    _, fresh = fitted(lu.Ridge(ids="names"), CASES["Ridge"].model(), loader(People(range(60, 98))))
    certificate.verify(fresh)
    assert certificate.num_forgotten == 62 and queue.open() == []


def test_a_known_id_with_padding_is_refused_and_not_served_as_a_stranger():
    data = People(range(12))
    data.names[:3] = ["17", "Doe, J", "Doe"]
    trainer, _, queue = start(data=loader(data))
    for slip in ("p4 ", "p4\r", "\ufeffp4", "p4,p5", "p4 p5", "['p4']", "017", "17.0", " Doe, J"):
        with pytest.raises(UnlearningError, match=r"not trained on .* but on"):
            queue.add([slip])
    with pytest.raises(UnlearningError, match="list of ids"):
        queue.add({"id": "p4"})
    assert queue.open() == []
    for ids in (["Doe, J"], torch.tensor([17]), [Path("p4")], ["Roe, R"]):
        queue.add(ids)
    with pytest.warns(match="never trained on: 'Roe, R'"):
        assert trainer.unlearn([]).num_forgotten == 3
    with pytest.raises(UnlearningError, match="Cannot read"):
        RequestQueue("x" * 300)


def test_a_backup_without_empty_files_loses_and_repeats_no_ticket():
    trainer, _, queue = start()
    queue.add(["p1"], request_id="A")
    trainer.unlearn([])
    queue.add(["p2"], request_id="B")
    for path, content in files_in("lineage/queue").items():
        if not content:
            path.unlink()
    trainer.unlearn([])
    assert entries() == [("A", 1, "done", 1), ("B", 1, "done", 2)]
