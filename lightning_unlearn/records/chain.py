"""The checks that a lineage's certificates are whole, in order, and about the requests in its ledger."""

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.history import History
from lightning_unlearn.records.ledger import Issued
from lightning_unlearn.records.lineage import Lineage


def chain_problems(lineage: Lineage, issued: list[Issued]) -> list[str]:
    """One sentence for each thing that is wrong."""
    problems, previous = [], None
    keyed = History(lineage.ledger.facts())
    for expected, entry in enumerate(issued, 1):
        certificate, copy = entry.certificate, lineage.certificate(entry.number)
        try:
            certificate.verify()
            if entry.number != expected or certificate.previous != previous:
                raise UnlearningError("It does not follow the certificate before it, which was changed or removed.")
            if certificate.request_digest != keyed.digest_request(lineage.ledger.covered_by(entry.number)):
                raise UnlearningError("It is not about the ids that the ledger lists for it.")
            if copy.exists() and Certificate.load(copy) != certificate:
                raise UnlearningError(f"The file {copy} differs from the ledger's copy.")
        except UnlearningError as error:
            problems.append(f"Certificate {entry.number}: {error}")
        previous = certificate.digest
    last = issued[-1].number if issued else 0
    named = [entry.certificate or 0 for entry in lineage.ledger.entries()]
    if max(named, default=0) > last or lineage.certificate(last + 1).exists():
        problems.append(f"Certificate {last + 1} was issued, but is not in the ledger. Restore the latest ledger.")
    if undeleted := [name for name in keyed.facts.obsolete if (lineage.folder / name).exists()]:
        problems.append(
            f"Certificate {last} counts on {first_few(undeleted)} being deleted, which has not happened. Delete them, "
            "or repeat the request."
        )
    return problems
