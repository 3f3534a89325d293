"""Ledgers of format 1, which have no checksums. Sealing one vouches for it, so its parts must first agree."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.contents import Contents
from lightning_unlearn.records.copies import certificate_path
from lightning_unlearn.records.idsets import contains
from lightning_unlearn.records.tables import COLUMNS, Damage, Tables, Unchecked

# The methods of format 1 that took no `retain=`, and so counted every trained row that was not forgotten.
_COUNTED_ALL = {"Ridge", "NearestCentroid", "NaiveBayes", "Newton", "DescentToDelete", "CertifiedRemoval"}


@contextmanager
def unchecked(db: sqlite3.Connection) -> Iterator[Unchecked]:
    """Tables without checksums, in which any value may be anything."""
    try:
        yield Unchecked(db)
    except (ValueError, TypeError, LookupError, AttributeError, UnlearningError) as error:
        raise Damage(f"a value in it makes no sense ({error})") from error


def check_structure(db: sqlite3.Connection) -> None:
    """Check the pages, and the indexes, which hold a second copy of the facts' names and the weights' digests."""
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchone():
        raise Damage("its tables are not those of its format")
    if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise Damage(verdict)


def check_agreement(tables: Unchecked, folder: Path) -> None:
    """Check everything that is stored twice, or follows from something else."""
    contents = Contents.read(tables)
    for problem in (*contents.chain_problems(), *_requests(contents), *_latest(contents, tables, folder)):
        raise Damage(problem.removesuffix("."))


def migrate(db: sqlite3.Connection, folder: Path) -> Tables:
    """Rewrite the tables with checksums, within the caller's transaction."""
    with unchecked(db) as old:
        check_agreement(old, folder)
        return Tables.create(db, {table: old.rows(table) for table in COLUMNS})


def _requests(contents: Contents) -> Iterator[str]:
    history = contents.history
    trained, counts = history.trained, history.counts
    if len(trained) != len(counts) or not (np.all(trained[1:] > trained[:-1]) and counts.all()):
        yield "the trained ids are out of order, or do not match their counts"
    for number, entry in enumerate(contents.entries, 1):
        ids = contents.requested[entry.number]
        status = "unmatched" if entry.ignored == entry.ids else "pending" if entry.certificate is None else "done"
        if (entry.number, entry.ids, entry.status) != (number, len(ids), status):
            yield f"request {number} does not match its ids or its certificate"
        if history.facts.tracked and (~contains(trained, ids)).sum() > entry.ignored:
            yield f"request {number} names ids that are missing from the trained ones"


def _latest(contents: Contents, tables: Unchecked, folder: Path) -> Iterator[str]:
    if not contents.issued:
        return
    history, latest = contents.history, contents.issued[-1]
    facts, certificate, path = history.facts, latest.certificate, certificate_path(folder, latest.number)
    copy = certificate
    with suppress(UnlearningError):  # then the copy is the damaged one, and is written again
        copy = Certificate.load(path)
    if copy != certificate:  # no later certificate vouches for either
        yield f"its latest certificate differs from {path}. If that file is the damaged one, delete it"
    if any("seconds" not in issued.cost for issued in contents.issued):
        yield "a certificate's cost lacks its seconds"
    weights: dict[str | None, int] = dict(tables.rows("weights"))
    if (facts.checkpoint, weights.get(facts.checkpoint_weights)) != (f"clean-{latest.number:04d}.ckpt", latest.number):
        yield "it does not name the latest clean checkpoint"
    if latest.superseded:
        return
    if facts.method != certificate.method or not set(facts.assumptions) <= set(certificate.assumptions):
        yield "its method or its assumptions differ from those of its latest certificate"
    if facts.tracked:
        forgotten = history.count_rows(history.forgotten)
        spare = int(history.counts.sum()) - forgotten - (certificate.num_retained or 0)
        if forgotten != certificate.num_forgotten or spare < 0 or (spare and certificate.method in _COUNTED_ALL):
            yield "its counts of rows differ from those of its latest certificate"
