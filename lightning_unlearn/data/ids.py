"""From a data set's rows to their ids."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.files import MAX_ID_BYTES
from lightning_unlearn.records.history import Scheme
from lightning_unlearn.records.idsets import NO_IDS, Ids

# The first form keeps YAML's "007" text.
IdSource = Sequence[str] | Sequence[Any] | NDArray[Any] | Tensor | str | Callable[[Any], Any] | None
Indices = NDArray[np.int64]

MAX_TABLE_BYTES = 1 << 32  # every id is padded to the longest


def as_ids(values: Iterable[Any]) -> Ids:
    """Whole numbers, text, paths or UUIDs as an array of ids, in the order given."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().numpy()
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] == 1:  # as `nonzero` gives them
        values = values[:, 0]
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu" and len(values):
        return values.astype(f"S{max(len(str(values.min())), len(str(values.max())))}")
    texts = [(v if type(v) is str else as_text(v)).encode(errors="surrogateescape") for v in values]
    width = max(map(len, texts), default=1)
    if width > MAX_ID_BYTES or width * len(texts) > MAX_TABLE_BYTES:
        raise UnlearningError(
            f"The longest of these {len(texts):,} ids has {width:,} bytes. The limits are {MAX_ID_BYTES:,} bytes, and "
            "4 GiB for that length times their number. Use shorter ids."
        )
    return np.array(texts, f"S{max(width, 1)}")


def as_text(value: Any) -> str:
    """One id."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool):
        raise UnlearningError("Got a boolean mask where ids are expected. Pass `mask.nonzero()`, or the ids it picks.")
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, PurePath):
        return value.as_posix()
    if isinstance(value, str | UUID):
        return str(value)
    raise UnlearningError(f"An id is a whole number or text, but got the {type(value).__name__} {value!r:.60}.")


def as_indices(values: Any, length: int) -> Indices:
    """A `Subset`'s or a sampler's indices as positions in `range(length)`."""
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    indices = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if indices.ndim == 2 and indices.shape[1] == 1:
        indices = indices[:, 0]
    if indices.size and (indices.dtype.kind not in "iu" or indices.ndim != 1):
        raise UnlearningError(
            f"Indices must be a flat list of whole numbers, but got {indices.dtype} of shape {indices.shape}. A "
            "boolean mask picks rows 0 and 1 over and over: pass `mask.nonzero()` instead."
        )
    indices = indices.astype(np.int64, copy=False)
    if len(outside := indices[(indices < -length) | (indices >= length)]):
        raise UnlearningError(f"The data set has {length:,} rows, and no row {first_few(outside.tolist())}.")
    return np.where(indices < 0, indices + length, indices)


@dataclass(frozen=True)
class Roots:
    """The data sets beneath any `Subset` and `ConcatDataset`, laid end to end as one root."""

    datasets: tuple[Any, ...]

    @classmethod
    def of(cls, dataset: Dataset[Any]) -> "Roots":
        """The roots of `dataset`, each once."""
        if isinstance(dataset, Subset):
            return cls.of(dataset.dataset)
        if isinstance(dataset, ConcatDataset):
            return cls(tuple({id(root): root for part in dataset.datasets for root in cls.of(part).datasets}.values()))
        return cls((dataset,))

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def include(self, other: "Roots") -> bool:
        """Whether every data set of `other` is one of these very objects."""
        return set(map(id, other.datasets)) <= set(map(id, self.datasets))

    def positions(self, dataset: Any) -> Indices:
        """Where each row of `dataset` lies in the root. No row is read."""
        if isinstance(dataset, Subset):
            beneath = self.positions(dataset.dataset)
            return beneath[as_indices(dataset.indices, len(beneath))]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self.positions(part) for part in dataset.datasets])
        start = sum(map(len, self.datasets[: list(map(id, self.datasets)).index(id(dataset))]))
        return np.arange(start, start + len(dataset))

    def scheme(self, source: IdSource) -> Scheme:
        """What a later data set must have in common with this one."""
        positions = source is None and not all(map(_is_folder, self.datasets))
        classes = {
            (f"{number}/{name}" if number else name): int(label)
            for number, root in enumerate(self.datasets)
            if _is_folder(root)
            for name, label in root.class_to_idx.items()
        }
        return Scheme(positions, len(self), classes, paths=source is None and not positions)

    def ids(self, positions: Indices, source: IdSource) -> Ids:
        """The ids of the rows at these positions."""
        if self.scheme(source).positions:
            return as_ids(positions)
        if source is None or isinstance(source, str) or callable(source):
            table = np.concatenate([NO_IDS, *(_table(_read(root, source), len(root)) for root in self.datasets)])
        else:
            table = _table(source, len(self))
        return table[positions]


def check_scheme(given: Scheme, trained: Scheme | None, what: str) -> None:
    """Refuse data whose ids or labels do not mean what they meant in `fit`."""
    if trained is None:
        return
    if given.positions != trained.positions:
        then, now = ("positions", "names") if trained.positions else ("names", "positions")
        raise UnlearningError(
            f"This model's rows are known by their {then}, but those of {what} by their {now}. Give the callback the "
            "same `ids=` as during `fit`, and the same kind of data set."
        )
    if given.paths and not trained.paths:
        raise UnlearningError(
            f"This model's rows got their names from `ids=`, but those of {what} are known by their paths. Give the "
            "callback the same `ids=` as during `fit`."
        )
    if given.positions and given.length != trained.length:
        raise UnlearningError(
            f"Rows are known by their positions in a data set of {trained.length:,} rows, but {what} comes from one "
            f"of {given.length:,}, where positions mean other rows. Use a `Subset` of the data set that `fit` saw. "
            "For data that gets rebuilt, train with `ids=`."
        )
    owners = {label: name for name, label in trained.classes.items() if "/" not in name}
    moved = [
        name
        for name, label in given.classes.items()
        if trained.classes.get(name, label) != label or ("/" not in name and owners.get(label, name) != name)
    ]
    if moved:
        raise UnlearningError(
            f"The classes {first_few(moved)} have other labels than during `fit`, because a class folder was removed "
            "or added. Keep every class folder, and pass `allow_empty=True` to ImageFolder."
        )


def is_table(dataset: Any) -> bool:
    """Whether it is a Hugging Face `Dataset`, which is no subclass of torch's."""
    return all(hasattr(type(dataset), name) for name in ("with_format", "column_names", "__len__"))


