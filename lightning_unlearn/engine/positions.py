"""Whether positions in a data set mean the rows that they meant in `fit`. Equal lengths do not show that."""

from contextlib import suppress
from typing import Any

import numpy as np
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Dataset

from lightning_unlearn.data.ids import Roots
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import Ids, union, without
from lightning_unlearn.store.state import digest

SAME_ORDER = "Rows are known by position, and each data set given since the first fit has them in the same order."
_COMPARED = 32


def in_known_order(history: History, fitted: Roots | None, given: Roots) -> bool:
    """Whether nothing rests on the order of `given`: its rows have names, or it is the very data that was `fitted`."""
    scheme = history.facts.scheme
    return scheme is None or not scheme.positions or (fitted is not None and fitted.include(given))


def refuse_reordered(history: History, fitted: Roots, given: Roots, withdrawn: Ids) -> None:
    """Compare the training data with that of `fit`, as far as that can still be read."""
    same = True
    with suppress(Exception):  # a `teardown` may have closed its files
        same = alike(history, fitted, given, withdrawn)
    if not same:
        raise UnlearningError(
            "Rows are known by their positions, but the training data now has other rows there than in `fit`. Seed "
            "any split or shuffle in `setup`, which runs again after a `teardown`, or train with `ids=`."
        )


def alike(history: History, first: Roots, second: Roots, withdrawn: Ids) -> bool:
    """Whether some telling field agrees in some retained rows. Two views of one data set may differ in transforms."""
    others = without(history.trained, union([withdrawn, history.forgotten, history.pending]))
    positions = others[:: len(others) // _COMPARED + 1].astype(np.int64).tolist()
    if len(first) != len(second):
        return True
    fields = [_fields(roots, positions) for roots in (first, second)]
    return not any(fields) or bool(fields[0] & fields[1])


def _fields(roots: Roots, positions: list[int]) -> set[tuple[str, ...]]:
    dataset: Dataset[Any] = ConcatDataset(roots.datasets)
    with isolate_rng():
        rows = [[digest(leaf) for leaf in tree_leaves(dataset[position])] for position in positions]
    # A mask that is the same in all rows, or the row's own index, would agree in any two data sets.
    return {field for field in zip(*rows, strict=False) if len(set(field)) > 1} - {tuple(map(digest, positions))}
