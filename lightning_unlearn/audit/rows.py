"""The rows of an audit: which are retained, forgotten and held out, and the mislabelled canaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import as_indices
from lightning_unlearn.data.rows import Rows, why_opaque
from lightning_unlearn.errors import UnlearningError, check_count

Places = NDArray[np.int64]


class Pool(Dataset[Any]):
    """The training rows, then the test rows, then the canaries. A run trains on a `Subset`, and ids are places here."""

    def __init__(self, train: Any, test: Any, label: int | str) -> None:
        self.train, self.test, self.label = train, test, label
        self.canaries: list[tuple[int, int]] = []  # a test row, and its wrong label

    def __len__(self) -> int:
        return len(self.train) + len(self.test) + len(self.canaries)

    def __getitem__(self, place: int) -> Any:
        place = int(place)
        if place < len(self.train):
            return self.train[place]
        if (place := place - len(self.train)) < len(self.test):
            return self.test[place]
        source, wrong = self.canaries[place - len(self.test)]
        row = self.test[source]
        old = row[self.label]
        changed: Any = dict(row) if isinstance(row, Mapping) else list(row)
        if isinstance(old, Tensor):  # collating needs the type and shape of the other labels
            changed[self.label] = old.new_full(old.shape, wrong)
        elif isinstance(old, np.ndarray | list):
            changed[self.label] = np.full_like(old, wrong) if isinstance(old, np.ndarray) else [wrong]
        else:
            changed[self.label] = type(old)(wrong)
        if isinstance(row, tuple):
            return type(row)(*changed) if hasattr(row, "_fields") else tuple(changed)
        return changed

    def labels(self, places: Places) -> Places:
        """The class of each of these rows."""
        try:
            values = [np.asarray(self[place][self.label]).item() for place in places]
        except (LookupError, TypeError, ValueError) as error:
            raise UnlearningError(
                f"The audit needs one class label at `row[{self.label!r}]` of every row ({error!r}). Give its place or "
                "key as `label`."
            ) from error
        for value in values:
            if not (isinstance(value, int | float) and value >= 0 and float(value).is_integer()):
                raise UnlearningError(f"The audit is for classifiers, but a row's label is {value!r}, not a class.")
        return np.array(values, dtype=np.int64)


@dataclass
class Split:
    """Places in the pool.

    `held_out` and `kept` are test rows and retained rows like the forgotten ones. `pairs` has two canaries a line.
    """

    pool: Pool
    source: DataLoader[Any]
    retained: Places
    forgotten: Places
    test: Places
    held_out: Places
    kept: Places
    pairs: Places

    def chosen(self, coins: NDArray[np.bool_]) -> Places:
        """Of each pair the second canary where its coin is true, and else the first."""
        return np.where(coins, self.pairs[:, 1], self.pairs[:, 0])

    def loader(self, places: Places, *, training: bool) -> DataLoader[Any]:
        """Some rows, batched as the user's loader batches its own."""
        source, batches = self.source, self.source.batch_sampler
        return DataLoader(
            data.Subset(self.pool, places.tolist()),
            batch_size=getattr(batches, "batch_size", 1),
            shuffle=training and not isinstance(getattr(batches, "sampler", None), data.SequentialSampler),
            drop_last=training and getattr(batches, "drop_last", False),
            num_workers=source.num_workers,
            collate_fn=source.collate_fn,
            worker_init_fn=source.worker_init_fn,
            pin_memory=source.pin_memory,
            multiprocessing_context=source.multiprocessing_context,
        )


