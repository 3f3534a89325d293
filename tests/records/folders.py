"""A lineage's folder, written without a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_unlearn import Certificate
from lightning_unlearn.records.contents import Withdrawn
from lightning_unlearn.records.history import Facts, History, Scheme
from lightning_unlearn.records.lineage import Lineage
from tests.fixtures.released import stored

CERTIFICATE = Certificate.load(stored("ridge") / "certificates/0001.json")
TRAINED = np.array([b"a", b"b", b"c", b"d"]), np.array([1, 2, 3, 70_000])


def ids(*names):
    return np.array(names, "S")


def withdraw(lineage, *names, request_id=None, ignored=0):
    lineage.ledger.record_requests([Withdrawn(ids(*names), request_id, ignored, "today")])


def finish(lineage, trained=None, swept=True, **changes):
    history = lineage.ledger.history()
    links = {
        "request_digest": history.digest_request(history.pending),
        "previous": history.certificate and history.certificate.digest,
    }
    certificate, number = replace(CERTIFICATE, **links | changes), history.requests + 1
    facts = {"checkpoint": lineage.checkpoint(number).name, "checkpoint_weights": f"clean {number}", "swept": swept}
    lineage.ledger.commit(number, certificate, {"seconds": number}, trained, **facts)
    certificate.save(lineage.certificate(number))
    return certificate


def after_two_requests():
    lineage = Lineage(Path("deep/lineage"))
    lineage.ledger.create(History(Facts("Ridge", {}, scheme=Scheme(False, 4, {})), *TRAINED), ["start"])
    for name in "ab":
        withdraw(lineage, name)
        finish(lineage)
    return lineage
