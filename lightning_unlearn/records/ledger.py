"""The SQLite file that holds a lineage's trained ids, requests, costs and certificates."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.files import atomic_write
from lightning_unlearn.records.history import Facts, History, Scheme
from lightning_unlearn.records.idsets import Counts, Ids, contains, union

FORMAT_VERSION = 1
FILE_NAME = "ledger.sqlite"

_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trained (width INTEGER NOT NULL, ids BLOB NOT NULL, counts BLOB NOT NULL);
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, request_id TEXT, received TEXT NOT NULL, ids INTEGER NOT NULL, ignored INTEGER NOT NULL,
    status TEXT NOT NULL, certificate INTEGER
);
CREATE TABLE requested (request INTEGER NOT NULL, width INTEGER NOT NULL, ids BLOB NOT NULL);
CREATE TABLE certificates (number INTEGER PRIMARY KEY, json TEXT NOT NULL, cost TEXT NOT NULL, superseded TEXT);
CREATE TABLE weights (digest TEXT PRIMARY KEY, requests INTEGER NOT NULL);
CREATE TABLE checkpoints (path TEXT PRIMARY KEY, relative TEXT NOT NULL);
"""
_BLOB_BYTES = 1 << 26  # SQLite refuses a blob of a gigabyte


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
class Issued:
    """A certificate, with what stays off it. `superseded` is the time of the first later `fit`."""

    number: int
    certificate: Certificate
    cost: dict[str, Any]
    superseded: str | None


def now() -> str:
    """The time as every record states it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Ledger:
    """A lineage's ledger. Each method is one transaction, and no connection outlives it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME

    def exists(self) -> bool:
        """Whether the folder has a ledger."""
        return self.path.is_file()

    def create(self, history: History, weights: Sequence[str] = ()) -> None:
        """Start the ledger from the facts and trained ids of `history`. The file appears whole or not at all."""
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript(_SCHEMA)
            with db:
                _write_facts(db, asdict(history.facts))
                _write_trained(db, history.trained, history.counts)
                db.executemany("INSERT INTO weights VALUES (?, 0)", [(digest,) for digest in weights])
            with atomic_write(self.path) as file:
                file.write(db.serialize())

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            # SQLite's default rollback journal works on network file systems, where WAL does not.
            with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", uri=True, timeout=60)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise UnlearningError(
                        f"{self.path} has format {version}, and this release reads up to format {FORMAT_VERSION}. "
                        "Upgrade lightning_unlearn."
                    )
                yield db
        except sqlite3.Error as error:
            raise UnlearningError(
                f"Cannot use the ledger {self.path}: {error}. Free some space if the disk is full, or restore the "
                "file from a backup if it is damaged."
            ) from error

    def facts(self) -> Facts:
        """The facts alone, which is quick at any size."""
        with self._transaction() as db:
            return _read_facts(db)

    def history(self) -> History:
        """All that a request or a fit needs to know."""
        with self._transaction() as db:
            history = History(_read_facts(db))
            parts = [
                (np.frombuffer(ids, f"S{width}"), np.frombuffer(counts, "<u4"))
                for width, ids, counts in db.execute("SELECT width, ids, counts FROM trained ORDER BY rowid")
            ]
            if parts:
                history.trained = np.concatenate([ids for ids, _ in parts])
                history.counts = np.concatenate([counts for _, counts in parts], dtype=np.int64)
            history.forgotten = _requested(db, "status != 'pending'")
            history.pending = _requested(db, "status = 'pending'")
            for (ticket,) in db.execute("SELECT request_id FROM requests WHERE status = 'pending' ORDER BY number"):
                history.pending_request_id = ticket or history.pending_request_id
            if latest := db.execute("SELECT number, json FROM certificates ORDER BY number DESC LIMIT 1").fetchone():
                history.requests, history.certificate = latest[0], Certificate.from_json(latest[1])
            return history

    def update(self, *, weights: Mapping[str, int] | None = None, **facts: Any) -> None:
        """Change some facts, and note how many requests the models with these digests have been through."""
        with self._transaction() as db:
            _write_facts(db, facts)
            _write_weights(db, weights or {})

    def record_fit(self, trained: tuple[Ids, Counts] | None, **facts: Any) -> None:
        """Note that training is about to go on, which supersedes the certificate. `None` keeps the trained ids."""
        with self._transaction() as db:
            _write_facts(db, facts)
            if trained is not None:
                _write_trained(db, *trained)
            db.execute(
                "UPDATE certificates SET superseded = coalesce(superseded, ?) "
                "WHERE number = (SELECT max(number) FROM certificates)",
                (now(),),
            )

    def record_request(self, ids: Ids, request_id: str | None, ignored: int) -> None:
        """Record withdrawn ids before any work starts. `ignored` of them were never trained on."""
        status = "pending" if ignored < len(ids) else "unmatched"
        with self._transaction() as db:
            number = db.execute(
                "INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, NULL)",
                (request_id, now(), len(ids), ignored, status),
            ).lastrowid
            db.executemany(
                "INSERT INTO requested VALUES (?, ?, ?)",
                ((number, ids.itemsize, ids[part].tobytes()) for part in _blobs(ids)),
            )

    def commit(
        self,
        number: int,
        certificate: Certificate,
        cost: Mapping[str, Any],
        trained: tuple[Ids, Counts] | None = None,
        **facts: Any,
    ) -> None:
        """Finish every pending request under one certificate. `None` keeps the trained ids."""
        with self._transaction() as db:
            if trained is not None:
                _write_trained(db, *trained)
            db.execute(
                "INSERT INTO certificates VALUES (?, ?, ?, NULL)", (number, certificate.to_json(), json.dumps(cost))
            )
            db.execute("UPDATE requests SET status = 'done', certificate = ? WHERE status = 'pending'", (number,))
            db.execute("INSERT OR REPLACE INTO weights VALUES (?, ?)", (facts["checkpoint_weights"], number))
            _write_facts(db, facts)

    def record_checkpoint(self, path: str, relative: str, weights: Mapping[str, int]) -> None:
        """Note a checkpoint that the user's Trainer wrote. Either path finds it if only one of the two is moved."""
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", (path, relative))
            _write_weights(db, weights)

    def checkpoints(self) -> list[tuple[str, str]]:
        """The paths that `record_checkpoint` was given."""
        with self._transaction() as db:
            return db.execute("SELECT path, relative FROM checkpoints").fetchall()

    def requests_behind(self, weights: str) -> int | None:
        """How many requests the model with this digest has been through, or `None` if it is not of this lineage."""
        with self._transaction() as db:
            row = db.execute("SELECT requests FROM weights WHERE digest = ?", (weights,)).fetchone()
            return int(row[0]) if row else None

    def entries(self, row_id: str | None = None) -> list[Entry]:
        """All requests in order, or those that withdrew one id."""
        with self._transaction() as db:
            entries = [Entry(*row) for row in db.execute("SELECT * FROM requests ORDER BY number")]
            if row_id is None:
                return entries
            wanted = np.array([row_id.encode(errors="surrogateescape")])
            numbers = {
                number
                for number, width, ids in db.execute("SELECT request, width, ids FROM requested")
                if contains(np.frombuffer(ids, f"S{width}"), wanted)[0]
            }
            return [entry for entry in entries if entry.number in numbers]

    def issued(self) -> list[Issued]:
        """All certificates in order."""
        with self._transaction() as db:
            return [
                Issued(number, Certificate.from_json(text), json.loads(cost), superseded)
                for number, text, cost, superseded in db.execute("SELECT * FROM certificates ORDER BY number")
            ]

    def covered_by(self, certificate: int) -> Ids:
        """The ids whose digest that certificate carries."""
        with self._transaction() as db:
            return _requested(db, "certificate = ?", certificate)


