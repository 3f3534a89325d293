"""The check of a head's stored files, before a fit or a request relies on them. It writes nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads import format_1
from lightning_unlearn.methods.heads.features import NOWHERE, REMEDY, Positions
from lightning_unlearn.methods.heads.row_index import RowIndex
from lightning_unlearn.methods.heads.store import Change, HeadStore
from lightning_unlearn.methods.heads.task import Head
from lightning_unlearn.records.idsets import NO_IDS, Ids, name_some


@dataclass
class Health:
    """Looks at the records that will be read, each of them once. `forgotten` are the ids of earlier requests."""

    store: HeadStore
    forgotten: Ids

    def __post_init__(self) -> None:
        self._damaged, self._stray = NOWHERE, NOWHERE
        self._whole, self._confirmed = not self.store.state.records, False

    @cached_property
    def index(self) -> RowIndex:
        """The store's, which is refused if it is damaged."""
        return self.store.index()

    @cached_property
    def _gone(self) -> Positions:
        return self.index.find(self.forgotten)

    def damaged_ids(self) -> Ids:
        """The ids of all rows whose records cannot be trusted."""
        if not self._whole:
            self._look(np.arange(self.store.state.records), np.setdiff1d(self.index.positions, self._gone, True))
            self._whole = True
        return self.index.ids_at(self._damaged) if len(self._damaged) else NO_IDS

    def change(self, head: Head, ids: Ids, *, fitting: bool = False) -> Change:
        """How to take out the rows with these ids, or a refusal if what the head needs cannot be read or rebuilt."""
        store, state, removed = self.store, self.store.state, self.index.find(ids)
        lost = {name for name, file in state.files.items() if not store.intact(file)}
        if not state.keys and state.regression:  # format 1 did not sum the targets' squares
            lost.add("sums")
        for name in lost.intersection(head.irreplaceable(fitting)):
            raise UnlearningError(
                f"{store.folder / state.files[name]} is missing or damaged, or is not the file that the ledger "
                f"recorded, and it cannot be rebuilt from the retained rows. {REMEDY}"
            )
        if state.keys and not self._whole and not head.reads_rows(state.notes, state.files.keys() - lost):
            lingering = self._gone[store.cache.records()["present"][self._gone]]
            self._look(np.unique(np.concatenate([removed, lingering, np.array(state.erase, np.int64)])), removed)
            if not len(self._damaged):
                return Change(removed, self._stray, lost)
        self.damaged_ids()
        if len(needed := np.setdiff1d(self._damaged, removed)):
            raise UnlearningError(
                f"The feature cache {store.cache.path} is damaged in the rows {name_some(self.index.ids_at(needed))}. "
                f"Call `fit` with those rows to cache them again, or forget them too. {REMEDY}"
            )
        unreadable = head.subtracted if len(self._damaged) else ()
        return Change(removed, self._stray, lost.union(unreadable), self._confirmed)

    def _look(self, positions: Positions, live: Positions) -> None:
        """Check the records at the sorted `positions`, of which the `live` ones must hold a row and no other may."""
        store, cache = self.store, self.store.cache
        wanted, present = np.isin(positions, live), cache.records()["present"][positions]
        bad = np.isin(positions, cache.damaged(positions) if cache.keys else format_1.implausible(store))
        # A kill may have come between the latest commit and its erasures.
        if (present & ~wanted & ~bad & ~np.isin(positions, store.state.erase)).any():
            raise UnlearningError(
                f"The feature cache {cache.path} still holds forgotten rows, so it is an older copy. {REMEDY}"
            )
        self._damaged, self._stray = positions[wanted & (bad | ~present)], positions[~wanted & (bad | present)]
        if not cache.keys and not len(self._damaged):
            self._confirmed = format_1.confirmed_by_sums(store, self._stray)
