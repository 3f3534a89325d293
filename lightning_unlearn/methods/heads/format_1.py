"""The way from a store of format 1, whose records have no checksums and whose files are not pinned."""

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads import summaries
from lightning_unlearn.methods.heads.features import NOWHERE, REMEDY, FeatureRows, Positions
from lightning_unlearn.methods.heads.store import FORMAT_VERSION, Change, HeadStore, new_key
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.backbones import BACKBONE_FILE

_BLOCK = 2048


def implausible(store: HeadStore) -> Positions:
    """The records that no fit or erasure can have written. The bounds of the noisy heads rest on the same limits."""
    records, found = store.cache.records(), [NOWHERE]
    for start in range(0, len(records), _BLOCK):
        block = records[start : start + _BLOCK]
        squares, targets = np.square(block["features"], dtype=np.int64).sum(axis=1), block["target"]
        if store.state.regression:
            in_range = (np.abs(targets) < summaries.MAX_TARGET).all(axis=1)
        else:
            in_range = (targets >= 0) & (targets < max(store.state.probe["num_classes"], 2))
        blank = (squares == 0) & ~targets.reshape(len(block), -1).any(axis=1)
        sound = np.where(block["present"], (squares > 0) & (squares < UNIT**2) & in_range, blank)
        found.append(start + np.flatnonzero(~sound))
    return np.concatenate(found)


def confirmed_by_sums(store: HeadStore, stray: Positions) -> bool:
    """Refuse a cache that does not add up to its stored sums. Returns whether they vouch for all that it holds."""
    state = store.state
    if "sums" not in state.files or not store.intact(state.files["sums"]):
        return False
    sums = checkpoints.load(store.folder / state.files["sums"])["tensors"]
    if "gram.0" in sums:  # the diagonal, so that no product of the cache with itself is needed
        sums["diagonal"] = torch.cat([panel.diagonal() for panel in summaries.gram_panels(sums)])

    def terms(features: Tensor, targets: Tensor) -> summaries.Terms:
        if "diagonal" in sums:
            yield "diagonal", features.square().sum(dim=0)
        if "classes" in sums:
            yield "classes", summaries.by_class(features, targets, len(sums["classes"]))
        if "targets.0" in sums:
            yield from summaries.target_terms(features, targets)

    again = summaries.accumulate({}, FeatureRows(store.cache.records(), state.rows, without=stray), terms)
    if not all(torch.equal(value, sums[name]) for name, value in again.items()):
        raise UnlearningError(
            f"The feature cache {store.cache.path} is damaged: it does not add up to the sums in "
            f"{state.files['sums']}. {REMEDY}"
        )
    return "classes" in sums or "targets.0" in sums


def upgraded(store: HeadStore, change: Change) -> HeadStore:
    """Seal the records and pin the files of a store that `Health` has passed. The next commit puts both in use."""
    state = store.state
    if state.format_version == FORMAT_VERSION:
        return store
    files = [file for file in (state.index, BACKBONE_FILE, *state.files.values()) if file and store.intact(file)]
    checksums = {file: checkpoints.check_intact(store.folder / file) for file in files}
    store = store.but(
        keys=[[0, new_key()]], checksums=checksums, unconfirmed=not change.confirmed, format_version=FORMAT_VERSION
    )
    store.cache.seal()
    return store
