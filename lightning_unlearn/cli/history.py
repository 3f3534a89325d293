"""List a lineage's requests, costs and certificates, and check their chain.

With --id, print a receipt for that id alone, which names no other.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.chain import inspect
from lightning_unlearn.records.contents import Contents
from lightning_unlearn.records.idsets import contains
from lightning_unlearn.records.ledger import FILE_NAME
from lightning_unlearn.records.lineage import Lineage

_RECEIPTS = {
    "forgotten": "was withdrawn on {received}, and forgotten on {forgotten} under certificate {number}.",
    "erasing": "was withdrawn on {received}, and left the model under certificate {number}, but is NOT erased yet.",
    "pending": "was withdrawn on {received}, but is NOT forgotten yet. `trainer.unlearn([])` finishes the request.",
    "excluded": "was withdrawn on {received}. No recorded fit trained on it, and it is kept out of later ones.",
    "retained": "is NOT forgotten: the model was trained on it, and no request has named it.",
    "unknown": "is in no request, and not among the rows recorded as trained on.",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("folder", type=Path, help="the lineage's folder, which the callback knows as `dirpath`")
    parser.add_argument("--id", help="the id to print a receipt for")
    parser.add_argument("--repair", action="store_true", help="write missing or damaged certificates/*.json again")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    """Print the history or a receipt. The status is 1 if a check fails."""
    lineage = Lineage(arguments.folder)
    if not lineage.ledger.exists():
        nearby = [*arguments.folder.glob(f"*/{FILE_NAME}"), *arguments.folder.glob(f"checkpoints/*/*/{FILE_NAME}")]
        hint = f" These have one: {first_few(sorted(str(path.parent) for path in nearby))}." if nearby else ""
        raise UnlearningError(f"{arguments.folder} is not a folder with a ledger.{hint}")
    if arguments.repair:
        with lineage.locked():
            lineage.restore_copies()
    found = inspect(lineage)
    report: dict[str, Any] = {}
    lines: list[str] = []
    if found.contents is not None:
        erased, row_id = found.unerased is None, arguments.id
        report, lines = _overview(found.contents) if row_id is None else _receipt(found.contents, row_id, erased)
    if arguments.json:
        checks = {"chain_intact": not found.problems, "erased": bool(report) and not found.unerased}
        print(json.dumps({"format_version": 1, **report, **checks, "problems": found.problems}, indent=2))
    else:
        verdict = "The chain of certificates is BROKEN." if found.broken else "The chain of certificates is intact."
        print("\n".join([*lines, "", verdict, *found.broken, *filter(None, [found.unerased])]))
    return 1 if found.problems else 0


def _overview(contents: Contents) -> tuple[dict[str, Any], list[str]]:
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
            + (f"  (superseded by a fit on {entry.superseded})" if entry.superseded else "")
        )
    return {"requests": list(map(asdict, entries)), "certificates": list(map(asdict, issued))}, lines


def _receipt(contents: Contents, row_id: str, erased: bool) -> tuple[dict[str, Any], list[str]]:
    history, issued = contents.history, contents.issued
    trained = bool(contains(history.trained, np.array([row_id.encode(errors="surrogateescape")]))[0])
    request = next(iter(contents.naming(row_id)), None)
    if request is None:
        status = "retained" if trained else "unknown"
    elif history.facts.tracked and not trained:
        status = "excluded"
    elif request.certificate is None:
        status = "pending"
    else:
        status = "erasing" if request.certificate == history.requests and not erased else "forgotten"
    number = request.certificate if request and status in ("forgotten", "erasing") else None
    certificate = next((entry.certificate for entry in issued if entry.number == number), None)
    receipt = {
        "id": row_id,
        "status": status,
        "received": request and request.received,
        "request_id": request and request.request_id,
        "forgotten": certificate and certificate.created,
        "number": number,
        "certificate": certificate and asdict(certificate),
    }
    lines = [f"{row_id!r} {_RECEIPTS[status].format(**receipt)}", *(["", str(certificate)] if certificate else [])]
    return {"receipt": receipt}, lines
