"""A row keeps its id from one run to the next. Under another, it would escape every request that names the first.

A naming is the attribute or column that gave the ids, an image folder's own paths, or `UNNAMED`.
"""

from ast import literal_eval
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn.data.ids import IdSource, Roots
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import NO_IDS, Ids, contains, name_some, union, without
from lightning_unlearn.store.state import digest

SAME_NAMES = "A row that several fits read had the same id in each, whichever attribute, key or function gave it."
UNNAMED = "<function or list>"
_PATHS = "<paths>"


def namings_of(rows: Rows | None, ids: IdSource) -> list[str]:
    """Those that `ids=` gives these rows."""
    if isinstance(ids, str):
        return [ids]
    if rows is None or rows.scheme.positions:
        return []
    return list(map(_paths_of, rows.roots.datasets)) if rows.scheme.paths else [UNNAMED]


def earlier_namings(facts: Facts) -> list[Hashable]:
    """Those of the lineage's fits, with a Stream's key. Release 0.1 recorded none."""
    namings: list[Hashable] = [*facts.namings]
    if facts.stream_key is not None:
        with suppress(ValueError, SyntaxError):
            namings.append(literal_eval(facts.stream_key))
    if namings or facts.scheme is None:
        return list(dict.fromkeys(namings))
    return [_PATHS if facts.scheme.paths else UNNAMED]


def check_names(history: History, rows: Rows, ids: IdSource, what: str) -> bool:
    """Refuse data that gives known rows other ids. Returns whether it could do so unseen."""
    scheme = history.facts.scheme
    if scheme is None or scheme.positions:
        return False
    own, unseen = namings_of(rows, ids), False
    for naming in earlier_namings(history.facts):
        if naming == UNNAMED and own == [UNNAMED]:
            unseen |= not contains(union([history.trained, history.forgotten]), rows.ids).all()
        elif naming not in own and not (rows.scheme.paths and str(naming).startswith(_PATHS)):
            unseen |= not _compare(history, rows, naming, what)
    return unseen


def _compare(history: History, rows: Rows, naming: Hashable, what: str) -> bool:
    """Hold the rows to an earlier naming, and tell whether that settles it for all of them."""
    tables = [_ids_by(naming, root) for root in rows.roots.datasets]
    sizes = list(map(len, rows.roots.datasets))
    positions = rows.roots.positions(rows.source.dataset)[rows.indices]
    seen = np.repeat([table is not None for table in tables], sizes)[positions]
    padded = [np.zeros(size, "S1") if table is None else table for table, size in zip(tables, sizes, strict=True)]
    old, new = np.concatenate(padded)[positions[seen]], rows.ids[seen]
    lost = union([NO_IDS, old[contains(union([history.trained, history.forgotten]), old) & (old != new)]])
    retained = without(lost, history.forgotten)
    # If other rows have kept those ids, these are new ones whose own numbers start again.
    if len(lost) and (not len(retained) or len(without(retained, union([NO_IDS, old[old == new]])))):
        paths = str(naming).startswith(_PATHS)
        remedy = "Leave `ids=` out" if paths else f"Pass `ids={naming!r}`"
        others = "move their folder" if paths else f"take {naming!r} out of their data set"
        raise UnlearningError(
            f"The ledger knows rows of {what} as {name_some(lost)}, by their {'paths' if paths else repr(naming)}, and "
            f"`ids=` now gives them other ids, under which no request would find them. {remedy}, or train a new model "
            f"with a new `dirpath`. If they are other rows, {others}."
        )
    return bool(seen.all()) and not len(lost)


def _ids_by(naming: Hashable, dataset: Any) -> Ids | None:
    root = Roots((dataset,))
    with suppress(Exception):  # this data set has no such attribute, or means something else by it
        if root.scheme(None).paths and naming == _paths_of(dataset):
            return root.ids(np.arange(len(root)), None)
        if isinstance(naming, str):
            return root.ids(np.arange(len(root)), naming)
    return None


def _paths_of(folder: Any) -> str:
    """Another folder may have other images under the same names."""
    return _PATHS + digest(str(Path(str(folder.root)).resolve()))[:16]