def split_rows(
    train: Any, test: Any, forget: int | Sequence[int], canaries: int, label: int | str, random: np.random.Generator
) -> Split:
    """Check the data, and draw everything about it that an audit draws."""
    served = _served("train", train)
    if served.weighted or served.batch_size is None:
        raise UnlearningError("`train` must draw its rows evenly, and batch them. Use `shuffle` and `batch_size`.")
    if hasattr(test, "__getitem__") and hasattr(test, "__len__"):  # a map-style data set need not subclass `Dataset`
        test = DataLoader(test)
    tests = _served("test", test)
    if served.roots.include(tests.roots):
        shared = np.intersect1d(served.ids, Rows.of(tests.source, None, served.roots).ids)
        if len(shared):
            raise UnlearningError(f"{len(shared):,} rows of `test` are in `train` too. It must hold unseen rows only.")
    if len(tests) < 2 * canaries:
        raise UnlearningError(
            f"{canaries} canaries need {2 * canaries} test rows, but `test` has {len(tests)}. Lower `canaries`."
        )
    pool = Pool(served.dataset, tests.dataset, label)
    forgotten = _forgotten(forget, served, len(tests), random)
    test_places = len(served) + np.arange(len(tests))
    labels = pool.labels(test_places)
    if len(np.unique(labels)) < 2:
        raise UnlearningError("`test` has one class only, so no row of it can be mislabelled. Give it at least two.")
    pool.canaries = _canaries(labels, canaries, random)
    retained, wanted = np.setdiff1d(np.arange(len(served)), forgotten), pool.labels(forgotten)
    held_out = test_places[_like(wanted, labels, random)]
    candidates = random.permutation(retained)[: len(tests)]  # reading a label may mean decoding an image
    kept = candidates[_like(wanted, pool.labels(candidates), random)]
    pairs = len(served) + len(tests) + np.arange(2 * canaries).reshape(-1, 2)
    return Split(pool, train, retained, forgotten, test_places, held_out, kept, pairs)


def _canaries(labels: Places, pairs: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """Test rows with wrong labels. A pair shares its label, so that the model's liking for a class cancels out."""
    classes, sources = np.unique(labels), random.choice(len(labels), 2 * pairs, replace=False)
    if len(classes) == 2:  # then it must share its true class too, which all pairs but one can
        sources = sources[np.argsort(labels[sources], kind="stable")]
        wrong = classes.sum() - labels[sources]
    else:
        wrong = np.repeat([random.choice(np.setdiff1d(classes, true)) for true in labels[sources].reshape(-1, 2)], 2)
    return list(zip(sources.tolist(), wrong.tolist(), strict=True))


def _served(name: str, loader: Any) -> Rows:
    if problem := why_opaque(loader):
        raise UnlearningError(f"`{name}` must be a DataLoader whose rows can be told, but {problem}.")
    return Rows.of(loader, None)


def _forgotten(forget: Any, served: Rows, tests: int, random: np.random.Generator) -> Places:
    if isinstance(forget, Integral):
        count = check_count("forget", forget)
        places = np.sort(random.permutation(len(served))[:count])
    elif isinstance(forget, str | bytes) or not isinstance(forget, Sequence | np.ndarray | Tensor):
        raise ValueError(f"`forget` must be a number of rows, or indices into `train.dataset`, but got {forget!r:.80}.")
    else:
        indices = np.unique(as_indices(forget, len(served.source.dataset)))  # type: ignore[arg-type]
        if len(unserved := np.setdiff1d(indices, served.indices)):
            raise UnlearningError(f"`forget` names row {unserved[0]} of the data set, which `train` does not serve.")
        places, count = np.flatnonzero(np.isin(served.indices, indices)), len(indices)
    if not 0 < count < len(served) or count > tests:
        raise UnlearningError(
            f"`forget` names {count:,} rows. It must name at least one, fewer than the {len(served):,} of `train`, "
            f"and no more than the {tests:,} of `test`, which they are compared with."
        )
    return places


def _like(wanted: Places, labels: Places, random: np.random.Generator) -> Places:
    """As many rows as `wanted`, of the same classes while those last. Else an attack could win by the class alone."""
    order = random.permutation(len(labels))
    counts = zip(*np.unique(wanted, return_counts=True), strict=True)
    matched = np.concatenate([order[labels[order] == label][:count] for label, count in counts])
    return np.concatenate([matched, order[~np.isin(order, matched)]])[: len(wanted)]
