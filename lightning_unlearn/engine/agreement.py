"""Ranks share out places in one list of rows, so each must hold the same rows under the same ids."""

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.marks import read_marks, same_fields, share_a_field
from lightning_unlearn.engine.needs import Loop, Needs
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import fingerprint
from lightning_unlearn.errors import UnlearningError

SAME_ROWS = "Every rank holds the same row under each id, which was compared on some rows only."
_REMEDY = "Sort any list of files, and seed any split or shuffle alike on all ranks."
_BY_PLACE, _BY_NAME = 256, 32  # rows to compare


def agree_on_rows(run: Run, needs: Needs, source: IdSource, *, request: bool) -> list[str]:
    """Refuse ranks that disagree on their rows, and return what is left to assume."""
    ranks, rows = run.ranks, run.rows
    if ranks.size == 1:
        return []
    ranks.agree(rows is None, "Only some ranks have training data whose rows can be told. Give all the same loader.")
    if rows is None:
        return []
    order = np.argsort(rows.ids, kind="stable")
    if len(set(ranks.gather(fingerprint(rows.ids[order])))) > 1:
        if request or needs.prepared:
            raise UnlearningError(f"The ranks hold different rows. {_REMEDY}")
        rank_zero_warn(f"The ranks train on different rows, and a request will need the same on each. {_REMEDY}")
        return []
    if Ability.REBATCH in needs.rows or needs.loop is Loop.UNSYNCED:
        ranks.agree(
            fingerprint(rows.ids),
            f"The ranks hold their rows in different orders, so one row could be taken for another. {_REMEDY}",
        )
    by_place = rows.scheme.positions or not (source is None or isinstance(source, str))
    return _compare(run, rows.select(order), by_place)


def _compare(run: Run, rows: Rows, by_place: bool) -> list[str]:
    """Ids that the data set does not carry itself say nothing about a row, so all of its content must agree."""
    some = rows.indices[:: -(-len(rows) // (_BY_PLACE if by_place else _BY_NAME))].tolist()
    places = {f"row {number}": index for number, index in enumerate(some)}
    first, *others = run.ranks.gather(read_marks(rows.source.dataset, places, rows.source))
    verdicts = [(same_fields if by_place else share_a_field)(first, other) for other in others]
    if False in verdicts:
        raise UnlearningError(
            f"Rank {verdicts.index(False) + 1} holds other rows than rank 0 under the same ids, so a request would "
            f"miss the rows that it names. {_REMEDY} If the rows differ only in their augmentation, name them by an "
            "attribute of the data set, with `ids='name'`."
        )
    return [SAME_ROWS] if by_place and (None in verdicts or len(some) < len(rows)) else []
