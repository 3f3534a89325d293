"""From whatever the user passes as `forget` to sorted ids."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import IdSource, Roots, as_ids, check_scheme, is_table
from lightning_unlearn.data.request_files import read_request
from lightning_unlearn.data.rows import Rows, why_opaque
from lightning_unlearn.data.stream import Stream, StreamSource
from lightning_unlearn.data.wrappers import Beneath
from lightning_unlearn.engine.marks import share_a_field
from lightning_unlearn.engine.naming import check_names
from lightning_unlearn.engine.positions import mark, reordered
from lightning_unlearn.engine.streaming import SCHEME
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import History, Scheme
from lightning_unlearn.records.idsets import Ids, contains, name_some, union


def forget_ids(forget: Any, source: IdSource, history: History, known: Roots | None) -> Ids:
    """The distinct ids of a request. Only a stream is read. `known` is the training data's root, if at hand."""
    if stream := StreamSource.of(DataLoader(forget) if isinstance(forget, Stream) else forget):
        check_scheme(SCHEME, history.facts.scheme, "the forget set")
        return stream.ids()
    if isinstance(forget, DataLoader | Dataset) or is_table(forget):
        return union([_ids_of_rows(forget, source, history, known)])
    facts = history.facts
    ids = union([listed_ids("forget", forget, facts.scheme, history.trained if facts.tracked else None)])
    if facts.split_of is not None and facts.scheme is not None and len(ids):
        rank_zero_warn(
            f"These positions count in the wrapper of {facts.scheme.length:,} rows that `fit` was given, and not in "
            f"the full set of {facts.split_of:,} beneath its split. To name rows of that, pass a `Subset` of it."
        )
    return ids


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
    scheme = history.facts.scheme
    by_place = scheme is not None and (
        scheme.positions or not (source is None or isinstance(source, str) or callable(source))
    )
    if known is not None and by_place and (ids := _ids_beneath(loader, source, history, known)) is not None:
        return ids
    rows = Rows.of(loader, source, known)
    check_scheme(replace(rows.scheme, classes={}), scheme, "the forget set")  # no label is read
    check_names(history, rows, source, "the forget set")
    foreign = rows.scheme.positions and not (known and known.include(rows.roots))
    if foreign and reordered(history, rows.roots, rows.ids, known, loader):
        raise _another_data_set()
    return rows.ids


def _ids_beneath(loader: DataLoader[Any], source: IdSource, history: History, known: Roots) -> Ids | None:
    """The ids of rows that are given by their places in the full set, which the training data wraps a part of."""
    if known.include(Roots.of(loader.dataset)):
        return None
    beneath = Beneath.of(known)
    if (positions := beneath.positions(loader.dataset)) is None:
        return None
    wanted, every = positions[Rows.of(loader, None).indices], known.ids(np.arange(len(known)), source)
    named = np.isin(beneath.table, wanted)
    others = as_ids(np.flatnonzero(~named & ~contains(union([history.forgotten, history.pending]), every)))
    if share_a_field(mark(known, others, loader), mark(Roots((beneath.dataset,)), others, loader)) is False:
        raise _another_data_set()  # the wrapper does not keep the rows in their order
    outside = as_ids([f"row {place} of the full set" for place in np.setdiff1d(wanted, beneath.table)])
    return np.concatenate([every[named], outside])


def _another_data_set() -> UnlearningError:
    return UnlearningError(
        "The forget set comes from another data set than the training data, so its positions mean other rows. Use a "
        "`Subset` of the data set that `fit` saw, or pass the positions themselves."
    )
