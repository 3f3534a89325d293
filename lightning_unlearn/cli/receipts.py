"""What became of one id or one ticket, in words that name no other."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.contents import Contents, Entry
from lightning_unlearn.records.standing import Standing, standings
from lightning_unlearn.records.tickets import Ticket

Receipt = tuple[dict[str, Any], list[str]]

_SENTENCES = {
    "forgotten": "was withdrawn on {received}, and forgotten on {forgotten} under certificate {number}.",
    "erasing": "was withdrawn on {received}, and left the model under certificate {number}, but is NOT erased yet.",
    "pending": "was withdrawn on {received}, but is NOT forgotten yet. `trainer.unlearn([])` finishes the request.",
    "queued": "was withdrawn on {received}, but is NOT forgotten yet: its ticket is open.",
    "excluded": "was withdrawn on {received}. No recorded fit trained on it, and it is kept out of later ones.",
    "retained": "is NOT forgotten: the model was trained on it, and no request has named it.",
    "unknown": "is in no request, and not among the rows recorded as trained on.",
}


def row_receipt(contents: Contents, tickets: list[Ticket], row_id: str, erased: bool) -> Receipt:
    """For one id, by the first request that named it."""
    history = contents.history
    (trained,) = history.was_trained_on([row_id])
    request = next(iter(contents.naming(row_id)), None)
    ticket = next((ticket for ticket in tickets if row_id in ticket.ids), None)
    if request is None:
        status = "queued" if ticket else "retained" if trained else "unknown"
    elif history.facts.tracked and not trained:
        status = "excluded"
    else:
        status = "pending" if request.certificate is None else "forgotten"
    first = request or ticket
    fields = {"id": row_id, "received": first and first.received, "request_id": first and first.request_id}
    return _receipt(contents, repr(row_id), fields, status, request.certificate if request else None, erased)


def ticket_receipt(contents: Contents, tickets: list[Ticket], request_id: str, erased: bool) -> Receipt:
    """For one ticket, or else for the latest request that was served directly under that id."""
    queued = standings([ticket for ticket in tickets if ticket.request_id == request_id], contents)
    found: Sequence[Standing | Entry] = queued or [
        entry for entry in contents.entries if entry.request_id == request_id
    ]
    if not found:
        raise UnlearningError(f"No ticket or request has the request id {request_id!r}.")
    request, due = found[-1], queued[0].due if queued else None
    if request.status in ("served", "done", "unmatched"):
        status = "excluded" if request.certificate is None else "forgotten"
    else:
        status = "queued" if queued else "pending"
    fields = {"request_id": request_id, "received": request.received, "due": due}
    counts = {"ids": request.ids, "ignored": request.ignored}
    subject = f"Request {request_id!r}, for {request.ids:,} id{'s' * (request.ids > 1)},"
    report, lines = _receipt(contents, subject, fields | counts, status, request.certificate, erased)
    lines[0] += f" Its last day: {due}." * bool(due)
    lines[0] += f" No recorded fit trained on {request.ignored:,} of its ids." * (0 < request.ignored < request.ids)
    return report, lines


def _receipt(
    contents: Contents, subject: str, fields: dict[str, Any], status: str, number: int | None, erased: bool
) -> Receipt:
    number = number if status == "forgotten" else None
    if number == contents.history.requests and not erased:
        status = "erasing"
    certificate = next((entry.certificate for entry in contents.issued if entry.number == number), None)
    receipt = fields | {"status": status, "forgotten": certificate and certificate.created, "number": number}
    receipt["certificate"] = certificate and asdict(certificate)
    lines = [f"{subject} {_SENTENCES[status].format(**receipt)}", *(["", str(certificate)] if certificate else [])]
    return {"receipt": receipt}, lines
