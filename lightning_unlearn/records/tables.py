"""The ledger's tables as lists of rows, in blocks that each have a checksum.

SQLite checks no content, and follows a damaged page or index to other rows without a word. So no query here filters
or joins: a block is read whole, and must hash to what was written. A write touches only its own blocks, and so costs
the same however long the table is.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from xxhash import xxh3_64

FORMAT_VERSION = 2
COLUMNS = {
    "facts": ("name", "value"),
    "trained": ("width", "ids", "counts"),
    "requests": ("number", "request_id", "received", "ids", "ignored", "status", "certificate"),
    "requested": ("request", "width", "ids"),
    "certificates": ("number", "json", "cost", "superseded"),
    "weights": ("digest", "requests"),  # the last row of a digest holds
    "checkpoints": ("path", "relative"),  # and so does that of a path
}
# The columns have no types, so that SQLite converts nothing and returns the very values that were hashed.
_SCHEMA = [
    f"CREATE TABLE {table} ({', '.join(columns)})"
    for table, columns in (COLUMNS | {"checksums": ("json", "checksum")}).items()
]
_BLOCK = 32

Row = tuple[Any, ...]


class Damage(Exception):
    """The file does not hold what was written to it."""


class Unchecked:
    """Tables that are read as they stand, as those of format 1 must be."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def rows(self, table: str) -> list[Row]:
        """All rows, oldest first."""
        return self.db.execute(f"SELECT {', '.join(COLUMNS[table])} FROM {table} ORDER BY rowid").fetchall()

    def newest(self, table: str) -> Iterator[Row]:
        """The rows from the end, for a reader that stops early."""
        return reversed(self.rows(table))


class Tables(Unchecked):
    """The tables within one transaction. `seal` must follow the last write."""

    def __init__(self, db: sqlite3.Connection, sizes: dict[str, int], checksums: dict[str, list[str]]) -> None:
        super().__init__(db)
        self.sizes, self.checksums = sizes, checksums

    @classmethod
    def open(cls, db: sqlite3.Connection) -> Self:
        """The tables that `create` made."""
        schema = {sql for (sql,) in db.execute("SELECT sql FROM sqlite_master")}
        if not schema.issuperset(_SCHEMA):
            raise Damage("its tables are not those of its format")
        match db.execute("SELECT json, checksum FROM checksums").fetchall():
            case [(str() as text, checksum)] if checksum == _checksum([(text,)]):
                return cls(db, **json.loads(text))
        raise Damage("its list of checksums is damaged")

    @classmethod
    def create(cls, db: sqlite3.Connection, content: Mapping[str, Sequence[Row]]) -> Self:
        """Make the tables, in place of any that have their names."""
        for table in COLUMNS:
            db.execute(f"DROP TABLE IF EXISTS {table}")
        for statement in (*_SCHEMA, f"PRAGMA user_version = {FORMAT_VERSION}"):
            db.execute(statement)
        tables = cls(db, dict.fromkeys(COLUMNS, 0), {table: [] for table in COLUMNS})
        for table, rows in content.items():
            tables.append(table, rows)
        return tables

    def rows(self, table: str) -> list[Row]:
        return [row for block in range(len(self.checksums[table])) for row in self._read(table, block)]

    def newest(self, table: str) -> Iterator[Row]:
        for block in reversed(range(len(self.checksums[table]))):
            yield from reversed(self._read(table, block))

    def append(self, table: str, rows: Iterable[Row]) -> None:
        """Add rows at the end."""
        self.put(table, dict(enumerate(rows, self.sizes[table])))

    def put(self, table: str, rows: Mapping[int, Row]) -> None:
        """Set rows by their places, which count from 0 and leave no gap."""
        checksums, blocks = self.checksums[table], dict[int, list[Row]]()
        for place, row in sorted(rows.items()):
            block, offset = divmod(place, _BLOCK)
            if block not in blocks:
                blocks[block] = self._read(table, block) if block < len(checksums) else []
            blocks[block][offset : offset + 1] = [row]
        columns = COLUMNS[table]
        self.db.executemany(
            f"INSERT OR REPLACE INTO {table} (rowid, {', '.join(columns)}) VALUES (?{', ?' * len(columns)})",
            [(place + 1, *row) for place, row in rows.items()],
        )
        # These come from the rows in hand. Read back from the file, they would vouch for any damage there.
        for block, content in blocks.items():
            checksums[block : block + 1] = [_checksum(content)]
            self.sizes[table] = max(self.sizes[table], block * _BLOCK + len(content))

    def clear(self, table: str) -> None:
        """Drop all rows."""
        self.db.execute(f"DELETE FROM {table}")
        self.sizes[table], self.checksums[table] = 0, []

    def seal(self) -> None:
        """Store the checksums, in the same transaction as the rows."""
        text = json.dumps({"sizes": self.sizes, "checksums": self.checksums})
        self.db.execute(
            "INSERT OR REPLACE INTO checksums (rowid, json, checksum) VALUES (1, ?, ?)", (text, _checksum([(text,)]))
        )

    def _read(self, table: str, block: int) -> list[Row]:
        checksums = self.checksums[table]
        limit = _BLOCK + (block == len(checksums) - 1)  # a row beyond the last one is damage too
        query = f"SELECT * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?"
        rows = self.db.execute(query, (block * _BLOCK, limit)).fetchall()
        if _checksum(rows) != checksums[block]:
            raise Damage(f"the table {table!r} does not match its checksum")
        return rows


def _checksum(rows: Sequence[Row]) -> str:
    hasher = xxh3_64()

    def blob(content: bytes) -> list[int]:
        hasher.update(content)
        return [len(content)]

    hasher.update(json.dumps(rows, default=blob).encode())
    return hasher.hexdigest()
