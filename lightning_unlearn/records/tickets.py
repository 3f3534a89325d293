"""Withdrawals that wait to be served, one file each. Writing one takes no lock, and needs only the standard library."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime
from numbers import Integral
from pathlib import Path, PurePath
from typing import Any, Self
from uuid import UUID

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.files import MAX_ID_BYTES, now, write_once

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Ticket:
    """One queued withdrawal. It never changes: the ledger alone says whether it has been served.

    Attributes:
        ids: Distinct, and in order.
        received: When it was queued, in ISO 8601.
        due: The last day to serve it, in UTC and ISO 8601.
    """

    request_id: str
    ids: tuple[str, ...]
    received: str
    due: str | None

    @classmethod
    def new(cls, ids: Iterable[str | int], request_id: str | None, due: str | date | None) -> Self:
        """A ticket of this moment. Whatever would later stop the queue from being served is refused here."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids  # an array or a tensor
        if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
            raise UnlearningError(f"`ids` must be a list of ids, but got {ids!r:.60}.")
        texts = tuple(sorted({_text("An id", value) for value in ids}))
        if not texts:
            raise UnlearningError("The request is empty. Name at least one id.")
        reference = f"Q-{secrets.token_hex(6)}" if request_id is None else _text("A request id", request_id)
        return cls(reference, texts, now(), None if due is None else _day(due).isoformat())

    def path(self, folder: Path) -> Path:
        """Its file in a lineage's folder."""
        return _path(folder, self.request_id)


def store(folder: Path, ticket: Ticket) -> Ticket:
    """Put a ticket on disk, and return it, or else the one that has its request id already."""
    fields = {"format_version": FORMAT_VERSION, **asdict(ticket)}
    try:
        if not (path := ticket.path(folder)).exists():
            _mark(folder, ticket).unlink(missing_ok=True)  # of a deleted ticket with the same request id
        write_once(path, json.dumps(fields | {"checksum": _checksum(fields)}).encode())
    except OSError as error:
        raise UnlearningError(f"The request was NOT queued. Cannot write in {folder}: {error.strerror}.") from error
    return _read(path)


def find(folder: Path, request_id: str) -> Ticket | None:
    """The ticket with that request id."""
    return _read(path) if (path := _path(folder, request_id)).exists() else None


def stored(folder: Path) -> list[Ticket]:
    """Every ticket of a lineage, oldest first."""
    return _read_all(_paths(folder))


def unmarked(folder: Path) -> list[Ticket]:
    """Those that may be open, so that a request does not read the ones that were served."""
    marks = {mark.name for mark in _listing(folder / "queue" / "served")}
    return _read_all(path for path in _paths(folder) if path.stem not in marks)


def mark_served(folder: Path, served: Iterable[Ticket]) -> None:
    """Spare later requests the reading of these. A mark that is lost costs only that."""
    for ticket in served:
        with suppress(OSError):
            _mark(folder, ticket).parent.mkdir(exist_ok=True)
            _mark(folder, ticket).touch()


def _mark(folder: Path, ticket: Ticket) -> Path:
    return folder / "queue" / "served" / ticket.path(folder).stem


def _paths(folder: Path) -> list[Path]:
    return [path for path in _listing(folder / "queue") if path.suffix == ".json" and path.name[0] != "."]


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:  # `glob` would take a folder that it may not read for an empty one
        raise UnlearningError(f"Cannot read the queue in {folder}: {error.strerror}.") from error


def _read_all(paths: Iterable[Path]) -> list[Ticket]:
    return sorted(map(_read, paths), key=lambda ticket: (ticket.received, ticket.request_id))


def _path(folder: Path, request_id: str) -> Path:
    return folder / "queue" / f"{_checksum(request_id)}.json"  # a request id may be any text


def _read(path: Path) -> Ticket:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("it does not match its checksum")
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise UnlearningError(f"The ticket {path} has format {version}. Upgrade lightning_unlearn.")
        return Ticket(**fields | {"ids": tuple(fields["ids"])})
    except OSError as error:
        raise UnlearningError(f"Cannot read the ticket {path}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UnlearningError(
            f"The ticket {path} is damaged. Restore it from a backup, or delete it and queue that request again."
        ) from error


def _checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _text(what: str, value: object) -> str:
    value = value.as_posix() if isinstance(value, PurePath) else value
    if isinstance(value, bool) or not isinstance(value, str | Integral | UUID):
        raise UnlearningError(f"{what} is a whole number or text, but got {value!r:.60}.")
    text = str(value)
    with suppress(UnicodeError):
        if text.strip() and "\0" not in text and len(text.encode()) <= MAX_ID_BYTES:
            return text
    raise UnlearningError(f"{what} must be Unicode text of 1 to {MAX_ID_BYTES:,} bytes, but got {text!r:.60}.")


def _day(due: object) -> date:
    with suppress(ValueError, OverflowError):
        due = datetime.fromisoformat(due.strip()) if isinstance(due, str) else due
        if isinstance(due, datetime):
            return (due.astimezone(UTC) if due.tzinfo else due).date()
        if isinstance(due, date):
            return due
    raise UnlearningError(f"Cannot read {due!r:.60} as a date. Write the year, month and day, as in 2027-01-31.")
