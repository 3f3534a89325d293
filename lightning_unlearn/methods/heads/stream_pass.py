"""The backbone's pass over a `Stream`. Its records wait in a nameless file, which the cache reads as it would rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from lightning_unlearn.data.ids import Roots, as_ids
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.stream import Named, NamedSamples, StreamSource
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.streaming import SCHEME, Streaming, nothing_streamed
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads.encoder import Encoder
from lightning_unlearn.methods.heads.feature_pass import batches_in_a_round, progress_bar, spot_checked
from lightning_unlearn.methods.heads.features import Records, check_same_kind
from lightning_unlearn.methods.heads.reading import Order, random_state
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.records.idsets import NO_IDS, Ids, name_some

DRAWS = "The random numbers that the stream draws as it is read carry nothing from one row to another."
_WATCHED = 64  # samples after the first, which may shuffle the whole stream
_WITNESSES, _LAPS = 32, 20  # a stream whose first rows have all come this often has no end


def why_unread(source: StreamSource) -> str | None:
    """What keeps a head from taking a stream's samples one by one."""
    if source.given is not source.loader:
        return f"it is a {type(source.given).__name__}. Pass a DataLoader"
    return None if source.loader.batch_size else "it has no `batch_size`. Leave the batching to the DataLoader"


@dataclass
class Stored(Encoder):
    """Gives the records that a pass has made, on rank 0 alone."""

    held: Records = field(default_factory=lambda: np.empty(0))
    free = True

    def records(self, orders: Sequence[Order], *, one_worker: bool = False) -> Iterator[Records]:
        content = self.held.view(np.uint8).reshape(len(self.held), -1)  # NumPy would not copy the padding
        return (content[order.indices].view(self.held.dtype)[:, 0] for order in orders)


def encode_stream(
    run: Run, probe: LinearProbe, raw: bool, file: IO[bytes] | None, check: Callable[[Records], None]
) -> Stored | None:
    """Read every rank's stream to its end. Rank 0 has the `file`, and gets the result."""
    assert run.stream is not None
    streaming, ranks, size = run.stream, run.ranks, run.stream.source.loader.batch_size or 1
    made, each = _encoded(run, streaming.source, probe, raw), batches_in_a_round(probe.width, size, ranks.size)
    sink = _Sink(streaming, file)
    with progress_bar(run, "Caching features") as bar:
        while parts := list(chain(*ranks.gather(ranks.together(lambda: list(islice(made, each)))))):
            check(parts[0][1])
            ranks.on_zero(lambda: sink.take(parts))
            bar.update(sum(len(ids) for ids, _, _ in parts))
    ids = ranks.together(lambda: sink.close() if file else NO_IDS)
    if file is None:
        return None
    held = np.asarray(np.memmap(file, np.uint8, "r")).view(sink.types[0])
    return Stored(replace(run, ranks=Ranks()), probe, _rows(held, ids, size, default_collate), raw, held=held)


def _rows(dataset: Any, ids: Ids, size: int, collate: Any) -> Rows:
    return Rows(DataLoader(dataset, size, collate_fn=collate), np.arange(len(ids)), ids, Roots((dataset,)), SCHEME)


def _encoded(run: Run, source: StreamSource, probe: LinearProbe, raw: bool) -> Iterator[tuple[Ids, Records, bool]]:
    """Each batch's ids and records, and whether the stream has drawn random numbers for it."""
    loader, size = source.loader, source.loader.batch_size or 1
    reader = source.reading(_Watched(loader.dataset, run.forgotten), _Parcel)
    vars(reader).update(drop_last=False, pin_memory=False, persistent_workers=False)
    encoder = None
    for number, parcel in enumerate(reader):
        samples = _Samples(parcel.opened(), copied=loader.collate_fn is not default_collate)
        rows = _rows(samples, parcel.ids, size, loader.collate_fn)
        encoder = replace(encoder, rows=rows) if encoder else Encoder(run, probe, rows, raw)
        # Rounding may depend on a batch's size, and which rows come last depends on the forgotten ones.
        places = np.resize(rows.indices, size)
        (records,) = spot_checked(encoder, [Order(places, rows.ids[places], 0 * places, probe.seed)], number)
        yield parcel.ids, records[: len(rows)], parcel.draws


