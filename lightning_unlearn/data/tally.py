"""The ids that a stream has served, in time and memory that grow with their number, and not with the epochs."""

import numpy as np

from lightning_unlearn.records.idsets import Counts, Ids, contains, tally

_LEAST = 1 << 16  # ids that wait before they are sorted in


class Tally:
    """Adds to the ids of a ledger. An id has as many rows as a whole pass had of it, and at least one.

    Attributes:
        ids: Sorted. The other arrays go with it, and all are current after `settle`.
        counts: The most rows that an id has had.
        now: Its rows in this pass.
        met: Whether any pass has had it.
        changed: Whether `ids` or `counts` has changed since this was last set to false.
    """

    def __init__(self, ids: Ids, counts: Counts) -> None:
        self.ids, self.counts, self.changed = ids, counts, False
        self.now, self.met = np.zeros(len(ids), np.uint32), np.zeros(len(ids), bool)
        self._waiting: dict[bool, list[Ids]] = {True: [], False: []}
        self._size = 0

    def add(self, ids: Ids, *, counted: bool = True) -> None:
        """Take in a batch's ids. Those of a rank that has started over are not `counted` again."""
        self._waiting[counted].append(ids)
        self._size += len(ids)
        if self._size > max(_LEAST, len(self.ids) // 4):
            self.settle()

    def settle(self) -> None:
        """Sort in the ids that are waiting."""
        for counted, parts in self._waiting.items():
            if parts:
                ids, counts = tally(np.concatenate(parts))
                parts.clear()
                self._insert(ids[~contains(self.ids, ids)])
                places = np.searchsorted(self.ids, ids)
                self.met[places] = True
                if counted:
                    self.now[places] += counts.astype(np.uint32)
        self._size = 0

    def begin_pass(self) -> None:
        """Start counting again."""
        self.settle()
        self.now.fill(0)

    def count_pass(self) -> None:
        """The pass is whole, so its counts stand."""
        self.settle()
        if (self.now > self.counts).any():
            self.counts, self.changed = np.maximum(self.counts, self.now), True

    def _insert(self, new: Ids) -> None:
        if len(new):
            self.ids = self.ids.astype(np.result_type(self.ids, new), copy=False)
            places = np.searchsorted(self.ids, new)
            self.ids, self.counts = np.insert(self.ids, places, new), np.insert(self.counts, places, 1)
            self.now, self.met = np.insert(self.now, places, 0), np.insert(self.met, places, False)
            self.changed = True
