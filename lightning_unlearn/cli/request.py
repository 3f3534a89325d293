"""Queue a withdrawal, at once and without the model, also while a fit or another request is running.

`lightning-unlearn unlearn --queued` or `trainer.unlearn([])` serves all open tickets in one run.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearningError, printable
from lightning_unlearn.records.queue import RequestQueue


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("folder", type=Path, help="the lineage's folder, which the callback knows as `dirpath`")
    rows = parser.add_mutually_exclusive_group(required=True)
    rows.add_argument("--id", action="extend", nargs="+", help="the ids to forget; it may be repeated")
    rows.add_argument("--forget", metavar="FILE", help="a request file, in place of --id")
    add_file_parts(parser)
    parser.add_argument("--request-id", metavar="TEXT", help="your own reference, which makes a retry safe")
    parser.add_argument("--due", metavar="DATE", help="the last day to serve it, such as 2027-01-31")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_file_parts(parser: ArgumentParser) -> None:
    """Declare the options that go with `--forget`, here and in `unlearn`."""
    parser.add_argument("--column", metavar="NAME", help="the heading of its ids, if that is not plain to see")
    parser.add_argument("--sheet", metavar="NAME", help="its sheet, if it is a workbook with several")


def names_a_part(options: Any) -> bool:
    """Whether one of those is given. Without a file, it is refused."""
    named = options.column is not None or options.sheet is not None
    if named and options.forget is None:
        raise UnlearningError("`--column` or `--sheet` names a part of the file given as `--forget`, but none is.")
    return named


def run(arguments: Namespace) -> int:
    """Write the ticket, and say so once it is on disk."""
    queue = RequestQueue(arguments.folder)
    whole = not names_a_part(arguments)
    ids = arguments.id or _listed(arguments, queue.folder, whole)
    ticket = queue.add(ids, request_id=arguments.request_id, due=arguments.due)
    path, count = ticket.path(queue.folder), len(ticket.ids)
    if arguments.json:
        print(json.dumps({"format_version": 1, **asdict(ticket), "ids": count, "path": str(path)}, indent=2))
    else:
        due = f"is due on {ticket.due}" if ticket.due else "has no deadline"
        subject = f"Ticket {ticket.request_id!r}, for {count:,} id{'s' * (count > 1)},"
        print(printable(f"{subject} was queued on {ticket.received} and {due}.\nIts file is {path}"))
    return 0


def _listed(arguments: Namespace, folder: Path, whole: bool) -> list[str]:
    """The ids of a request file, read as `unlearn` would read it. That takes the ledger, and so NumPy."""
    from lightning_unlearn.data.request_files import read_ids, read_request
    from lightning_unlearn.records.lineage import Lineage

    history = Lineage(folder).read()
    if history and history.facts.scheme and history.facts.scheme.positions:
        raise UnlearningError(
            "This model's rows are known by their positions, which shift when data is rebuilt, so a file cannot name "
            "them safely. Train with `ids=`. If the data set is unchanged, give the positions with `--id`."
        )
    if not whole or history is None or not history.facts.tracked:
        return read_ids(arguments.forget, arguments.column, sheet=arguments.sheet)
    return read_request(arguments.forget, history.was_trained_on)
