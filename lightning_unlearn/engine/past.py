"""What is known of the training that a lineage's first weights have been through."""

from contextlib import suppress
from enum import IntEnum, auto
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning.earlier_fits import earlier_data
from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.checks import method_of
from lightning_unlearn.engine.locate import default_root
from lightning_unlearn.engine.marks import read_marks, singling_out
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import training_rows
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.files import LEDGER_FILE
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.store.checkpoints import Stamp

_COMPARED = 512  # rows of each training, where their data sets are different objects


class Past(IntEnum):
    """From the best to the worst."""

    NOTHING = auto()
    PARTLY_COMPARED = auto()  # trained on rows of which a sample has none of these
    TRAINED = auto()  # on rows that may be these
    SAW_THE_ROWS = auto()


def past_of(run: Run) -> Past:
    """Judge the weights at the start of a first fit, and warn of a doubt that does not rule them out. Rank 0 asks."""
    if run.trainer.global_step or not run.history.facts.watched:
        return Past.SAW_THE_ROWS
    pasts = [_overlap(run, data) for data in earlier_data(run.model)]
    stamped = any(Stamp.of(part) for part in run.model.modules() if part is not run.model)
    past = max([*pasts, Past.TRAINED if stamped or _in_another_ledger(run) else Past.NOTHING])
    if past is Past.PARTLY_COMPARED:
        rank_zero_warn(
            "An earlier Trainer fitted this module, and a sample of its rows has none of this fit's. Requests will "
            "start from these weights, so ANY ROW THAT BOTH FITS HAVE WOULD NOT BE FORGOTTEN."
        )
    return past


def _in_another_ledger(run: Run) -> bool:
    """A new `dirpath` may be all that is new about a model."""
    roots = {run.lineage.folder.parent}
    with suppress(UnlearningError):  # a URL holds no ledger
        roots |= {default_root(run.trainer), Path(run.trainer.default_root_dir).absolute()}
    for folder in {path.parent for root in roots for path in root.glob(f"*/{LEDGER_FILE}")} - {run.lineage.folder}:
        with suppress(UnlearningError, OSError):
            if Ledger(folder).requests_behind(run.before.weights) is not None:
                rank_zero_warn(
                    f"The ledger in {folder} knows these weights, but this fit starts another, WHICH LACKS ITS "
                    "REQUESTS. To train that model further, give that folder as `dirpath`."
                )
                return True
    return False


def _overlap(run: Run, data: Any) -> Past:
    ours, theirs = run.rows, training_rows(data, None)
    if ours is None or theirs is None or not len(theirs):
        return Past.TRAINED
    if ours.roots.include(theirs.roots):
        places = [ours.roots.positions(rows.source.dataset)[rows.indices] for rows in (ours, theirs)]
        return Past.SAW_THE_ROWS if np.isin(places[0], places[1]).any() else Past.NOTHING
    if _share_names(ours, data, method_of(run.trainer).ids):  # under another transform, no content would agree
        return Past.TRAINED
    first, second = (_contents(rows) for rows in (ours, theirs))
    if not first or not second or not first.isdisjoint(second):  # a field such as a row's index may agree
        return Past.TRAINED
    return Past.NOTHING if max(len(ours), len(theirs)) <= _COMPARED else Past.PARTLY_COMPARED


def _share_names(ours: Rows, data: Any, ids: IdSource) -> bool:
    """Whole numbers count from 0 in any data set, and a list of ids is for this one alone."""
    if ours.scheme.positions or not (ids is None or isinstance(ids, str) or callable(ids)):
        return False
    try:
        theirs = training_rows(data, ids)
    except Exception:  # the user's function was not written for that data set
        return False
    return theirs is not None and not np.char.isdigit(np.intersect1d(ours.ids, theirs.ids)).all()


def _contents(rows: Rows) -> set[str]:
    some = rows.indices[:: -(-len(rows) // _COMPARED)].tolist()
    return singling_out(read_marks(rows.source.dataset, {str(index): index for index in some}, rows.source))
