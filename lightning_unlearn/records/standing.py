"""How a ticket stands. It is served once the ledger has all its ids as forgotten, so no kill can lose or repeat one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import chain

import numpy as np

from lightning_unlearn.errors import first_few
from lightning_unlearn.records.contents import Contents
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import Ids, contains, union, without
from lightning_unlearn.records.tickets import Ticket


@dataclass(frozen=True)
class Standing:
    """A ticket as `history` lists it.

    Attributes:
        ignored: How many of its `ids` no recorded fit trained on.
        status: `open`, `due` on its last two days, `overdue` after them, or `served`.
        certificate: The number of the one under which its last rows left the model.
    """

    request_id: str
    received: str
    due: str | None
    ids: int
    ignored: int
    status: str
    certificate: int | None


def ids_of(*tickets: Ticket) -> Ids:
    """The distinct ids of some tickets, as the ledger keeps ids."""
    return union([_joined(tickets)])


def still_open(tickets: Sequence[Ticket], history: History | None) -> list[Ticket]:
    """Those that name an id which is not yet forgotten."""
    if history is None or not tickets:
        return list(tickets)
    served = np.logical_and.reduceat(contains(history.forgotten, _joined(tickets)), _starts(tickets))
    return [ticket for ticket, done in zip(tickets, served, strict=True) if not done]


def days_left(ticket: Ticket) -> float:
    """0 on its last day, and infinite if it has none."""
    return np.inf if ticket.due is None else (date.fromisoformat(ticket.due) - datetime.now(UTC).date()).days


def standings(tickets: Sequence[Ticket], contents: Contents) -> list[Standing]:
    """One for each ticket."""
    if not tickets:
        return []
    history, ids, starts = contents.history, _joined(tickets), _starts(tickets)
    trained = contains(history.trained, ids) | (not history.facts.tracked)
    numbers = np.zeros(len(ids), np.int64)
    for number, covered in contents.covered().items():
        numbers[contains(covered, ids) & trained] = number
    waiting = {ticket.request_id for ticket in still_open(tickets, history)}
    figures = np.add.reduceat(~trained, starts, dtype=np.int64).tolist(), np.maximum.reduceat(numbers, starts).tolist()
    found = []
    for ticket, ignored, number in zip(tickets, *figures, strict=True):
        left, served = days_left(ticket), ticket.request_id not in waiting
        status = "served" if served else "overdue" if left < 0 else "due" if left <= 1 else "open"
        certificate = number if served and number else None
        found.append(
            Standing(ticket.request_id, ticket.received, ticket.due, len(ticket.ids), ignored, status, certificate)
        )
    return found


def batch_size(tickets: Sequence[Ticket], history: History) -> int:
    """How many ids would leave the model. Strangers and those already forgotten hide nobody."""
    ids = without(ids_of(*tickets), history.forgotten)
    return int(contains(history.trained, ids).sum()) if history.facts.tracked else len(ids)


def is_repeat(ticket: Ticket, contents: Contents) -> bool:
    """Whether the ledger's requests of that id, which list only the ids that were new, can be this very one."""
    history, ids = contents.history, ids_of(ticket)
    listed = union(contents.requested[e.number] for e in contents.entries if e.request_id == ticket.request_id)
    return not len(without(listed, ids)) and not len(without(ids, union([history.forgotten, history.pending])))


def open_notice(tickets: Sequence[Ticket]) -> str:
    """What to tell whoever certifies or releases a model while these are open."""
    one, late = len(tickets) == 1, sum(days_left(ticket) < 0 for ticket in tickets)
    count = f"{len(tickets):,} queued {'ticket is' if one else 'tickets are'} still open"
    return (
        f"{count}{f', {late:,} overdue' * bool(late)}: {first_few([ticket.request_id for ticket in tickets])}. The "
        f"certificate does not cover {'its' if one else 'their'} rows. `trainer.unlearn([])` or `lightning-unlearn "
        "unlearn --queued` serves the queue."
    )


def _joined(tickets: Iterable[Ticket]) -> Ids:
    return np.array([text.encode() for text in chain.from_iterable(ticket.ids for ticket in tickets)], np.bytes_)


def _starts(tickets: Sequence[Ticket]) -> list[int]:
    return [0, *np.cumsum([len(ticket.ids) for ticket in tickets[:-1]], dtype=np.int64).tolist()]
