"""The files of certificates, which are copies of what the ledger holds."""

from dataclasses import asdict
from enum import Enum, auto
from pathlib import Path

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate


class Copy(Enum):
    """How a file stands to the ledger's certificate."""

    EQUAL = auto()
    MISSING = auto()
    DAMAGED = auto()
    FOREIGN = auto()  # about another request and model: evidence that the ledger is not the one that wrote it


def certificate_path(folder: Path, number: int) -> Path:
    """Where a lineage's folder has the copy of a certificate."""
    return folder / "certificates" / f"{number:04d}.json"


def compare(path: Path, certificate: Certificate) -> Copy:
    """Whether the file at `path` holds the certificate."""
    try:
        copy = Certificate.load(path)
    except UnlearningError:
        return Copy.DAMAGED if path.exists() else Copy.MISSING
    if copy == certificate:
        return Copy.EQUAL
    theirs, ours = asdict(copy), asdict(certificate)
    others = sum(theirs[name] != ours[name] for name in ("created", "request_digest", "model_digest", "previous"))
    return Copy.FOREIGN if others > 1 else Copy.DAMAGED


def restore(path: Path, certificate: Certificate) -> None:
    """Write the file if it is missing or damaged."""
    if compare(path, certificate) in (Copy.MISSING, Copy.DAMAGED):
        certificate.save(path)
