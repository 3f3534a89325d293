"""Whether positions in a data set mean the rows that they meant in `fit`. Equal lengths do not show that."""

from itertools import combinations
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from lightning_unlearn.data.ids import Roots, as_ids
from lightning_unlearn.data.wrappers import Beneath
from lightning_unlearn.engine.marks import Marks, read_marks, share_a_field, singling_out
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import Ids, contains, union, without

SAME_ORDER = "Rows are known by position, and each data set given since the first fit has them in the same order."
_MARKED = 32
_SCANNED = 2048  # a smaller data set is searched whole


def in_known_order(history: History, fitted: Roots | None, given: Roots) -> bool:
    """Whether nothing rests on the order of `given`: its rows have names, or it is the very data that was `fitted`."""
    scheme = history.facts.scheme
    return scheme is None or not scheme.positions or (fitted is not None and fitted.include(given))


def swapped(history: History, fitted: Roots | None, given: Roots) -> bool:
    """Whether positions count through the very data sets that were `fitted`, but take them in another order."""
    scheme = history.facts.scheme
    if (
        scheme is None
        or not scheme.positions
        or fitted is None
        or not (fitted.include(given) and given.include(fitted))
    ):
        return False
    return list(map(id, fitted.datasets)) != list(map(id, given.datasets))


def mark(roots: Roots, positions: Ids, like: Any = None) -> Marks:
    """The marks of a few of these positions."""
    some = positions[:: len(positions) // _MARKED + 1].astype(str).tolist()
    return read_marks(ConcatDataset(roots.datasets), {name: int(name) for name in some}, like)


def repeats_rows(roots: Roots, like: Any = None) -> bool:
    """Whether two of these data sets are views of the same rows, each of which then has two positions."""
    if len(np.unique(table := Beneath.of(roots).table)) < len(table):
        return True
    contents = [singling_out(mark(Roots((root,)), as_ids(range(len(root))), like)) for root in roots.datasets]
    return any(len(first & second) > len(first) // 2 for first, second in combinations(contents, 2))


def retained_marks(marks: Marks, withdrawn: Ids) -> Marks:
    """Without those of these sorted ids."""
    return {name: marks[name] for name, gone in zip(marks, contains(withdrawn, as_ids(marks)), strict=True) if not gone}


def reordered(history: History, given: Roots, withdrawn: Ids, known: Roots | None = None, like: Any = None) -> bool:
    """Whether some retained rows of `given` are not those of `fit`, by the ledger's marks or else by `known`."""
    gone = union([withdrawn, history.forgotten, history.pending])
    marks = retained_marks(history.facts.marks, gone)
    if len(marks) < _MARKED // 4 and known is not None:
        marks = mark(known, without(history.trained, gone), like)
    now = read_marks(ConcatDataset(given.datasets), {name: int(name) for name in marks}, like) if marks else {}
    if share_a_field(marks, now) is False:
        return True
    # Labels agree too if the files were listed class by class. Then either the transforms have changed, or the marked
    # rows have moved, and some of them turn up in a quarter of the data set.
    missed = singling_out(marks) - {value for fields in now.values() for value in fields if value}
    if not now or len(missed) <= len(marks) // 2:
        return bool(now) and _moved(marks, now)
    others = without(history.trained, gone).astype(str).tolist()
    scanned = {name: int(name) for name in others[:: 1 if len(others) < _SCANNED else 4]}
    return _moved(marks, now | read_marks(ConcatDataset(given.datasets), scanned, like))


def _moved(then: Marks, now: Marks) -> bool:
    """Whether what singled out a row has left its place, and stands in another."""
    gone = {value for name, fields in then.items() for value in fields if value not in now.get(name, ())}
    gone &= singling_out(then)
    return len(gone & {value for fields in now.values() for value in fields}) > 1


def other_rows() -> UnlearningError:
    """The refusal of training data that is `reordered`."""
    return UnlearningError(
        "Rows are known by their positions, but the training data now has other rows there than in `fit`. Keep the "
        "order of the loaders and data sets, sort any list of files, and seed any split or shuffle as it was then; "
        "`setup` runs again after a `teardown`. For a new model, train with `ids=`."
    )
