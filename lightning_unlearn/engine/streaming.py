"""Training on a `Stream`: its ids are learnt as they pass, and its ranks are kept in step."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Protocol, Self

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.combined_loader import CombinedLoader

from lightning_unlearn.data.ids import check_scheme
from lightning_unlearn.data.shards import check_whole
from lightning_unlearn.data.stream import Screened, StreamSource
from lightning_unlearn.data.tally import Tally
from lightning_unlearn.engine.naming import SAME_NAMES, UNNAMED, earlier_namings
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import History, Scheme
from lightning_unlearn.records.idsets import Counts, Ids, name_some, union, without
from lightning_unlearn.records.lineage import Lineage

SCHEME = Scheme(positions=False, length=0, classes={})
STILL_HELD = (
    "The stream's files, such as tar shards, still hold the forgotten rows, unless they have been rewritten. Those "
    "rows are dropped by id whenever the stream is read, so an id must always name the same rows."
)
_THROUGH = "Every sample comes through a Stream, and nothing before the Stream mixes one row into another."
_OTHER_IDS = "Its samples must have the ids that `fit` recorded, or the forgotten ones could not be dropped."


def nothing_streamed(where: str = "") -> UnlearningError:
    """The refusal of a stream without a batch."""
    return UnlearningError(
        f"The stream yields nothing{where}, or only forgotten rows or too few for `drop_last`. Check its files, and "
        "give each rank a shard. A generator can be read only once: wrap an object whose `__iter__` starts anew."
    )


class Host(Protocol):
    """What is needed of the `Run`, which holds the `Streaming`."""

    model: LightningModule
    ranks: Ranks
    lineage: Lineage
    history: History
    forgotten: Ids
    assumptions: list[str]

    @property
    def has_batch_norm(self) -> bool: ...


class Streaming:
    """The streams of one fit or one request. Every rank has one, and rank 0 keeps the tally.

    Attributes:
        fitting: It is a fit's, and not a request's.
        spare: By how many batches the forgotten rows may leave an epoch short of its `length`.
        given: It is the request's `retain=`, which may have fewer rows than the ledger.
        retained: How many rows that has, once a pass has ended.
        whole: A pass has ended, which was meant to have every row.
        unshared: The ids that this rank has read outside an epoch.
    """

    def __init__(self, run: Host, *, fitting: bool = False, given: bool = False) -> None:
        self.run, self.fitting, self.given = run, fitting, given
        self.tally = Tally(run.history.trained, run.history.counts)
        self.length: int | None = None
        self.spare = 0
        self.retained: int | None = None
        self.whole = False
        self.unshared: list[Ids] = []
        self._first, self._checked = len(run.history.trained), set[Any]()

    def open(self, source: StreamSource, what: str) -> Screened:
        """Refuse a stream that cannot serve, or give its batches. It talks to no other rank, and `agree` follows."""
        facts, self.source = self.run.history.facts, source
        check_scheme(SCHEME, facts.scheme, what)
        if facts.scheme is not None and facts.scheme.paths and source.keyed:
            raise UnlearningError(f"This model's rows are known by their paths, and a key is not one. {_OTHER_IDS}")
        if None not in (facts.stream_key, source.key) and facts.stream_key != source.key:
            raise UnlearningError(f"The Stream has `id={source.key}`, and had `id={facts.stream_key}`. {_OTHER_IDS}")
        for path in source.shards():
            if path not in self._checked:
                check_whole(path)
                self._checked.add(path)
        assumed = facts.assumptions if self.fitting else self.run.assumptions
        self.former = tuple(key for key in earlier_namings(facts) if repr(key) != (source.key or repr(UNNAMED)))
        renamed = [SAME_NAMES] if self.former else []
        assumed += [sentence for sentence in (STILL_HELD, _THROUGH, *renamed) if sentence not in assumed]
        # Dropping rows may leave a last batch that BatchNorm refuses.
        self.no_lone = len(self.run.forgotten) > 0 and (source.loader.batch_size or 1) > 1 and self.run.has_batch_norm
        return _InStep(self)

    def agree(self) -> None:
        """Settle the batches of an epoch, if the streams state lengths. They still count the forgotten rows."""
        run, given, loader = self.run, self.source.given, self.source.loader
        history, rows = run.history, sized_len(loader.dataset) if given is loader and loader.batch_size else None
        lengths, sizes = zip(*run.ranks.gather((sized_len(given), rows)), strict=True)
        length, gone = None if None in lengths else max(lengths), history.count_rows(run.forgotten)
        if None not in sizes and loader.batch_size and sum(sizes) >= history.counts.sum():
            whole, rest = divmod(max(sizes) - gone // run.ranks.size, loader.batch_size)
            length = max(whole + (rest > self.no_lone and not loader.drop_last), 1)
        self.length, self.spare = run.ranks.broadcast((length, gone))  # only rank 0's history follows the tally

    def share(self) -> None:
        """Bring every rank's `unshared` ids into the tally."""
        own, self.unshared = union(self.unshared), []
        parts = self.run.ranks.gather(own)
        if self.run.ranks.rank == 0:
            self.tally.add(union(parts), counted=False)

    def end_pass(self, *, exhausted: bool) -> None:
        """On rank 0, when the streams are `exhausted`, or have reached their stated length."""
        tally, facts, loader = self.tally, self.run.history.facts, self.source.loader
        tally.settle()
        if not self.source.keyed:
            tally.count_pass()
        self.whole = not self.source.cut_to_epochs
        cut = loader.drop_last or not exhausted or self.source.given is not loader  # each worker may lose a tail
        slack = ((loader.batch_size or 1) if cut else self.no_lone) * max(loader.num_workers, 1) * self.run.ranks.size
        if self.fitting:
            facts.stream_varies |= int((tally.met & (tally.now == 0)).sum()) > slack
        elif self.given:
            self.retained = int(tally.counts[tally.met].sum())
        elif exhausted and self.whole and not facts.stream_varies and len(tally.ids) - self._first <= slack:
            absent = without(tally.ids[~tally.met], self.run.forgotten)
            if len(absent) > slack:
                raise UnlearningError(
                    f"The stream lacks retained rows that `fit` trained on: {name_some(absent)}. A shard may be "
                    "missing or truncated. Pass the data of all fits. Rows that were erased belong in the request. To "
                    "go on with fewer rows, pass the loader as `retain=`."
                )

    def news(self) -> tuple[Ids, Counts] | None:
        """On rank 0: bring the history's ids up to date, and return them if the ledger's are not."""
        history, tally = self.run.history, self.tally
        tally.settle()
        if not tally.changed:
            return None
        history.trained, history.counts, tally.changed = tally.ids, tally.counts, False
        return tally.ids, tally.counts

    def record(self) -> None:
        """On rank 0: enter the ids met so far in the ledger."""
        if trained := self.news():
            self.run.lineage.ledger.record_rows(trained)

    def certify(self) -> None:
        """On rank 0, after `share`, before a request stores weights."""
        tally, history = self.tally, self.run.history
        tally.settle()
        known = len(tally.ids) - self._first < tally.met.sum()
        if history.facts.tracked and tally.met.any() and not (known or self.given or history.facts.stream_varies):
            raise UnlearningError(
                f"The stream gave ids such as {name_some(tally.ids[tally.met])}, and none that `fit` recorded. "
                f"{_OTHER_IDS} If it just has other rows, pass the loader as `retain=`."
            )
        self.record()


