"""Streams whose samples have ids, and loaders that leave the forgotten ones out."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_unlearn.data.ids import as_ids, as_text, is_table
from lightning_unlearn.data.rows import dataset_of, start_worker
from lightning_unlearn.data.shards import check_whole, local_shards, without_keys
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.idsets import NO_IDS, Ids, union
from lightning_unlearn.store.objects import reachable

Named = tuple[list[str], Any]  # a sample, with the ids that were let through to make it
Keys = tuple[Hashable, ...]

# Set only while the library reads: the ids to drop, the list that takes the others, and the keys of earlier fits.
_READING: ContextVar[tuple[frozenset[str], list[str], Keys] | None] = ContextVar("reading", default=None)


class Stream(IterableDataset[Any]):
    """Names the samples of an iterable, so that `fit` records them and forgotten ones are dropped before batching.

    Outside a `fit` or a request it yields every sample. Its length and other attributes are those of `dataset`, and
    a method that gives a data set, as `shuffle` does, gives a `Stream` of that.

    Args:
        dataset: Single samples, such as a WebDataset pipeline or a streaming Hugging Face data set. It shares itself
            out among workers and ranks, as it would without the wrapper.
        id: A sample's key or index, or a function of a sample. Ids are whole numbers or text, and may be shared.

    Examples:
        >>> [sample["x"] for sample in Stream([{"user": "a", "x": 1}, {"user": "b", "x": 2}], id="user")]
        [1, 2]
    """

    dataset: Any
    id: Any

    def __init__(self, dataset: Iterable[Any], id: Hashable | Callable[[Any], Any]) -> None:
        if isinstance(dataset, str | bytes | Mapping | DataLoader) or not isinstance(dataset, Iterable):
            raise ValueError(f"`dataset` must be an iterable of single samples, but got {dataset!r:.60}.")
        if id is None or not (callable(id) or isinstance(id, Hashable)):
            raise ValueError(f"`id` must be a key or a function of a sample, but got {id!r:.60}.")
        vars(self).update(dataset=dataset, id=id)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        value = getattr(self.dataset, name)
        return partial(self._chained, value) if isinstance(value, MethodType) else value

    def _chained(self, method: MethodType, /, *args: Any, **options: Any) -> Any:
        made = method(*args, **options)
        return Stream(made, self.id) if isinstance(made, IterableDataset | type(self.dataset)) else made

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook or a `worker_init_fn` may set the data set's epoch or its share."""
        if name in vars(self) or not hasattr(self.dataset, name):
            vars(self)[name] = value
        else:
            setattr(self.dataset, name, value)

    def __len__(self) -> int:
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        reading, worker = _READING.get(), get_worker_info()
        if worker and worker.id and (isinstance(self.dataset, Sequence) or is_table(self.dataset)):
            return iter(())  # it does not share itself out, so each worker would serve all of it
        return iter(self.dataset) if reading is None else self._kept(*reading)

    def _kept(self, forgotten: frozenset[str], met: list[str], former: Keys) -> Iterator[Any]:
        name, key, calls = None, self.id, callable(self.id)
        early = bool(forgotten) and key == "__key__"
        try:
            for number, sample in enumerate(without_keys(self.dataset, forgotten) if early else self.dataset):
                try:
                    found = key(sample) if calls else sample[key]
                    text = found if type(found) is str else as_text(found)
                    if not text:
                        raise UnlearningError("It is empty.")
                except Exception as error:
                    raise self._nameless(sample, number, name, error) from error
                name = text
                if name not in forgotten:
                    for other in former if forgotten else ():
                        if (old := _id_under(other, sample)) in forgotten:
                            raise UnlearningError(
                                f"The sample {name!r} was forgotten as {old!r}, by its {other!r}. Give the Stream "
                                f"`id={other!r}`, so that its samples have the ids that the ledger knows."
                            )
                    met.append(name)
                    yield sample
        except UnlearningError:
            raise
        except Exception as error:  # a reader names its file in any of the arguments
            raise UnlearningError(
                f"The stream failed {_place(name)}, with {type(error).__name__}: {error}\nIf a file is truncated or "
                "damaged, restore it and try again."
            ) from error

    def _nameless(self, sample: Any, number: int, previous: str | None, error: Exception) -> UnlearningError:
        if isinstance(sample, Mapping):
            file = f" of {sample['__url__']}" if "__url__" in sample else ""
            what = f"{sample['__key__']!r}{file}" if isinstance(sample.get("__key__"), str) else f"{number:,}{file}"
            has = f"It has the keys {first_few(list(sample))}."
        else:
            what, has = f"{number:,}", f"It is a {type(sample).__name__}."
        cause = error if isinstance(error, UnlearningError) else f"{type(error).__name__}: {error}"
        source = getattr(self.id, "__name__", repr(self.id))
        return UnlearningError(
            f"Sample {what}, {_place(previous)}, has no id under `id={source}`. {has} {cause}\n"
            "Give every sample an id. Put the Stream before any step that drops the id or makes batches, as in "
            "`wds.DataPipeline(Stream(samples, '__key__'), wds.to_tuple('jpg', 'cls'))`."
        )


