"""Which rows a fit or a request may train and validate on."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lightning_unlearn._lightning.host import loaders_in, map_loaders
from lightning_unlearn.data.ids import IdSource, Roots, check_scheme
from lightning_unlearn.data.rows import Rows, dataset_of, why_opaque
from lightning_unlearn.data.samplers import custom_sampler
from lightning_unlearn.data.several import SeveralRows, is_several, why_unlisted
from lightning_unlearn.data.sources import Ability, why_unable
from lightning_unlearn.data.stream import Screened, StreamSource, refuse_unfollowed
from lightning_unlearn.engine.naming import check_names
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.screening import forgotten_beneath, screened
from lightning_unlearn.engine.streaming import Streaming
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import NO_IDS, Counts, Ids, contains, merge, name_some, tally, union, without


def fingerprint(ids: Ids) -> str:
    """What ranks compare instead of the ids."""
    return hashlib.sha256(f"{ids.dtype}".encode() + np.ascontiguousarray(ids).data).hexdigest()


def rows_of(loader: Any, ids: IdSource) -> Rows | None:
    """The rows that a loader serves, or `None` if they cannot be told."""
    return None if loader is None or why_opaque(loader) else Rows.of(loader, ids)


def training_rows(loaders: Any, ids: IdSource, *, several: bool = True) -> Rows | None:
    """As `rows_of`, and also for `several` loaders, unless `ids` gives nothing for one of their data sets."""
    if several and is_several(loaders) and not why_unlisted(loaders):
        with suppress(UnlearningError):
            return SeveralRows.among(loaders, ids)
    if several and custom_sampler(loaders) is not None:  # release 0.1 read no ids behind one
        with suppress(UnlearningError):
            return rows_of(loaders, ids)
        return None
    return rows_of(loaders, ids)


def takes_several(needs: Needs, history: History | None) -> bool:
    """Whether the rows of several loaders count. A lineage that began without them has ids of the user's own."""
    return needs.rows is Ability.NONE and not needs.prepared and (history is None or history.facts.tracked)


def pooled(ranks: Ranks, rows: Rows | None) -> tuple[Ids, Counts]:
    """The tally of the ids that any rank has. Where the ranks differ, the rows that share a name add up."""
    own = tally(NO_IDS if rows is None else rows.ids)
    if ranks.size == 1 or len(set(ranks.gather((fingerprint(own[0]), int(own[1].sum()))))) == 1:
        return own
    parts = ranks.gather(own)
    if rows is None or rows.scheme.positions or rows.scheme.paths:  # such an id is one row, whoever holds it
        return merge(parts)
    return tally(np.concatenate([np.repeat(*part) for part in parts]))


def why_underived(run: Run, loader: Any, rows: Rows | None) -> str | None:
    """Why a request cannot tell the retained rows from this training data, with the remedy, or `None`."""
    if (rows is not None and run.history.facts.tracked) or StreamSource.of(loader):
        return None
    cause = "a fit read rows without ids"
    if rows is None and (opaque := why_unlisted(loader)):
        cause = f"the training data is opaque: {opaque}"
    elif rows is None:
        cause = "`ids=` does not name the rows of all the loaders, or a fit read rows without ids"
    return (
        f"The retained rows cannot be derived, because {cause}. Pass `retain=` to `unlearn`, a loader of the training "
        "data without any row forgotten so far. One loader over a `Stream` needs none."
    )


def retain_from_fit(run: Run, loader: Any, rows: Rows | None, served: Ids, ids: IdSource) -> None:
    """Set `run.rows` to the rows that `fit` trained on, less everything forgotten so far. Some rank has `served`."""
    history = run.history
    if loader is None:
        raise UnlearningError(
            "The retained rows are needed, and no training data is at hand, as in a new process or after a spawned "
            "fit. Pass `train_dataloaders=` or `datamodule=`, as you did to `fit`."
        )
    if source := StreamSource.of(loader):
        run.stream = Streaming(run)
        run.opaque = run.stream.open(source, "the training data")
        return
    if (problem := why_underived(run, loader, rows)) or rows is None:
        raise UnlearningError(problem)
    check_scheme(rows.scheme, history.facts.scheme, "the training data")
    check_names(history, rows, ids, "the training data")
    run.rows = _retained(run, rows, served)
    if len(absent := without(without(history.trained, served), run.forgotten)):
        raise UnlearningError(
            f"The training data lacks retained rows that `fit` trained on: {name_some(absent)}. Pass the data of all "
            "fits, and seed any random split. Rows that were erased belong in the request. To go on with fewer rows, "
            "pass them as `retain=`."
        )


