"""The checks that a lineage's certificates are whole, in order, about its requests, and followed by their erasure."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.contents import Contents, lost
from lightning_unlearn.records.copies import Copy, compare
from lightning_unlearn.records.lineage import Lineage


@dataclass
class Inspection:
    """What a look at a folder found.

    Attributes:
        contents: `None` if the ledger is damaged.
        broken: One sentence for each thing that is wrong with the ledger or the certificates.
        unerased: Why the latest request's files are still there, if they are.
        running: Whether a process is at work on them, so that they are no problem.
    """

    contents: Contents | None
    broken: list[str] = field(default_factory=list)
    unerased: str | None = None
    running: bool = False

    @property
    def problems(self) -> list[str]:
        """All that the user has to act on."""
        return [*self.broken, self.unerased] if self.unerased and not self.running else self.broken


def inspect(lineage: Lineage) -> Inspection:
    """Check a folder without changing it, while a request may be running in it."""
    copied = max(lineage.copies(), default=0)  # before the ledger is read, which a copy follows
    try:
        contents = lineage.ledger.contents()
    except UnlearningError as error:
        found = Inspection(None, [str(error)])
        with suppress(UnlearningError, ValueError, TypeError):
            found.broken += lineage.ledger.salvage().chain_problems()
        return found
    history = contents.history
    ahead = [lost(history.issued + 1)] if copied > history.issued else []
    found = Inspection(contents, list(dict.fromkeys([*contents.chain_problems(), *_each(lineage, contents), *ahead])))
    if not history.facts.swept:
        # The request may have ended, and let go of its lock, since the ledger was read.
        found.running = lineage.is_locked() or lineage.ledger.facts() != history.facts
        found.unerased = _unerased(lineage, contents, found.running)
    return found


def chain_problems(lineage: Lineage, issued: object = None) -> list[str]:
    """One sentence for each thing that is wrong. `issued` is not used: the certificates are read with the rest."""
    return inspect(lineage).problems


def _each(lineage: Lineage, contents: Contents) -> Iterator[str]:
    for entry in contents.issued:
        path = lineage.certificate(entry.number)
        try:
            entry.certificate.verify()
        except UnlearningError as error:
            yield f"Certificate {entry.number}: {error}"
        remedy = {
            Copy.DAMAGED: "`lightning-unlearn history --repair` writes it again.",
            Copy.FOREIGN: "It is another certificate. Restore the ledger that issued it, or move the file away.",
        }.get(compare(path, entry.certificate))
        if remedy:
            yield f"Certificate {entry.number}: The file {path} differs from the ledger's copy. {remedy}"


def _unerased(lineage: Lineage, contents: Contents, running: bool) -> str:
    facts, number = contents.history.facts, contents.history.requests
    if running:
        return f"A running process is still deleting what certificate {number} made obsolete. Look again when it ends."
    undeleted = [name for name in facts.obsolete if (lineage.folder / name).exists()]
    files = f" It counts on {first_few(undeleted)} being deleted, which has not happened." if undeleted else ""
    return (
        f"The request of certificate {number} was stopped before it had erased its files, so {lineage.folder} may "
        f"still hold the forgotten rows' data or older models.{files} Repeat the request with {facts.method}, which "
        "finishes the erasure."
    )
