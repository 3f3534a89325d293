"""From whatever the user passes as `forget` to sorted ids."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import IdSource, Roots, as_ids, check_scheme
from lightning_unlearn.data.request_files import read_request
from lightning_unlearn.data.rows import Rows, why_opaque
from lightning_unlearn.engine.positions import alike
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import History, Scheme
from lightning_unlearn.records.idsets import Ids, contains, name_some, union


def forget_ids(forget: Any, source: IdSource, history: History, known: Roots | None) -> Ids:
    """The distinct ids of a request. No forgotten row is read. `known` is the training data's root, if at hand."""
    if isinstance(forget, DataLoader | Dataset):
        return union([_ids_of_rows(forget, source, history, known)])
    trained = history.trained
    return union([listed_ids("forget", forget, history.facts.scheme, trained if history.facts.tracked else None)])


def listed_ids(argument: str, values: Any, scheme: Scheme | None, trained: Ids | None = None) -> Ids:
    """The ids in a sequence or a file, repeats included."""
    positions = scheme is not None and scheme.positions
    if isinstance(values, str | os.PathLike):
        if positions:
            raise UnlearningError(
                "This model's rows are known by their positions, which shift when data is rebuilt, so a file cannot "
                "name them safely. Train with `ids=`. If the data set is unchanged, pass `read_ids(path)` instead."
            )
        known = None if trained is None else lambda texts: contains(trained, as_ids(texts)).tolist()
        return as_ids(read_request(values, known))
    if isinstance(values, bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise UnlearningError(
            f"`{argument}` must be a sequence of ids or the path of a file"
            f"{', a DataLoader or a Subset' if argument == 'forget' else ''}, but got {values!r:.60}."
        )
    ids = as_ids(values)
    if positions and len(negative := ids[np.char.startswith(ids, b"-")]):
        raise UnlearningError(f"Positions count from 0, but `{argument}` has {name_some(negative)}.")
    return ids


def _ids_of_rows(forget: Any, source: IdSource, history: History, known: Roots | None) -> Ids:
    loader = forget if isinstance(forget, DataLoader) else DataLoader(forget)
    if cause := why_opaque(loader):
        raise UnlearningError(f"The rows to forget cannot be told, because {cause}. Pass a `Subset`, or their ids.")
    rows = Rows.of(loader, source, known)
    check_scheme(replace(rows.scheme, classes={}), history.facts.scheme, "the forget set")  # no label is read
    if known is None or not rows.scheme.positions or known.include(rows.roots):
        return rows.ids
    if not alike(history, known, rows.roots, rows.ids):
        raise UnlearningError(
            "The forget set comes from another data set than the training data, so its positions mean other "
            "rows. Use a `Subset` of the data set that `fit` saw, or pass the positions themselves."
        )
    return rows.ids
