"""The one pass of a frozen backbone over the data, shared out among the ranks."""

from collections.abc import Iterator
from itertools import islice

from tqdm.auto import tqdm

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
    each = max(1, min(_ROUND_BYTES // (2 * encoder.probe.width * ranks.size), _ROUND_ROWS) // size)
    quiet = ranks.rank > 0 or not getattr(run.trainer.progress_bar_callback, "is_enabled", False)
    with tqdm(desc=title, initial=done, total=len(order), unit="row", disable=quiet, leave=False, delay=1) as bar:

        def own() -> Iterator[Records]:
            for records in _spot_checked(encoder, batches[ranks.rank :: ranks.size]):
                bar.update(min(len(records) * ranks.size, len(order) - bar.n))
                yield records

        made = own()
        for _ in range(0, len(batches), each * ranks.size):
            shares = ranks.gather(ranks.together(lambda: list(islice(made, each))))
            yield joined([share[turn] for turn in range(len(shares[0])) for share in shares if turn < len(share)])


def _spot_checked(encoder: Encoder, batches: list[Order]) -> Iterator[Records]:
    """Each batch's records. Of batches 0, 1, 2, 4, 8 and so on, the first rows are read again without the others."""
    groups = [[batch] for batch in batches]
    for number, batch in enumerate(batches):
        if not number & (number - 1) and len(batch) >= min(encoder.size, 4) > 1:
            groups[number].append(batch[: min(len(batch) // 2, _SPOT_ROWS)])
    made = encoder.records([order for group in groups for order in group])
    for group in groups:
        records = list(islice(made, len(group)))
        again = encoder.steady(group) if len(group) > 1 and _moved(encoder, *records) else None
        if again and _moved(encoder, *again):
            raise UnlearningError(
                "A row's features or target depend on the other rows of its batch, so a request would not forget the "
                "row that it names. Something reorders the rows or mixes them: look at the data set's `__getitems__`, "
                "the `collate_fn`, the batch-transfer hooks and the backbone. Keep the order, mask any padding, and "
                "take no statistics over the batch. With `batch_size=1` no row has others."
            )
        yield records[0]


def _moved(encoder: Encoder, batch: Records, first: Records) -> bool:
    """Whether any of a batch's first rows is far from its own record, or much nearer to another's."""
    if encoder.differ(batch[: len(first)], first, ROUGH).any():
        return True
    distances = (encoder.distances(batch, first[place : place + 1]) for place in range(len(first)))
    return any(row[place] > 8 * (row.min() + 1) for place, row in enumerate(distances))
