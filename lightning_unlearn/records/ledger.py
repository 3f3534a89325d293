"""The SQLite file that holds a lineage's trained ids, requests, costs and certificates."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, astuple, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records import migration
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.contents import (
    Contents,
    Entry,
    Issued,
    Withdrawn,
    pending_entries,
    read_facts,
    read_history,
    since_request,
)
from lightning_unlearn.records.files import LEDGER_FILE, NEEDS_LOCKS, atomic_write, now, sync_folder
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import NO_IDS, Counts, Ids
from lightning_unlearn.records.tables import FORMAT_VERSION, Damage, Tables, Unchecked

_BLOB_BYTES = 1 << 26  # SQLite refuses a blob of a gigabyte


class Ledger:
    """A lineage's ledger. Each method is one transaction, and no connection outlives it.

    Whatever is read is checked. A ledger of format 1 is read as it stands, and migrated by the first write.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / LEDGER_FILE

    def exists(self) -> bool:
        """Whether the folder has a ledger."""
        return self.path.is_file()

    def create(self, history: History, weights: Sequence[str] = ()) -> None:
        """Start the ledger from the facts and trained ids of `history`. The file appears whole or not at all."""
        with atomic_write(self.path) as file, self._connection(Path(file.name)) as db:
            db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
            tables = Tables.create(db, {"weights": [(digest, 0) for digest in weights]})
            _write_facts(tables, asdict(history.facts))
            _write_trained(tables, history.trained, history.counts)
            tables.seal()

    @contextmanager
    def _connection(self, path: Path) -> Iterator[sqlite3.Connection]:
        try:
            if not path.is_file():  # SQLite would make one, unless given a URI, which a UNC path does not survive
                raise Damage("it is missing")
            # SQLite's default rollback journal works on network file systems, where WAL does not.
            with closing(sqlite3.connect(path.absolute(), timeout=60)) as db, db:
                # Replaced values are overwritten, since a method's old state may depend on forgotten rows.
                db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA cell_size_check = ON")
                yield db
        except Damage as error:
            raise UnlearningError(f"The ledger {self.path} is damaged: {error}. Restore it from a backup.") from error
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:  # a damaged name or length gives the last two
            raise UnlearningError(f"Cannot use the ledger {self.path}: {error}. {_remedy(error)}") from error

    def _is_format_1(self, db: sqlite3.Connection) -> bool:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise UnlearningError(
                f"{self.path} has format {version}, and this release reads up to format {FORMAT_VERSION}. "
                "Upgrade lightning_unlearn. If no later release wrote it, it is damaged: restore it from a backup."
            )
        if version < 1:
            raise Damage("it states no format")
        if version == 1:
            migration.check_structure(db)
        return bool(version == 1)

    @contextmanager
    def _reading(self) -> Iterator[Unchecked]:
        with self._connection(self.path) as db:
            db.execute("BEGIN")
            if self._is_format_1(db):
                with migration.unchecked(db) as tables:
                    yield tables
            else:
                yield Tables.open(db)

    @contextmanager
    def _writing(self) -> Iterator[Tables]:
        with self._connection(self.path) as db:
            db.execute("BEGIN IMMEDIATE")
            tables = migration.migrate(db, self.path.parent) if self._is_format_1(db) else Tables.open(db)
            yield tables
            tables.seal()
        sync_folder(self.path.parent)  # as `synchronous = EXTRA` would, but that fails on a mount without the call

    def facts(self) -> Facts:
        """The facts alone, which is quick at any size."""
        with self._reading() as tables:
            return read_facts(tables)

    def history(self) -> History:
        """All that a request or a fit needs to know."""
        with self._reading() as tables:
            if not isinstance(tables, Tables):
                migration.check_agreement(tables, self.path.parent)
            return read_history(tables)

    def contents(self) -> Contents:
        """Every request and certificate. This checks every table, also those that it does not return."""
        with self._reading() as tables:
            if not isinstance(tables, Tables):
                migration.check_agreement(tables, self.path.parent)
            tables.rows("weights")
            tables.rows("checkpoints")
            return Contents.read(tables)

    def salvage(self) -> Contents:
        """The contents without any check, to say what damage has touched. Nothing may rest on them."""
        with self._connection(self.path) as db, migration.unchecked(db) as tables:
            return Contents.read(tables)

    def update(self, *, weights: Mapping[str, int] | None = None, **facts: Any) -> None:
        """Change some facts, and note how many requests the models with these digests have been through."""
        with self._writing() as tables:
            _write_facts(tables, facts)
            _write_weights(tables, weights or {})

    def record_fit(self, trained: tuple[Ids, Counts] | None, **facts: Any) -> None:
        """Note that training is about to go on, which supersedes the certificate. `None` keeps the trained ids."""
        with self._writing() as tables:
            _write_facts(tables, facts)
            if trained is not None:
                _write_trained(tables, *trained)
            current = since_request(takewhile(lambda row: row[3] is None, tables.newest("certificates")))
            tables.put(
                "certificates",
                {number - 1: (number, text, cost, now()) for number, text, cost, _ in current},
            )

    def record_rows(self, trained: tuple[Ids, Counts]) -> None:
        """Replace the trained ids, which a stream has added to."""
        with self._writing() as tables:
            _write_trained(tables, *trained)

    def record_requests(self, requests: Sequence[Withdrawn]) -> None:
        """Record withdrawn ids before any work starts."""
        with self._writing() as tables:
            numbered = list(enumerate(requests, tables.sizes["requests"] + 1))
            entries = (Entry(n, r.request_id, r.received, len(r.ids), r.ignored, r.status, None) for n, r in numbered)
            tables.append("requests", map(astuple, entries))
            blobs = ((number, r.ids[part]) for number, r in numbered for part in _blobs(r.ids))
            tables.append("requested", [(number, ids.itemsize, ids.tobytes()) for number, ids in blobs])

    def renew(self, number: int, certificate: Certificate) -> None:
        """Add a certificate that serves no request."""
        with self._writing() as tables:
            _append_certificate(self.path, tables, number, certificate, {"seconds": 0.0})

    def commit(
        self,
        number: int,
        certificate: Certificate,
        cost: Mapping[str, Any],
        trained: tuple[Ids, Counts] | None = None,
        **facts: Any,
    ) -> None:
        """Finish every pending request under one certificate. `None` keeps the trained ids."""
        with self._writing() as tables:
            _append_certificate(self.path, tables, number, certificate, cost)
            if trained is not None:
                _write_trained(tables, *trained)
            done = [replace(entry, status="done", certificate=number) for entry in pending_entries(tables)]
            tables.put("requests", {entry.number - 1: astuple(entry) for entry in done})
            tables.append("weights", [(facts["checkpoint_weights"], number)])
            _write_facts(tables, facts)

    def record_checkpoint(self, path: str, relative: str, weights: Mapping[str, int]) -> None:
        """Note a checkpoint that the user's Trainer wrote. Either path finds it if only one of the two is moved."""
        with self._writing() as tables:
            if _look_up(tables, "checkpoints", path) != relative:
                tables.append("checkpoints", [(path, relative)])
            _write_weights(tables, weights)

    def checkpoints(self) -> list[tuple[str, str]]:
        """The paths that `record_checkpoint` was given."""
        with self._reading() as tables:
            return list(dict(tables.rows("checkpoints")).items())

    def requests_behind(self, weights: str) -> int | None:
        """How many requests the model with this digest has been through, or `None` if it is not of this lineage."""
        with self._reading() as tables:
            requests = _look_up(tables, "weights", weights)
            return None if requests is None else int(requests)

    def entries(self, row_id: str | None = None) -> list[Entry]:
        """All requests in order, or those that withdrew one id."""
        contents = self.contents()
        return contents.entries if row_id is None else contents.naming(row_id)

    def issued(self, last: int | None = None) -> list[Issued]:
        """All certificates in order, or the `last` few."""
        with self._reading() as tables:
            return [Issued.of(row) for row in islice(tables.newest("certificates"), last)][::-1]

    def covered_by(self, certificate: int) -> Ids:
        """The ids whose digest that certificate carries."""
        return self.contents().covered().get(certificate, NO_IDS)


