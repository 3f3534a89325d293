"""List a lineage's requests, costs, certificates and open tickets, and check their chain.

With --id or --request-id, print a receipt for that id or ticket alone, which names no other.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_unlearn.cli.receipts import row_receipt, ticket_receipt
from lightning_unlearn.errors import printable
from lightning_unlearn.records import tickets
from lightning_unlearn.records.chain import inspect
from lightning_unlearn.records.contents import Contents
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.records.queue import require_ledger
from lightning_unlearn.records.standing import Standing, standings


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("folder", type=Path, help="the lineage's folder, which the callback knows as `dirpath`")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--id", help="the id to print a receipt for")
    part.add_argument("--request-id", metavar="TEXT", help="the ticket or request to print a receipt for")
    part.add_argument("--overdue", action="store_true", help="list only the late tickets, and exit with 1 if any is")
    parser.add_argument("--repair", action="store_true", help="write missing or damaged certificates/*.json again")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    """Print the history or a receipt. The status is 1 if a check fails."""
    lineage = Lineage(arguments.folder)
    require_ledger(arguments.folder)
    if arguments.repair:
        with lineage.locked():
            lineage.restore_copies()
    queued = tickets.stored(lineage.folder)
    found = inspect(lineage)
    report: dict[str, Any] = {}
    lines: list[str] = []
    if found.contents is not None:
        contents, erased = found.contents, found.unerased is None
        if arguments.id is not None:
            report, lines = row_receipt(contents, queued, arguments.id, erased)
        elif arguments.request_id is not None:
            report, lines = ticket_receipt(contents, queued, arguments.request_id, erased)
        elif arguments.overdue:
            late = [ticket for ticket in standings(queued, contents) if ticket.status == "overdue"]
            report, lines = {"tickets": list(map(asdict, late))}, _tickets(late) or ["No ticket is overdue."]
        else:
            report, lines = _overview(contents, standings(queued, contents))
    if arguments.json:
        checks = {"chain_intact": not found.problems, "erased": bool(report) and not found.unerased}
        print(json.dumps({"format_version": 1, **report, **checks, "problems": found.problems}, indent=2))
    else:
        verdict = "The chain of certificates is BROKEN." if found.broken else "The chain of certificates is intact."
        print(printable("\n".join([*lines, "", verdict, *found.broken, *filter(None, [found.unerased])])))
    return 1 if found.problems or (arguments.overdue and report["tickets"]) else 0


def _overview(contents: Contents, queued: list[Standing]) -> tuple[dict[str, Any], list[str]]:
    entries, issued = contents.entries, contents.issued
    lines = [f"{'request':>7}  {'received':<25}  {'ids':>9}  {'ignored':>7}  {'status':<9}  certificate  reference"]
    lines += [
        f"{e.number:>7}  {e.received}  {e.ids:>9,}  {e.ignored:>7,}  {e.status:<9}  {e.certificate or '-':>11}  "
        + ("-" if e.request_id is None else repr(e.request_id))
        for e in entries
    ]
    lines += [
        "",
        f"certificate  {'issued':<25}  {'method':<16}  {'kind':<11}  epsilon  forgotten    seconds  of training",
    ]
    for entry in issued:
        certificate, share = entry.certificate, entry.cost.get("share_of_training")
        epsilon = "-" if certificate.epsilon is None else f"{certificate.epsilon:.4g}"
        lines.append(
            f"{entry.number:>11}  {certificate.created}  {certificate.method:<16}  {certificate.kind:<11}  "
            f"{epsilon:>7}  {certificate.num_forgotten:>9,}  {entry.cost['seconds']:>9.2f}  "
            f"{'-' if share is None else f'{share:.2%}':>11}"
            + "  (for a later model)" * bool(certificate.descends_from)
            + (f"  (superseded by a fit on {entry.superseded})" if entry.superseded else "")
        )
    if queued:
        waiting = [ticket for ticket in queued if ticket.status != "served"]
        lines += ["", *_tickets(waiting), f"Tickets: {len(waiting):,} open, {len(queued) - len(waiting):,} served."]
    parts: dict[str, list[Any]] = {"requests": entries, "certificates": issued, "tickets": queued}
    return {name: [asdict(item) for item in items] for name, items in parts.items()}, lines


def _tickets(waiting: list[Standing]) -> list[str]:
    """The first deadline first."""
    heading = f"{'status':<7}  {'due':<10}  {'received':<25}  {'ids':>9}  not trained on  ticket"
    return [heading] * bool(waiting) + [
        f"{t.status:<7}  {t.due or '-':<10}  {t.received}  {t.ids:>9,}  {t.ignored:>14,}  {t.request_id!r}"
        for t in sorted(waiting, key=lambda ticket: (ticket.due is None, ticket.due or ""))
    ]