def _id_under(key: Hashable, sample: Any) -> str | None:
    with suppress(Exception):  # it has no such key, or no id there
        if not isinstance(sample, Mapping) or key in sample:
            return as_text(sample[key])
    return None


def _place(previous: str | None) -> str:
    return "at the start of the stream" if previous is None else f"after the id {previous!r}"


@dataclass(frozen=True)
class StreamSource:
    """A loader whose samples come through `streams`. `given` is `loader`, or WebDataset's pipeline around it."""

    given: Any
    loader: DataLoader[Any]
    streams: list[Stream]

    @classmethod
    def of(cls, given: Any) -> "StreamSource | None":
        """What the user's loader reads, if that has a `Stream` in it."""
        if isinstance(given, Screened):
            return given.source
        stages = getattr(given, "__dict__", {}).get("pipeline")
        loader = stages[0] if isinstance(stages, list) and stages else given
        if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, IterableDataset):
            return None
        if type(loader).__iter__ is not DataLoader.__iter__:
            return None
        if isinstance(loader.dataset, Stream):
            return cls(given, loader, [loader.dataset])
        streams = [value for value in reachable([loader.dataset]) if isinstance(value, Stream)]
        return cls(given, loader, streams) if streams else None

    @property
    def keyed(self) -> bool:
        """Whether the ids are WebDataset's keys, each of which names one row however often it is read."""
        return all(stream.id == "__key__" for stream in self.streams)

    @property
    def cut_to_epochs(self) -> bool:
        """Whether WebDataset's `with_epoch` sets the length of a pass, which then need not have every row."""
        parts = [self.given, self.loader.dataset, *(stream.dataset for stream in self.streams)]
        return any(getattr(part, "__dict__", {}).get("nsamples", 0) > 0 for part in parts)

    @property
    def key(self) -> str | None:
        """How the samples get their ids, where that can be told from another way."""
        keys = {repr(stream.id) for stream in self.streams if not callable(stream.id)}
        return keys.pop() if len(keys) == 1 else None

    def shards(self) -> list[Path]:
        """Its tar files on this machine."""
        return local_shards([stream.dataset for stream in self.streams])

    def ids(self) -> Ids:
        """The distinct ids of one reading, in this process."""
        for path in self.shards():
            check_whole(path)
        return union([as_ids(name for names, _ in NamedSamples(self.loader.dataset, NO_IDS) for name in names)])

    def reading(self, dataset: "NamedSamples", collate: Callable[[Any], Any]) -> DataLoader[Any]:
        """A loader like the user's, with workers of its own."""
        twin = copy.copy(self.loader)
        vars(twin).update(dataset=dataset, collate_fn=collate, worker_init_fn=start_worker(twin), _iterator=None)
        return twin


