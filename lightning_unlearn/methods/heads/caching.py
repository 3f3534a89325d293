"""Which of a fit's rows the cache must take in, and the pass that appends them and resumes after a kill."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads.encoder import FINE, ROUGH, SAME, Encoder
from lightning_unlearn.methods.heads.feature_pass import encode_rows
from lightning_unlearn.methods.heads.features import FeatureRows, Records, check_same_kind, joined
from lightning_unlearn.methods.heads.reading import Order
from lightning_unlearn.methods.heads.row_index import RowIndex
from lightning_unlearn.methods.heads.store import HeadState, HeadStore, new_key
from lightning_unlearn.modules.batches import unpack_pair
from lightning_unlearn.records.idsets import NO_IDS, Ids, contains, name_some, tally, union, without
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.state import digest, named_tensors

SAMPLE = 256  # cached rows that are read again, to see whether the data has changed
PASS_FILE = "pass.pt"  # says what the cache's uncommitted records are. No commit names it, so any tidying deletes it


@dataclass
class Caching:
    """One fit's work on the cache. Every rank makes each call. `store` follows the work, uncommitted."""

    encoder: Encoder
    store: HeadStore

    def __post_init__(self) -> None:
        run, probe = self.encoder.run, self.encoder.probe
        self._ranks, self._order = run.ranks, Order.of(self.encoder.rows, probe.seed)
        self._reader = digest([_describe(probe.unpack), _describe(probe.output)])
        bits = [8 * tensor.itemsize for tensor in probe.backbone.parameters() if tensor.is_floating_point()]
        rough = self.store.state.rough or "16" in run.trainer.precision or min(bits, default=32) < 32
        self.store, self._share = self.store.but(rough=rough), ROUGH if rough else FINE
        if not named_tensors(probe.backbone):  # ready features have no rounding to allow for
            self._share = SAME
        self._near = False  # some rows were taken for unchanged, though they differ slightly

    def due(self, damaged: Ids) -> Ids:
        """The ids whose rows must be read: those that are new, have more rows, have changed, or are `damaged`."""
        ranks, store, order = self._ranks, self.store, self._order
        unseen = ranks.on_zero(lambda: store.unseen(order.ids))
        known = order[~contains(union([unseen, damaged]), order.ids)]
        index = ranks.together(lambda: store.index() if ranks.rank == 0 else RowIndex.empty())
        renewed = without(union([order.ids]), union([known.ids]))
        absent = ranks.on_zero(lambda: store.state.rows - len(known) - int(index.counts(renewed).sum()))
        differences, compared = ranks.on_zero(lambda: self._sample(known, store, index))
        other_reader = store.state.reader not in (None, self._reader)
        if absent and (differences[:, 0].all() if len(differences) and compared else other_reader):
            raise UnlearningError(
                f"This fit computes other features than the cache holds, or has another `unpack` or `output`, and "
                f"lacks {absent:,} of the cached rows. Include some cached rows that have not changed, to show that "
                "old and new features agree; or pass every row, to cache them all again."
            )
        changed, everything = NO_IDS, len(differences) == len(known)
        if differences.any() or (self.encoder.free and not everything):
            changed, everything = self._changed(known, index, compared), True
        due = union([renewed, changed])
        given, counts = tally(order.ids[contains(due, order.ids)])
        if len(short := ranks.on_zero(lambda: given[counts < index.counts(given)])):
            raise UnlearningError(
                f"The rows of {name_some(short)} differ from the cached ones, and are fewer. Pass all of an id's rows "
                "to replace them."
            )
        if len(known):
            rank_zero_info(f"{len(known):,} rows are cached already, and {len(changed):,} of their ids have changed.")
        unread = not (everything and (compared or not len(known))) or (store.state.unread and absent > 0)
        self.store = store.but(unread=unread or self._near, reader=self._reader)
        return due

    def append(self, due: Ids, check: Callable[[HeadState], None]) -> Order:
        """Append and return the rows of these ids, uncommitted. `check` refuses targets that the head cannot take."""
        ranks, order, old = self._ranks, self._order[contains(due, self._order.ids)], self.store
        state, run = old.state, self.encoder.run
        settings = [state.probe, state.width, state.backbone, state.records, state.generation, self._reader]
        settings += [self.encoder.size, run.trainer.precision, run.device.type]
        work = digest([*settings, xxh3_128_hexdigest(order.ids.tobytes())])
        self.store, done = ranks.on_zero(lambda: self._resumed(work, order))
        if done:
            rank_zero_info(f"Resuming an interrupted pass, which cached {done:,} of {len(order):,} rows.")
        for records in encode_rows(self.encoder, order, done):
            rows = FeatureRows(records, len(records))
            if state.records or done:
                check_same_kind([self.store.cache.dtype, records.dtype])
            self.store = self.store.but(regression=rows.regression, multilabel=rows.multilabel)
            check(self.store.state)
            ranks.on_zero(lambda: self._write(work, records, done))  # noqa: B023 - called at once
            done += len(records)
        if done:
            ranks.on_zero(self.store.cache.sync)
        return order

    def _write(self, work: str, records: Records, done: int) -> None:
        store, state = self.store, self.store.state
        if not done:
            fields = {"cache": state.cache, "regression": state.regression, "multilabel": state.multilabel}
            checkpoints.save(store.folder / PASS_FILE, {"work": work, "key": state.keys[-1][1], "state": fields})
        store.but(records=state.records + done).cache.append(records)

    def _resumed(self, work: str, order: Order) -> tuple[HeadStore, int]:
        """The store to append to, and how many rows an interrupted pass of the same `work` has left in it."""
        old, start = self.store, self.store.state.records
        with suppress(UnlearningError, FileNotFoundError):  # there was none, or it is of no use
            found = checkpoints.load(old.folder / PASS_FILE)
            store = old.but(keys=[*old.state.keys, [start, found["key"]]], **found["state"])
            written = min(store.cache.path.stat().st_size // store.cache.dtype.itemsize, start + len(order))
            if found["work"] == work and written > start:
                grown = store.but(records=written)
                done = int(grown.cache.damaged(np.arange(start, written)).min(initial=written)) - start
                done -= done % self.encoder.size  # so that the batches are those of an unbroken pass
                index = RowIndex.empty().replaced(NO_IDS, order.ids[:done], start)
                differences, compared = self._sample(order[:done], grown, index)
                if len(differences) and not differences.any():
                    return store.but(
                        unread=old.state.unread or not compared or self._near or len(differences) < done
                    ), done
        old.tidy()
        return old.but(keys=[*old.state.keys, [start, new_key()]]) if len(order) else old, 0

    def _sample(self, known: Order, store: HeadStore, index: RowIndex) -> tuple[NDArray[np.bool_], bool]:
        """`Encoder.differ` for some of the `known` rows, and whether their features could be compared."""
        nothing = np.empty((0, 2), bool)
        if not len(known):
            return nothing, False
        # Each fit takes other rows.
        lots = np.array([xxh3_64_intdigest(name, store.state.generation) for name in known.ids.tolist()], np.uint64)
        sample = known[np.sort(np.argsort(lots, kind="stable")[:SAMPLE])]
        batches = sample.cut(self.encoder.size)
        try:
            records = joined(list(self.encoder.records(batches)))
        except UnlearningError:
            raise
        except Exception as error:  # a user may delete the data once its features are cached
            rank_zero_warn(f"Cached rows could not be read again, so they are taken to be unchanged: {error!r}")
            return nothing, False
        differences = self._differences(records, sample, store, index)
        compared = not differences[:, 0].any() or self.encoder.steady(batches) is not None
        differences[:, 0] &= compared
        differences[:, 1] &= compared or not store.state.regression
        return differences, compared

    def _changed(self, known: Order, index: RowIndex, compared: bool) -> Ids:
        """The ids among all the `known` rows that differ from their records."""
        changed, start = [], 0
        for records in encode_rows(self.encoder, known, title="Comparing cached rows"):
            part, start = known[start : start + len(records)], start + len(records)
            found = self._ranks.on_zero(lambda: self._differences(records, part, self.store, index))  # noqa: B023
            changed.append(part.ids[found[:, 0 if compared else 1 :].any(axis=1)])
        return union(changed)

    def _differences(self, records: Records, order: Order, store: HeadStore, index: RowIndex) -> NDArray[np.bool_]:
        check_same_kind([store.cache.dtype, records.dtype])
        found, slight = (self._beyond(share, records, order, store, index) for share in (self._share, SAME))
        self._near |= bool((slight.any(axis=1) & ~found.any(axis=1)).any())
        return found

    def _beyond(
        self, share: float, records: Records, order: Order, store: HeadStore, index: RowIndex
    ) -> NDArray[np.bool_]:
        cached = store.cache.records()
        places = index.positions[np.searchsorted(index.ids, order.ids) + order.turns]
        differences = self.encoder.differ(cached[places], records, share)
        for row in np.flatnonzero(differences.any(axis=1) & (index.counts(order.ids) > 1)):
            # An id's rows may come in another order, or only some of them.
            others = self.encoder.differ(cached[index.find(order.ids[[row]])], records[[row]], share)
            differences[row] = others[others.sum(axis=1).argmin()]
        return differences


def _describe(function: Any) -> str | None:
    """What can be seen of a function, in words that another process repeats."""
    if function is None or function is unpack_pair:
        return None
    code = getattr(function, "__code__", None)
    return re.sub(r" at 0x[^>]*", "", repr((code.co_code, code.co_names, code.co_consts) if code else function))
