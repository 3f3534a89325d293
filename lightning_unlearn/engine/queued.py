"""The queue's open tickets, as a fit and a request meet them."""

from contextlib import suppress

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_unlearn.engine.algorithm import Algorithm
from lightning_unlearn.engine.needs import Loop
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records import tickets
from lightning_unlearn.records.contents import Withdrawn
from lightning_unlearn.records.files import now
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import Ids, name_some, union, without
from lightning_unlearn.records.queue import other_rows
from lightning_unlearn.records.standing import ids_of, still_open
from lightning_unlearn.records.tickets import Ticket


def open_tickets(run: Run) -> list[Ticket]:
    """As rank 0 sees them, on every rank."""
    return run.ranks.on_zero(lambda: still_open(tickets.unmarked(run.lineage.folder), run.history))


def close_tickets(run: Run) -> None:
    """After a commit. Rank 0 calls this, and the next commit makes up for a kill."""
    with suppress(UnlearningError):  # the request is done, whatever has been queued meanwhile
        unmarked = tickets.unmarked(run.lineage.folder)
        tickets.mark_served(run.lineage.folder, set(unmarked) - set(still_open(unmarked, run.history)))


def barred_ids(run: Run, algorithm: Algorithm) -> Ids:
    """What a fit must not train on: the forgotten ids, and those of open tickets."""
    history, waiting = run.history, open_tickets(run)
    if not waiting:
        return history.forgotten
    barred = union([history.forgotten, ids_of(*waiting)])
    names = first_few([ticket.request_id for ticket in waiting])
    keeps_stored = algorithm.needs.loop is Loop.OWN and not algorithm.needs.withholds
    if keeps_stored and history.count_rows(barred) > history.count_rows(history.forgotten):
        raise UnlearningError(
            f"The open tickets {names} name rows that {algorithm.name} has stored, and this fit would build on them. "
            "Serve the queue first, with `trainer.unlearn([])` or `lightning-unlearn unlearn --queued`."
        )
    rank_zero_info(f"This fit leaves out the rows of the open tickets {names}.")
    return barred


def new_parts(history: History, queued: list[Ticket], own: Ids, request_id: str | None) -> list[Withdrawn]:
    """The tickets and then the call's `own` ids, each less those that the ledger or an earlier one of them has."""
    recorded, taken, parts = union([history.forgotten, history.pending]), set[bytes](), []

    def add(ids: Ids, reference: str | None, received: str) -> None:
        if len(new := without(ids, recorded)):
            ignored = len(without(new, history.trained)) if history.facts.tracked else 0
            parts.append(Withdrawn(new, reference, ignored, received))

    for ticket in queued:
        ids = ids_of(ticket)
        add(ids[[name not in taken for name in ids.tolist()]], ticket.request_id, ticket.received)
        taken.update(ids.tolist())
    if strange := [part for part in parts if part.ignored]:
        rank_zero_warn(
            f"The tickets {first_few([part.request_id for part in strange])} name ids that the model was never trained "
            f"on: {name_some(without(union(part.ids for part in strange), history.trained))}. They are kept out of "
            "later training. If one is misspelt, queue it again."
        )
    add(without(own, ids_of(*queued)), request_id, now())
    return parts


def check_request_id(run: Run, request_id: str | None, ids: Ids) -> None:
    """Refuse a request that takes a ticket's reference for other rows."""
    if request_id is not None and len(ids):
        ticket = tickets.find(run.lineage.folder, request_id)
        if ticket is not None and ids_of(ticket).tolist() != ids.tolist():
            raise other_rows(request_id)