def refuse_unfollowed(loaders: Iterable[Any], what: str) -> None:
    """Refuse a `Stream` that would be read as if outside a run, with its forgotten rows."""
    for loader in loaders:
        if dataset_of(loader) is None and not StreamSource.of(loader):
            holder = loader.dataset if isinstance(loader, DataLoader) else loader
            if any(isinstance(value, Stream) for value in reachable([holder])):
                raise UnlearningError(
                    f"The Stream in {what} is read by a {type(loader).__name__}, which iterates in its own way, so "
                    "ids could be neither recorded nor dropped. Put it in a plain DataLoader or a WebLoader, with "
                    "`batch_size=None` if the batches are made already."
                )


class NamedSamples(IterableDataset[Named]):
    """The samples of a data set that has Streams in it, without the forgotten ones.

    `former` has the other keys that named them in earlier fits.
    """

    def __init__(self, dataset: Any, forgotten: Ids, former: Keys = ()) -> None:
        self.dataset, self._former = dataset, former
        self._forgotten = frozenset(map(as_text, forgotten.tolist()))

    def __iter__(self) -> Iterator[Named]:
        met: list[str] = []
        context, end, first = copy_context(), object(), True
        context.run(_READING.set, (self._forgotten, met, self._former))
        samples = context.run(iter, self.dataset)
        while (sample := context.run(next, samples, end)) is not end:
            if first and not met:
                raise UnlearningError(
                    "The data set yields a sample that has come through no Stream, or through one in another thread or "
                    "process, so its id is unknown. Wrap the whole data set in a Stream."
                )
            names, first = met.copy(), False
            met.clear()
            yield names, sample


def _collated(collate: Callable[[Any], Any], batched: bool, no_lone: bool, named: Any) -> tuple[Ids, Any] | None:
    if not batched:
        return as_ids(named[0]), collate(named[1])
    if no_lone and len(named) == 1:
        return None
    return as_ids([name for names, _ in named for name in names]), collate([sample for _, sample in named])


class Screened:
    """The batches of the user's loader, less the forgotten samples. With `no_lone`, none has a single row.

    Its other attributes are those of the user's loader.
    """

    def __init__(self, source: StreamSource, forgotten: Ids, *, no_lone: bool = False, former: Keys = ()) -> None:
        self.source, loader = source, source.loader
        collate = partial(_collated, loader.collate_fn, loader.batch_size is not None, no_lone)
        self._loader = source.reading(NamedSamples(loader.dataset, forgotten, former), collate)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("source", "sampler"):  # Lightning would replace a sampler
            raise AttributeError(name)
        return getattr(self.source.given, name)

    @property
    def _iterator(self) -> Any:
        """Through this, Lightning ends persistent workers."""
        return self._loader._iterator

    @_iterator.setter
    def _iterator(self, iterator: Any) -> None:
        self._loader._iterator = iterator

    @property
    def worker_init_fn(self) -> Callable[[int], None] | None:
        """Lightning sets it to seed the workers."""
        return self._loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Callable[[int], None]) -> None:
        self._loader.worker_init_fn = function

    def __len__(self) -> int:
        return len(self.source.given)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return (batch for _, batch in self.named())

    def named(self) -> Iterator[tuple[Ids, Any]]:
        """Each batch, with the ids that were let through to make it."""
        given, met = self.source.given, list[Any]()
        if given is self.source.loader:
            yield from filter(None, self._loader)
            return

        def batches() -> Iterator[Any]:
            for ids, batch in filter(None, self._loader):
                met.extend(ids.tolist())
                yield batch

        pipeline = copy.copy(given)
        pipeline.pipeline = [batches, *given.pipeline[1:]]
        for batch in pipeline:
            ids = as_ids(met)
            met.clear()
            yield ids, batch
