"""The one pass of a frozen backbone over the data, shared out among the ranks."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_unlearn._lightning.probes import batch_on_device
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.heads.collating import order_checked
from lightning_unlearn.methods.heads.features import Records, as_records
from lightning_unlearn.methods.heads.summaries import MAX_TARGET
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.records.idsets import Ids, name_some

_ROUND_BYTES = 2**25  # of records that the ranks make, in all, between two meetings


def encode_rows(run: Run, probe: LinearProbe, rows: Rows) -> Iterator[Records]:
    """The records of `rows` in their order, on every rank. All ranks must read it to the end, or fail together.

    Batches are cut before they are dealt to the ranks, so the backbone sees the same ones at any number of ranks.
    """
    ranks, size = run.ranks, rows.batch_size or 1
    starts = range(0, len(rows), size)
    own = starts[ranks.rank :: ranks.size]
    loader = rows.select((np.arange(len(rows)) // size) % ranks.size == ranks.rank).loader(
        collate_fn=order_checked(rows.source.collate_fn),
        shuffle=False,
        drop_last=False,
        in_order=True,
        persistent_workers=False,
    )

    def batches() -> Iterator[Records]:
        for start, batch in zip(own, loader, strict=True):
            yield _encode(run, probe, batch, rows.ids[start : start + size])

    made = batches()
    each = max(1, _ROUND_BYTES // (2 * probe.width * size * ranks.size))
    quiet = ranks.rank > 0 or not getattr(run.trainer.progress_bar_callback, "is_enabled", False)
    with tqdm(desc="Caching features", total=len(rows), unit="row", disable=quiet, leave=False, delay=2) as bar:
        for _ in range(0, len(starts), each * ranks.size):
            shares = ranks.gather(ranks.together(lambda: list(islice(made, each))))
            ordered = [share[turn] for turn in range(len(shares[0])) for share in shares if turn < len(share)]
            if len({records.dtype for records in ordered}) > 1:
                raise UnlearningError("Some batches have integer labels and others real targets. Use one kind.")
            bar.update(sum(map(len, ordered)))
            # As bytes, because NumPy would leave the records' padding filled with whatever was in memory.
            yield np.concatenate([records.view(np.uint8) for records in ordered]).view(ordered[0].dtype)


def _encode(run: Run, probe: LinearProbe, batch: Any, ids: Ids) -> Records:
    inputs, targets = probe.unpack(batch_on_device(run.trainer, batch))
    with run.trainer.precision_plugin.forward_context():
        features, stretch = probe.encode(inputs)
    if not isinstance(targets, Tensor) or targets.is_complex():
        raise UnlearningError(f"Targets must be a tensor of labels or real values, but got {targets!r:.60}.")
    if len(features) != len(ids) or targets.shape[:1] != (len(ids),):
        raise UnlearningError(
            f"A batch of {len(ids):,} rows gave {len(features):,} rows of features and targets of shape "
            f"{tuple(targets.shape)}. The `collate_fn` and the backbone must keep one row for each."
        )
    _refuse(~stretch.isfinite(), ids, "have features that are not finite")
    targets = targets.reshape(len(ids), -1)
    wanted = probe.num_classes if targets.is_floating_point() else 1
    if targets.shape[1] != wanted:
        raise UnlearningError(
            f"Each row has {targets.shape[1]} target values of type {targets.dtype}. It needs one integer label, or "
            f"for regression `num_classes` = {probe.num_classes} floating-point values."
        )
    if targets.is_floating_point():
        targets = targets.double() / stretch  # a row and its target shrink together, so a linear law survives
        _refuse(~(targets.abs() < MAX_TARGET), ids, f"have targets that are not finite, or overflow {MAX_TARGET:.1e}")
        return as_records(features, targets)
    labels, classes = targets[:, 0].long(), max(probe.num_classes, 2)
    if (outside := (labels < 0) | (labels >= classes)).any():
        found = first_few(labels[outside].unique().tolist())
        _refuse(outside, ids, f"have labels ({found}) outside 0 to {classes - 1}, the range that `num_classes` gives")
    return as_records(features, labels)


def _refuse(bad: Tensor, ids: Ids, what: str) -> None:
    if bad.any():
        names = name_some(ids[torch.any(bad.reshape(len(ids), -1), dim=1).cpu().numpy()])
        raise UnlearningError(f"The rows {names} {what}. Correct them or leave them out; nothing was changed.")
