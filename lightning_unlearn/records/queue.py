"""A lineage's queue. The ledger's modules come late, since adding a ticket can do without their NumPy."""

import os
import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import date
from pathlib import Path

from lightning_unlearn.errors import UnlearningError, check_count, first_few
from lightning_unlearn.records import tickets
from lightning_unlearn.records.files import LEDGER_FILE
from lightning_unlearn.records.tickets import Ticket


class RequestQueue:
    """The withdrawals that wait in a lineage's folder, until `trainer.unlearn([])` serves them all in one run.

    Any number of processes may add to it, also during a `fit` or a request. It needs no torch.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        if not _has(self.folder, "lock"):  # or a first fit is starting there
            require_ledger(self.folder)

    def add(self, ids: Iterable[str | int], *, request_id: str | None = None, due: str | date | None = None) -> Ticket:
        """Queue a withdrawal, and return once it is on disk. Repeating it returns the first ticket.

        Args:
            ids: The ids to forget.
            request_id: Your own reference, for the receipt. By default a random one.
            due: The last day to serve it, in UTC: a date, or text such as "2027-01-31".

        Raises:
            UnlearningError: On bad input, or if the request id stands for other ids already.
        """
        ticket = Ticket.new(ids, request_id, due)
        self._refuse_slips(ticket)
        taken = not ticket.path(self.folder).exists() and self._differs_from_ledger(ticket)
        if taken or (kept := tickets.store(self.folder, ticket)).ids != ticket.ids:
            raise other_rows(ticket.request_id)
        return kept

    def open(self) -> list[Ticket]:
        """The tickets that have not been served, oldest first."""
        if not (every := tickets.unmarked(self.folder)):
            return []
        from lightning_unlearn.records.lineage import Lineage
        from lightning_unlearn.records.standing import still_open

        return still_open(every, Lineage(self.folder).read())

    def ready(self, min_batch: int = 1, *, days_ahead: int = 1) -> bool:
        """Whether `min_batch` trained ids are waiting, or a ticket's last day is at most `days_ahead` days away."""
        min_batch, days_ahead = check_count("min_batch", min_batch), check_count("days_ahead", days_ahead, least=0)
        from lightning_unlearn.records.lineage import Lineage
        from lightning_unlearn.records.standing import batch_size, days_left, still_open

        if (history := Lineage(self.folder).read()) is None:
            return False
        waiting = still_open(tickets.unmarked(self.folder), history)
        if len(history.pending) or not history.facts.swept:  # an interrupted run, which holds up every `fit`
            return True
        return bool(waiting) and (
            min_batch == 1 or min(map(days_left, waiting)) <= days_ahead or batch_size(waiting, history) >= min_batch
        )

    def _refuse_slips(self, ticket: Ticket) -> None:
        """A mistyped id would be served as a stranger's, and its rows would stay. Only odd ids cost a look-up."""
        odd = {text: meant for text in ticket.ids if (meant := _readings(text))}
        if not odd:
            return
        from lightning_unlearn.records.lineage import Lineage

        if (history := Lineage(self.folder).read()) is None:
            return
        texts = list({*odd, *(text for meant in odd.values() for text in meant)})
        known = {text for text, trained in zip(texts, history.was_trained_on(texts), strict=True) if trained}
        for text, meant in odd.items():
            if text not in known and (near := sorted(meant & known)):
                raise UnlearningError(
                    f"The model was not trained on {text!r:.60}, but on {first_few(near)}. Nothing was recorded: give "
                    "each id on its own, and exactly as the data set has it."
                )

    def _differs_from_ledger(self, ticket: Ticket) -> bool:
        """Whether a request that was never queued had this id and other rows. A busy ledger is not waited for."""
        path, query, used = (self.folder / LEDGER_FILE).absolute(), "SELECT 1 FROM requests WHERE request_id = ?", False
        if path.exists():  # a read-only URI would not do: SQLite refuses that of a UNC path
            with suppress(sqlite3.Error), closing(sqlite3.connect(path, timeout=0.1)) as db:
                used = db.execute(query, (ticket.request_id,)).fetchone() is not None
        if not used:
            return False
        from lightning_unlearn.records.ledger import Ledger
        from lightning_unlearn.records.standing import is_repeat

        return not is_repeat(ticket, Ledger(self.folder).contents())


def require_ledger(folder: Path) -> None:
    """Refuse a folder that is no lineage's, and name any nearby that is."""
    if not _has(folder, LEDGER_FILE):
        nearby = [*folder.glob(f"*/{LEDGER_FILE}"), *folder.glob(f"checkpoints/*/*/{LEDGER_FILE}")]
        hint = f" These have one: {first_few(sorted(str(path.parent) for path in nearby))}." if nearby else ""
        raise UnlearningError(f"{folder} is not a folder with a ledger.{hint}")


def other_rows(request_id: str) -> UnlearningError:
    """The refusal of a request id that is taken."""
    return UnlearningError(
        f"The request id {request_id!r} was used already, for other rows. Nothing was recorded: use a new request id."
    )


def _has(folder: Path, name: str) -> bool:
    try:
        return (folder / name).is_file()
    except OSError as error:
        raise UnlearningError(f"Cannot read {folder}: {error.strerror}.") from error


def _readings(text: str) -> set[str]:
    """What else an id may mean that was pasted with its padding or its neighbours, or went through a spreadsheet."""
    padding = " \t\r\n\xa0\u200b\ufeff'\"[]"
    parts = {text.strip(padding), *(part.strip(padding) for part in re.split(r"[,;\s]", text))}
    return (parts | {re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", part) for part in parts}) - {text, ""}
