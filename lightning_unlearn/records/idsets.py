"""Sets of row ids, as sorted arrays of UTF-8 text. The number 7 is the id "7"."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.errors import first_few

Ids = NDArray[np.bytes_]
Counts = NDArray[np.int64]

NO_IDS: Ids = np.empty(0, "S1")


def contains(members: Ids, ids: Ids) -> NDArray[np.bool_]:
    """Which of `ids`, in any order, are among the sorted `members`."""
    if not len(members):
        return np.zeros(len(ids), bool)
    # Narrowing the queries cannot lose a match, and spares a widened copy of the members.
    places = np.searchsorted(members, ids.astype(members.dtype, copy=False)).clip(max=len(members) - 1)
    found: NDArray[np.bool_] = members[places] == ids
    return found


def tally(ids: Ids) -> tuple[Ids, Counts]:
    """The distinct ids in order, and how many rows each has."""
    ordered = np.sort(ids, kind="stable")  # nearly linear on the long sorted runs that real ids come in
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)])
    return ordered if len(starts) == len(ordered) else ordered[starts], np.diff(starts, append=len(ordered))


def union(parts: Iterable[Ids]) -> Ids:
    """The distinct ids of all the parts, in order."""
    return tally(np.concatenate([NO_IDS, *parts]))[0]


def merge(tallies: Iterable[tuple[Ids, Counts]]) -> tuple[Ids, Counts]:
    """One tally from several. An id keeps its largest count, since the same rows may be in more than one."""
    parts = [part for part in tallies if len(part[0])]
    if len(parts) == 1:
        return parts[0]
    merged = union(ids for ids, _ in parts)
    most = np.zeros(len(merged), np.int64)
    for ids, counts in parts:
        places = np.searchsorted(merged, ids)
        most[places] = np.maximum(most[places], counts)
    return merged, most


def without(ids: Ids, members: Ids) -> Ids:
    """Those of `ids` that are not among the sorted `members`."""
    return ids[:0] if np.array_equal(ids, members) else ids[~contains(members, ids)]  # the usual case is the first


def name_some(ids: Ids) -> str:
    """The first few ids, for a message."""
    return first_few([text.decode(errors="replace") for text in ids[:5]], len(ids))
