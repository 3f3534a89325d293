"""The warning that a request takes most of a class. It goes by labels that are stored, and reads no row."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from lightning_unlearn.data.ids import IdSource, Roots
from lightning_unlearn.data.rows import dataset_of
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import identified
from lightning_unlearn.records.idsets import contains, without

Labels = NDArray[Any]

_ATTRIBUTES = ("targets", "labels", "_labels", "label", "y", "Y")


def warn_of_classes(removed: Labels, retained: Iterable[Labels]) -> None:
    """Warn of the classes that lose more rows than they keep. `retained` is read only until none can."""
    lost, kept = _tally(removed), Counter[Any]()
    for block in retained:
        kept += _tally(block)
        if kept >= lost:
            return
    if 2 * len(kept + lost) > (kept + lost).total():  # whole numbers that hardly repeat are no classes
        return
    thinned = [f"{name!r} ({n:,} of {n + kept[name]:,} rows)" for name, n in lost.most_common() if n > kept[name]]
    if thinned:
        more = f" and of {len(thinned) - 5:,} more" * (len(thinned) > 5)
        rank_zero_warn(
            f"This request removes most of class {', of class '.join(thinned[:5])}{more}. Expect the model to miss "
            "such rows, and check it for each class before you release it."
        )


def samples(rows: int) -> list[slice]:
    """Evenly spread parts that together make all rows. A small request needs only the first."""
    count = -(-rows // 4096)
    return [slice(start, rows, count) for start in range(count)]


def check_classes(run: Run, loader: Any, source: IdSource) -> None:
    """Warn by the labels that the training data lists, or else by the folders in an `ImageFolder`'s ids."""
    history, scheme, dataset = run.history, run.history.facts.scheme, dataset_of(loader)
    if scheme is not None and scheme.paths:  # these also tell of rows that are erased already
        parts = (without(history.trained[sample], run.forgotten) for sample in samples(len(history.trained)))
        warn_of_classes(_folders(run.removed), map(_folders, parts))
    elif dataset is not None:
        roots = Roots.of(dataset)
        tables = [table for table in map(_labels, roots.datasets) if table is not None]
        if len(tables) == len(roots.datasets) and (rows := identified(loader, run, source, None)):
            labels = np.concatenate(tables)[roots.positions(dataset)[rows.indices]]
            kept = (labels[sample][~contains(run.forgotten, rows.ids[sample])] for sample in samples(len(rows)))
            warn_of_classes(labels[contains(run.removed, rows.ids)], kept)


def _tally(labels: Labels) -> Counter[Any]:
    names, counts = np.unique(labels, return_counts=True)
    return Counter(dict(zip(names.tolist(), counts.tolist(), strict=True)))


def _folders(ids: Labels) -> Labels:
    return np.array([name.partition(b"/")[0].decode(errors="replace") for name in ids.tolist()])


def _labels(dataset: Any) -> Labels | None:
    """One whole number or name for each row, where torchvision, `TensorDataset` and most users keep it."""
    fields = getattr(dataset, "__dict__", {})  # a property might read every row
    candidates: list[Any] = [
        *map(fields.get, _ATTRIBUTES),
        *(dataset.tensors[1:2] if isinstance(dataset, TensorDataset) else ()),
    ]
    for values in candidates:
        with suppress(TypeError, ValueError, LookupError, RuntimeError):
            if len(values) == len(dataset) and np.shape(values[:1]) in ((1,), (1, 1)):
                labels = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
                if labels.dtype.kind in "iubU":
                    return labels.reshape(-1)
    return None
