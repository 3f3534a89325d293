"""What the ledger's rows mean, and whether they agree with each other."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.history import Facts, History, Scheme
from lightning_unlearn.records.idsets import NO_IDS, Counts, Ids, contains, union
from lightning_unlearn.records.tables import Row, Unchecked


@dataclass(frozen=True)
class Entry:
    """One request as the ledger lists it. `status` is `pending`, `done`, or `unmatched` if it named no trained row."""

    number: int
    request_id: str | None
    received: str
    ids: int
    ignored: int
    status: str
    certificate: int | None


@dataclass(frozen=True)
class Withdrawn:
    """The ids of one request that are new to the ledger. `ignored` of them were never trained on."""

    ids: Ids
    request_id: str | None
    ignored: int
    received: str

    @property
    def status(self) -> str:
        """That of its `Entry`."""
        return "pending" if self.ignored < len(self.ids) else "unmatched"


@dataclass(frozen=True)
class Issued:
    """A certificate, with what stays off it. `superseded` is the time of the first later `fit`."""

    number: int
    certificate: Certificate
    cost: dict[str, Any]
    superseded: str | None

    @classmethod
    def of(cls, row: Row) -> Self:
        """From a row of the table of certificates."""
        number, text, cost, superseded = row
        return cls(number, Certificate.from_json(text), json.loads(cost), superseded)


@dataclass(frozen=True)
class Contents:
    """A whole ledger at one moment. `requested` has each request's ids, by its number."""

    history: History
    entries: list[Entry]
    requested: dict[int, Ids]
    issued: list[Issued]

    @classmethod
    def read(cls, tables: Unchecked) -> Self:
        """Read every request and every certificate."""
        parts: dict[int, list[Row]] = {}
        for row in tables.rows("requested"):
            parts.setdefault(row[0], []).append(row)
        entries = [Entry(*row) for row in tables.rows("requests")]
        requested = {entry.number: _ids(parts.get(entry.number, [])) for entry in entries}
        return cls(read_history(tables), entries, requested, list(map(Issued.of, tables.rows("certificates"))))

    def naming(self, row_id: str) -> list[Entry]:
        """The requests that withdrew an id."""
        wanted = np.array([row_id.encode(errors="surrogateescape")])
        return [entry for entry in self.entries if contains(self.requested[entry.number], wanted)[0]]

    def covered(self) -> dict[int, Ids]:
        """The ids whose digest each certificate carries, by its number."""
        parts: dict[int, list[Ids]] = {}
        for entry in self.entries:
            if entry.certificate is not None:
                parts.setdefault(entry.certificate, []).append(self.requested[entry.number])
        return {number: union(ids) for number, ids in parts.items()}

    def chain_problems(self) -> Iterator[str]:
        """One sentence for each certificate that is out of order, or not about its requests."""
        covered, previous, deletion = self.covered(), None, None
        for expected, issued in enumerate(self.issued, 1):
            number, certificate = issued.number, issued.certificate
            if number != expected or certificate.previous != previous:
                yield f"Certificate {number}: It does not follow the one before it, which was changed or removed."
            elif certificate.request_digest != self.history.digest_request(covered.get(number, NO_IDS)):
                yield f"Certificate {number}: It is not about the ids that the ledger lists for it."
            elif certificate.descends_from and not (deletion and certificate.renews(deletion)):
                yield f"Certificate {number}: It does not repeat the claim of the latest request before it."
            previous, deletion = certificate.digest, deletion if certificate.descends_from else certificate
        if max(covered, default=0) > self.history.requests:
            yield lost(self.history.issued + 1)


def lost(number: int) -> str:
    """The problem of a ledger that has gone back in time."""
    return f"Certificate {number} was issued, but is not in the ledger. Restore the latest ledger."


def read_facts(tables: Unchecked) -> Facts:
    """A field that has no row keeps its default, so a new one needs no new format."""
    fields = {name: json.loads(value) for name, value in tables.rows("facts")}
    fields["scheme"] = fields["scheme"] and Scheme(**fields["scheme"])
    return Facts(**fields)


def read_history(tables: Unchecked) -> History:
    """Of the requests and certificates, this reads only the latest."""
    history = History(read_facts(tables))
    history.trained, history.counts = _trained(tables.rows("trained"))
    pending = {entry.number: entry.request_id for entry in pending_entries(tables)}
    requested = tables.rows("requested")
    history.forgotten = _ids(row for row in requested if row[0] not in pending)
    history.pending = _ids(row for row in requested if row[0] in pending)
    history.pending_request_id = next(filter(None, pending.values()), None)
    if latest := list(since_request(tables.newest("certificates")))[::-1]:
        history.requests = latest[0][0]
        history.certificate, *history.renewals = (Issued.of(row).certificate for row in latest)
    return history


def since_request(newest: Iterable[Row]) -> Iterator[Row]:
    """Rows of certificates, newest first, down to that of the latest request."""
    for row in newest:
        yield row
        if '"descends_from"' not in row[1] or not Issued.of(row).certificate.descends_from:
            return


def pending_entries(tables: Unchecked) -> Iterator[Entry]:
    """The pending requests, newest first. A commit finishes them all, so none is older than a finished one."""
    for row in tables.newest("requests"):
        entry = Entry(*row)
        if entry.status == "done":
            return
        if entry.status == "pending":
            yield entry


def _trained(rows: list[Row]) -> tuple[Ids, Counts]:
    ids = [np.frombuffer(ids, f"S{width}") for width, ids, _ in rows]
    counts = [np.frombuffer(counts, "<u4") for _, _, counts in rows]
    return (np.concatenate(ids), np.concatenate(counts, dtype=np.int64)) if rows else (NO_IDS, np.empty(0, np.int64))


def _ids(requested: Iterable[Row]) -> Ids:
    by_width: dict[int, list[bytes]] = {}
    for _, width, ids in requested:
        by_width.setdefault(width, []).append(ids)
    return union(np.frombuffer(b"".join(blobs), f"S{width}") for width, blobs in by_width.items())