def _read_facts(db: sqlite3.Connection) -> Facts:
    fields = {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM facts")}
    fields["scheme"] = fields["scheme"] and Scheme(**fields["scheme"])
    return Facts(**fields)


def _write_facts(db: sqlite3.Connection, facts: Mapping[str, Any]) -> None:
    rows = [(name, json.dumps(value, default=asdict)) for name, value in facts.items()]
    db.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)


def _write_weights(db: sqlite3.Connection, weights: Mapping[str, int]) -> None:
    # The first count stays: saving old weights again does not make them clean.
    db.executemany("INSERT OR IGNORE INTO weights VALUES (?, ?)", weights.items())


def _write_trained(db: sqlite3.Connection, ids: Ids, counts: Counts) -> None:
    db.execute("DELETE FROM trained")
    db.executemany(
        "INSERT INTO trained VALUES (?, ?, ?)",
        ((ids.itemsize, ids[part].tobytes(), counts[part].astype("<u4").tobytes()) for part in _blobs(ids)),
    )


def _requested(db: sqlite3.Connection, condition: str, *values: object) -> Ids:
    rows = db.execute(
        f"SELECT width, requested.ids FROM requested JOIN requests ON request = number WHERE {condition}", values
    )
    by_width: dict[int, list[bytes]] = {}
    for width, ids in rows:
        by_width.setdefault(width, []).append(ids)
    return union(np.frombuffer(b"".join(blobs), f"S{width}") for width, blobs in by_width.items())


def _blobs(ids: Ids) -> Iterator[slice]:
    size = _BLOB_BYTES // max(ids.itemsize, 4)
    return (slice(start, start + size) for start in range(0, len(ids), size))