def retain_as_given(run: Run, retain: Any, ids: IdSource, known: Roots | None) -> None:
    """Take the user's `retain=`, and check it as far as its rows can be told."""
    if problem := why_unable(retain, Ability.REPLAY):
        raise UnlearningError(
            f"`retain` must be a DataLoader or other batches that can be read more than once, but {problem}."
        )
    if source := StreamSource.of(retain):
        run.stream = Streaming(run, given=True)
        run.opaque = run.stream.open(source, "`retain`")
        return
    refuse_unfollowed(loaders_in(retain), "`retain`")
    scheme = run.history.facts.scheme
    rows = identified(retain, run, ids, known)
    if rows is None:
        run.opaque = screen(retain, run, ids, known, "`retain`")
    else:
        check_scheme(rows.scheme, scheme, "`retain`")
        check_names(run.history, rows, ids, "`retain`")
        run.rows = _retained(run, rows, union([rows.ids]))
    if rows is None or scheme is None or (scheme.positions and not (known and known.include(rows.roots))):
        run.assumptions.append("The data given as `retain` holds no forgotten row, and only rows that were trained on.")


def validation_without(run: Run, build: Callable[[], Any], ids: IdSource, known: Roots | None) -> Callable[[], Any]:
    """From a function that builds the user's validation data to one that leaves the forgotten rows out of it."""

    def clean(loader: Any) -> Any:
        if (stream := _screened_stream(loader, run)) is not None:
            return stream
        rows = identified(loader, run, ids, known)
        if rows is None:
            run.assumptions.append("The validation data, whose rows have no known ids, holds no forgotten row.")
            return screen(loader, run, ids, known, "the validation data", trusts_length=False)
        return loader if len(kept := rows.without(run.forgotten)) == len(rows) else kept.loader()

    def validation() -> Any:
        loaders = build()
        return map_loaders(clean, loaders) if loaders is not None and len(run.forgotten) else loaders

    return validation


def screen(loaders: Any, run: Run, ids: IdSource, known: Roots | None, what: str, trusts_length: bool = True) -> Any:
    """Data whose rows cannot be listed as the lineage's, held to the ledger wherever its data sets give their ids.

    With `trusts_length`, positions count in any data set that is as long as the training data's root.
    """

    def one(loader: Any) -> Any:
        if (dataset := dataset_of(loader)) is None:
            return _screened_stream(loader, run) or loader
        rows = identified(DataLoader(dataset), run, ids, known)
        gone = (
            forgotten_beneath(dataset, run.forgotten, ids, known)
            if known and (not rows or rows.scheme.positions)
            else None
        )
        if gone is None and rows is not None and (trusts_length or not rows.scheme.positions):
            gone = contains(run.forgotten, rows.ids)
        return loader if gone is None else screened(loader, gone, what)

    loads = any(isinstance(leaf, DataLoader) or StreamSource.of(leaf) for leaf in loaders_in(loaders))
    return map_loaders(one, loaders) if loads else loaders


def _screened_stream(loader: Any, run: Run) -> Screened | None:
    """A Stream's ids are names, which say nothing about rows that are known by their positions."""
    source, scheme = StreamSource.of(loader), run.history.facts.scheme
    return None if source is None or (scheme and scheme.positions) else Screened(source, run.forgotten)


def identified(loader: Any, run: Run, ids: IdSource, known: Roots | None) -> Rows | None:
    """A loader's rows, if their ids mean what the lineage's do."""
    if not why_opaque(loader):
        with suppress(UnlearningError):  # another data set, for which `ids` gives nothing
            rows, scheme = Rows.of(loader, ids, known), run.history.facts.scheme
            if not rows.scheme.positions and not (scheme and scheme.positions):
                return None if scheme and rows.scheme.paths and not scheme.paths else rows
            if scheme and scheme.positions and rows.scheme.positions and rows.scheme.length == scheme.length:
                return rows
    return None


def _retained(run: Run, rows: Rows, served: Ids) -> Rows:
    """`served` is the rows' distinct ids in order, in which they are far quicker to look up."""
    # Rows that no fit saw, such as a validation split, would enter the model unrecorded.
    unseen = without(served, run.history.trained) if run.history.facts.tracked else served[:0]
    keep = ~contains(union([run.forgotten, unseen]), rows.ids)
    if not keep.any():
        raise UnlearningError("None of the retained rows is in the training data given. Pass the data that `fit` saw.")
    retained = rows.select(keep)
    run.assumptions += retained.sampler_assumptions()
    return retained
