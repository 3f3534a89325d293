"""An id must mean the same row on every rank, and most methods share out places in one list of rows."""

import numpy as np
from torch.utils.data import ConcatDataset

from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.marks import Marks, read_marks, same_fields, share_a_field
from lightning_unlearn.engine.needs import Loop, Needs
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import fingerprint
from lightning_unlearn.errors import UnlearningError

SAME_ROWS = "Every rank holds the same row under each id, which was compared on some rows only."
APART = "Positions count through the loaders' data sets in turn, and no row is in two of those."
_REMEDY = "Sort any list of files, and seed any split or shuffle alike on all ranks."
_BY_PLACE, _BY_NAME = 256, 32  # rows to compare


def apart(rows: Rows) -> list[str]:
    """What is left to assume of several loaders."""
    return [APART] if len(rows.parts) > 1 and len(rows.roots.datasets) > 1 and rows.scheme.positions else []


def agree_on_rows(run: Run, needs: Needs, source: IdSource) -> list[str]:
    """Refuse ranks that disagree on their rows, and return what is left to assume."""
    ranks, rows = run.ranks, run.rows
    kind = rows is None, run.stream is None
    ranks.agree(kind, "Only some ranks have training data whose rows can be told. Give all the same loader.")
    if rows is None and run.stream is not None:
        run.stream.agree()
    if rows is None or ranks.size == 1:
        return []
    order = np.argsort(rows.ids, kind="stable")
    if len(set(ranks.gather(fingerprint(rows.ids[order])))) > 1:
        if needs.prepared or needs.rows is not Ability.NONE or needs.loop is not Loop.LIGHTNING:
            raise UnlearningError(f"The ranks hold different rows. {_REMEDY}")
        return _compare_roots(run, rows) if rows.scheme.positions else []
    if Ability.REBATCH in needs.rows or needs.loop is Loop.UNSYNCED:
        ranks.agree(
            fingerprint(rows.ids),
            f"The ranks hold their rows in different orders, so one row could be taken for another. {_REMEDY}",
        )
    by_place = rows.scheme.positions or not (source is None or isinstance(source, str))
    return _compare(run, rows.select(order), by_place)


def _compare_roots(run: Run, rows: Rows) -> list[str]:
    """Each rank may train on a part of its own, if positions count in one data set that all of them have."""
    run.ranks.agree(
        rows.scheme.length,
        "The ranks have data sets of their own, in which the same position means different rows. Name the rows with "
        "`ids=`, or give each rank a `Subset` of one data set.",
    )
    some = run.ranks.broadcast(rows.ids[:: -(-len(rows) // _BY_PLACE)].astype(int).tolist())
    marks = read_marks(ConcatDataset(rows.roots.datasets), {f"row {place}": place for place in some}, rows.source)
    _verdicts(run, marks, by_place=True)
    return [SAME_ROWS]


def _compare(run: Run, rows: Rows, by_place: bool) -> list[str]:
    """Ids that the data set does not carry itself say nothing about a row, so all of its content must agree."""
    some = rows.indices[:: -(-len(rows) // (_BY_PLACE if by_place else _BY_NAME))].tolist()
    places = {f"row {number}": index for number, index in enumerate(some)}
    verdicts = _verdicts(run, read_marks(rows.source.dataset, places, rows.source), by_place)
    return [SAME_ROWS] if by_place and (None in verdicts or len(some) < len(rows)) else []


def _verdicts(run: Run, marks: Marks, by_place: bool) -> list[bool | None]:
    first, *others = run.ranks.gather(marks)
    verdicts = [(same_fields if by_place else share_a_field)(first, other) for other in others]
    if False in verdicts:
        raise UnlearningError(
            f"Rank {verdicts.index(False) + 1} holds other rows than rank 0 under the same ids, so a request would "
            f"miss the rows that it names. {_REMEDY} If the rows differ only in their augmentation, name them by an "
            "attribute of the data set, with `ids='name'`."
        )
    return verdicts