def _remedy(error: Exception) -> str:
    code = getattr(error, "sqlite_errorname", "")
    if code.startswith("SQLITE_IOERR") and code.endswith("LOCK"):
        return NEEDS_LOCKS
    if code == "SQLITE_BUSY":  # which is also what SQLite makes of "no locks available"
        return f"Close any program that has it open. If none has, its lock cannot be had. {NEEDS_LOCKS}"
    return "Free some space if the disk is full, or restore the file from a backup if it is damaged."


def _append_certificate(path: Path, tables: Tables, number: int, new: Certificate, cost: Mapping[str, Any]) -> None:
    if number != tables.sizes["certificates"] + 1:
        raise UnlearningError(f"The ledger {path} was replaced during the request. Make it again.")
    tables.append("certificates", [(number, new.to_json(), json.dumps(cost), None)])


def _look_up(tables: Unchecked, table: str, key: str) -> Any:
    return next((value for name, value in tables.newest(table) if name == key), None)


def _write_facts(tables: Tables, facts: Mapping[str, Any]) -> None:
    places = {name: place for place, (name, _) in enumerate(tables.rows("facts"))}
    rows = {name: (name, json.dumps(value, default=asdict)) for name, value in facts.items()}
    tables.put("facts", {places.setdefault(name, len(places)): row for name, row in rows.items()})


def _write_weights(tables: Tables, weights: Mapping[str, int]) -> None:
    # The first count stays: saving old weights again does not make them clean.
    tables.append("weights", [row for row in weights.items() if _look_up(tables, "weights", row[0]) is None])


def _write_trained(tables: Tables, ids: Ids, counts: Counts) -> None:
    tables.clear("trained")
    parts = _blobs(ids)
    tables.append("trained", [(ids.itemsize, ids[p].tobytes(), counts[p].astype("<u4").tobytes()) for p in parts])


def _blobs(ids: Ids) -> Iterator[slice]:
    size = _BLOB_BYTES // max(ids.itemsize, 4)
    return (slice(start, start + size) for start in range(0, len(ids), size))