@dataclass
class _News:
    """What a rank tells the others before each step."""

    ids: Ids | None  # `None` if it has no batch
    lapped: bool  # it has been through its stream in this epoch


class _InStep(Screened):
    """An `epoch` lasts until the longest rank's stream has ended. The others start over, as a sampler pads."""

    def __init__(self, streaming: Streaming) -> None:
        super().__init__(streaming.source, streaming.run.forgotten, no_lone=streaming.no_lone, former=streaming.former)
        self._streaming, self._ranks = streaming, streaming.run.ranks

    @property
    def steps_on_batches(self) -> bool:
        """Whether Lightning fetches the batches, and not the `training_step` itself."""
        return "dataloader_iter" not in inspect.signature(self._streaming.run.model.training_step).parameters

    def __len__(self) -> int:
        if self._streaming.length is None:
            raise TypeError("The stream states no length.")
        return self._streaming.length

    def __iter__(self) -> Iterator[Any]:
        """Batches with no regard to the other ranks: for a set number of steps, or for a hook that takes a look."""
        for ids, batch in self.named():
            self._streaming.unshared.append(ids)
            yield batch

    def epoch(self, *, ahead: bool) -> Iterator[Any]:
        """If its reader stays one batch `ahead`, and may never train on it, ids count when the next is asked for."""
        streaming, ranks, length = self._streaming, self._ranks, self._streaming.length
        batches, batch, lapped = self.named(), [None], False

        def read() -> _News:
            nonlocal lapped
            ids, batch[0] = next(batches, (None, None))
            lapped |= ids is None
            return _News(ids, lapped)

        streaming.share()
        streaming.tally.begin_pass()
        for number in count(1):
            news = self._meet(read)
            exhausted = all(part.lapped for part in news)
            # Lightning validates after the last batch of a stated length, so one that is nearly reached is filled.
            if exhausted and not (number > 1 and length is not None and 0 <= length - number < streaming.spare):
                break
            if any(part.ids is None for part in news):
                own = news[ranks.rank]
                batches = self.named() if own.ids is None else batches
                news = self._meet(read if own.ids is None else lambda: own)  # noqa: B023 - called at once
                if idle := [rank for rank, part in enumerate(news) if part.ids is None]:
                    raise nothing_streamed(f" on rank {idle[0]}")
            if ahead:
                yield batch[0]
            for part in news if ranks.rank == 0 else ():
                streaming.tally.add(part.ids, counted=not part.lapped)
            if number == length:  # Lightning asks for no more
                ranks.on_zero(partial(streaming.end_pass, exhausted=exhausted))
            if not ahead:
                yield batch[0]
        if number == 1:
            raise nothing_streamed()
        ranks.on_zero(lambda: streaming.end_pass(exhausted=True))

    def _meet(self, read: Callable[[], _News]) -> list[Any]:
        """`Ranks.together` and a `gather` in one exchange, since it comes with every step."""
        try:
            own = read()
        except Exception as error:
            self._ranks.gather(str(error))
            raise
        news: list[Any] = self._ranks.gather(own)
        for rank, part in enumerate(news):
            if isinstance(part, str):
                raise UnlearningError(f"On rank {rank}: {part}")
        return news


class Epochs(CombinedLoader):
    """What `Streaming.open` gave, for Lightning's loop."""

    def __init__(self, batches: _InStep) -> None:
        self._batches, self._epoch = batches, iter(list[tuple[int, Any]]())
        super().__init__(self._batches, "max_size_cycle")

    def __iter__(self) -> Self:
        super().__iter__()
        ahead = sized_len(self) is None and self._batches.steps_on_batches  # as Lightning's fetcher decides
        self._epoch = enumerate(self._batches.epoch(ahead=ahead))
        return self

    def __next__(self) -> Any:
        number, batch = next(self._epoch)
        return batch, number, 0

    def reset(self) -> None:
        self._epoch = iter(())
        super().reset()