def _is_folder(dataset: Any) -> bool:
    # torchvision's DatasetFolder and its look-alikes, without the seconds that importing it takes
    return all(hasattr(dataset, name) for name in ("root", "samples", "class_to_idx"))


def _read(dataset: Any, source: str | Callable[[Any], Any] | None) -> Any:
    if source is None:
        prefix = os.path.join(dataset.root, "")  # noqa: PTH118 - as ImageFolder builds its paths
        return (os.fspath(sample[0]).removeprefix(prefix).replace(os.sep, "/") for sample in dataset.samples)
    if isinstance(source, str) and source in (getattr(dataset, "column_names", None) or ()) and is_table(dataset):
        return dataset.with_format("arrow", columns=[source])[:][source].to_pylist()  # no other column is decoded
    try:
        return getattr(dataset, source) if isinstance(source, str) else source(dataset)
    except (AttributeError, LookupError) as error:
        cause = f"its columns are {first_few(dataset.column_names)}" if is_table(dataset) else error
        raise UnlearningError(f"`ids={source!r}` gives no ids for a {type(dataset).__name__}: {cause}") from error


def _table(values: Any, length: int) -> Ids:
    table = as_ids(values)
    if len(table) != length:
        raise UnlearningError(
            f"`ids=` gave {len(table):,} ids for a root data set of {length:,} rows. It needs one id for each row of "
            "the data set beneath any `Subset`."
        )
    return table