class _Sink:
    """Rank 0's share of the pass."""

    def __init__(self, streaming: Streaming, file: Any) -> None:
        self.streaming, self.file, self.draws = streaming, file, False
        self.ids: list[Ids] = []
        self.types: list[np.dtype[Any]] = []
        self.witnesses = Counter[tuple[bytes, bytes]]()

    def take(self, parts: list[tuple[Ids, Records, bool]]) -> None:
        for ids, records, draws in parts:
            self.types = self.types or [records.dtype]
            check_same_kind([*self.types, records.dtype])
            self.file.write(records.view(np.uint8).data)
            self.ids.append(ids)
            self.streaming.tally.add(ids)
            self._witness(ids, records)
            self.draws |= draws
        self._refuse_repeats()

    def close(self) -> Ids:
        """The ids of the file's records."""
        if not self.ids:
            raise nothing_streamed()
        self.file.flush()
        self.streaming.end_pass(exhausted=True)
        self._refuse_repeats()
        assumptions = self.streaming.run.history.facts.assumptions
        if self.draws and DRAWS not in assumptions:
            assumptions.append(DRAWS)
            rank_zero_warn(
                "The stream draws random numbers as it is read. If they augment its samples, the head forgets exactly "
                "from the cached features, but a fresh fit has other bits. Turn the augmentation off, or do it in the "
                "`collate_fn`, where each row gets a seed of its own."
            )
        ids, self.ids = np.concatenate(self.ids), []
        return ids

    def _witness(self, ids: Ids, records: Records) -> None:
        names = {name for name, _ in self.witnesses}
        for place, name in enumerate(ids.tolist()):
            if name in names or len(self.witnesses) < _WITNESSES:
                row = name, records["features"][place].tobytes()
                if row in self.witnesses or len(self.witnesses) < _WITNESSES:
                    self.witnesses[row] += 1

    def _refuse_repeats(self) -> None:
        tally = self.streaming.tally
        again = tally.ids[tally.now > 1] if self.streaming.source.keyed else NO_IDS
        if len(self.witnesses) == _WITNESSES and min(self.witnesses.values()) >= _LAPS:
            again = as_ids(name for name, _ in self.witnesses)
        if len(again):
            raise UnlearningError(
                f"The stream repeats the samples {name_some(again)}, but a head reads each row once, to the stream's "
                "end. Turn off any resampling or repeating, and share the stream out among the ranks and workers. If "
                "shards use the same keys for different rows, give a function of `__url__` and `__key__` as `id`."
            )


class _Watched(NamedSamples):
    """Gives each sample with its one id, and whether it took random numbers to make."""

    def __iter__(self) -> Iterator[Any]:
        state = None
        for number, (names, sample) in enumerate(super().__iter__()):
            if len(names) != 1:
                raise UnlearningError(
                    "A step after the Stream shuffles, drops, splits or joins samples, so a head cannot tell whose "
                    "features it has. Put that step before the Stream."
                )
            yield (names, sample), state is not None and random_state() != state
            state = random_state() if number < _WATCHED else None


@dataclass(frozen=True)
class _Slot:
    kind: type[Tensor]
    dtype: torch.dtype
    number: int
    shape: torch.Size


class _Parcel:
    """Samples on their way from a worker. Their tensors travel as one, since each would take a file descriptor."""

    def __init__(self, watched: list[tuple[Named, bool]]) -> None:
        self.ids, self.draws = as_ids([names[0] for (names, _), _ in watched]), any(draws for _, draws in watched)
        parts: dict[torch.dtype, list[Tensor]] = {}

        def stow(tensor: Tensor) -> Tensor | _Slot:
            if tensor.layout is not torch.strided or vars(tensor):
                return tensor
            parts.setdefault(tensor.dtype, []).append(tensor.detach().as_subclass(Tensor).reshape(-1))
            return _Slot(type(tensor), tensor.dtype, len(parts[tensor.dtype]) - 1, tensor.shape)

        samples = [sample for (_, sample), _ in watched]
        self._samples = tree_map_only(Tensor, stow, samples) if get_worker_info() else samples
        self._values = {dtype: (torch.cat(flat), [len(part) for part in flat]) for dtype, flat in parts.items()}

    def opened(self) -> list[Any]:
        parts = {dtype: values.split(sizes) for dtype, (values, sizes) in self._values.items()}

        def fetch(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return parts[leaf.dtype][leaf.number].view(leaf.shape).as_subclass(leaf.kind)
            return leaf

        return list(tree_map(fetch, self._samples)) if parts else self._samples


@dataclass
class _Samples(Dataset[Any]):
    """One batch's samples. Some are read again, so a `collate_fn` of the user's gets `copied` ones to change."""

    samples: list[Any]
    copied: bool

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        sample = self.samples[index]
        return tree_map(_copy, sample) if self.copied else sample


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf
