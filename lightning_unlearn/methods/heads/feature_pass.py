"""The one pass of a frozen backbone over the data, shared out among the ranks."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads.encoder import ROUGH, Encoder
from lightning_unlearn.methods.heads.features import Records, joined
from lightning_unlearn.methods.heads.reading import Order

_ROUND_BYTES = 2**25  # of records that the ranks make, in all, between two meetings
_ROUND_ROWS = 2048  # on each rank; a kill loses the work since the last meeting
_SPOT_ROWS = 8


def encode_rows(encoder: Encoder, order: Order, done: int = 0, title: str = "Caching features") -> Iterator[Records]:
    """The records of the rows after the first `done`, on every rank. All must read it to the end, or fail together.

    Batches are cut before they are dealt to the ranks, so the backbone sees the same ones at any number of ranks.
    """
    run, ranks, size = encoder.run, encoder.run.ranks, encoder.size
    batches = order[done:].cut(size)
    each = batches_in_a_round(encoder.probe.width, size, ranks.size)
    with progress_bar(run, title, done, len(order)) as bar:

        def own() -> Iterator[Records]:
            for records in spot_checked(encoder, batches[ranks.rank :: ranks.size]):
                bar.update(min(len(records) * ranks.size, len(order) - bar.n))
                yield records

        made = own()
        for _ in range(0, len(batches), each * ranks.size):
            shares = ranks.gather(ranks.together(lambda: list(islice(made, each))))
            yield joined([share[turn] for turn in range(len(shares[0])) for share in shares if turn < len(share)])


def batches_in_a_round(width: int, size: int, ranks: int) -> int:
    """How many each rank makes between two meetings."""
    return max(1, min(_ROUND_BYTES // (2 * width * ranks), _ROUND_ROWS) // size)


def progress_bar(run: Run, title: str, done: int = 0, total: int | None = None) -> Any:
    """One of rows, which shows if the Trainer's own does."""
    quiet = run.ranks.rank > 0 or not getattr(run.trainer.progress_bar_callback, "is_enabled", False)
    return tqdm(desc=title, initial=done, total=total, unit="row", disable=quiet, leave=False, delay=1)


def spot_checked(encoder: Encoder, batches: list[Order], first: int = 0) -> Iterator[Records]:
    """Each batch's records. Of batches 0, 1, 2, 4, 8 and so on, some rows are read again without the others.

    So are those of a batch with longer rows than any before it, which its other rows are padded to.
    """
    groups = [[batch, *(() if number & (number - 1) else _pairs(batch))] for number, batch in enumerate(batches, first)]
    made = encoder.records([order for group in groups for order in group])
    for batch, *pairs in groups:
        largest, (records, *apart) = encoder.largest, islice(made, 1 + len(pairs))
        if not pairs and encoder.largest > largest:
            apart = list(encoder.records(_pairs(batch), one_worker=True))
        if (turn := _moved(encoder, records, *apart)) is not None:
            if (confirmed := _confirmed(encoder, batch, turn)) or (confirmed is None and encoder.remembers(batch)):
                raise UnlearningError(
                    "A row's features or target depend on the other rows of its batch, or of earlier ones, so a "
                    "request would not forget the row that it names. Something reorders the rows or mixes them: look "
                    "at the data set's `__getitems__`, the `collate_fn`, the batch-transfer hooks and the backbone. "
                    "Keep the order, pad on the right and mask the padding, and take no statistics over rows."
                )
            if confirmed is None and not encoder.alone:  # a generator out of reach may be mixing them
                encoder.alone = True
                (records,) = encoder.records([batch], one_worker=True)
        yield records


def _pairs(batch: Order) -> list[Order]:
    """Each spot with a copy of itself, since a backbone that ends in `squeeze()` cannot take one row."""
    return [batch[[place, place]] for place in _spots(len(batch))] if len(batch) > 1 else []


def _spots(rows: int) -> list[int]:
    """Places spread over a batch, from its first to its last: sorted rows have their padding at one end."""
    return np.linspace(0, rows - 1, min(rows, _SPOT_ROWS)).round().astype(int).tolist()  # type: ignore[no-any-return]


def _moved(encoder: Encoder, batch: Records, *pairs: Records) -> int | None:
    """Which of the rows that were read again has moved the most, if any has."""
    alone = [(place, pair[:1]) for place, pair in zip(_spots(len(batch)), pairs, strict=False)]
    moved = [turn for turn, (place, record) in enumerate(alone) if _has_moved(encoder, batch, place, record)]
    return max(moved, key=lambda turn: encoder.distances(batch, alone[turn][1])[alone[turn][0]], default=None)


def _confirmed(encoder: Encoder, batch: Order, turn: int) -> bool | None:
    """Rounding may depend on a batch's size, so only copies that fill the batch are held to the narrow tolerance.

    It gives `None` if the records vary from one reading to the next.
    """
    place = _spots(len(batch))[turn]
    if not (again := encoder.steady([batch, batch[[place] * len(batch)], batch[[place, place]]])):
        return None
    whole, copies, pair = again
    return _has_moved(encoder, whole, place, copies[:1]) or bool(encoder.differ(copies[:1], pair[:1], ROUGH).any())


def _has_moved(encoder: Encoder, batch: Records, place: int, alone: Records) -> bool:
    """Whether a row's record in its batch is far from the one that it has alone, or another's is much nearer."""
    if encoder.differ(batch[place : place + 1], alone, encoder.rounding).any():
        return True
    distances = encoder.distances(batch, alone)
    return bool(distances[place] > 8 * (distances.min() + 1))
