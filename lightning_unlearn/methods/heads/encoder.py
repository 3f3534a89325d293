"""From a loader's rows to the cache's records, on one rank. A record depends on its own row alone."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_unlearn._lightning.probes import batch_on_device
from lightning_unlearn._namespaces import either
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.fixed_point import DIGIT_SCALES, MAX_VALUE, UNIT, digit_rows
from lightning_unlearn.mechanisms.generators import held_generators, reseeded
from lightning_unlearn.mechanisms.seeding import seeded
from lightning_unlearn.methods.heads.features import Records, as_records, joined
from lightning_unlearn.methods.heads.reading import Order, random_state, read
from lightning_unlearn.methods.heads.summaries import MAX_TARGET
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.records.idsets import Ids, name_some

# Shares of a row's norm by which another batch or device may move it: in float32, and in fewer bits.
FINE, ROUGH = 0.002, 0.05
SAME = 1e-5  # and by which float32 alone may
_REPEATS = 4  # of a reading, before it is taken to have no randomness of its own


@dataclass
class Encoder:
    """Reads batches whole, until it sees a `collate_fn`, a hook or the backbone draw random numbers for one.

    With `raw`, the records hold the digits of the backbone's features, and not rows of norm 1. `largest` is the most
    input values that a row has had so far, padding included.
    """

    run: Run
    probe: LinearProbe
    rows: Rows
    raw: bool
    alone: bool = False
    largest: int = 0
    free: ClassVar[bool] = False  # reading a row costs next to nothing

    @property
    def size(self) -> int:
        """The loader's batch size, if its batch sampler states one."""
        return self.rows.batch_size or 32

    @property
    def rounding(self) -> float:
        """The share of a row's norm by which rounding may move it, at the precision of the Trainer and the backbone."""
        narrow = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in self.probe.backbone.parameters())
        reduced = self.run.device.type != "cpu" and torch.get_float32_matmul_precision() != "highest"
        return ROUGH if narrow or reduced or not self.run.trainer.precision.startswith(("32", "64")) else FINE

    def records(self, orders: Sequence[Order], *, one_worker: bool = False) -> Iterator[Records]:
        """The records of each order. It moves the global generators."""
        done = 0
        while done < len(orders):
            rest = [replace(order, alone=self.alone) for order in orders[done:]]
            for order, batches in zip(rest, read(self.rows, rest, one_worker=one_worker), strict=True):
                records = None if batches is None else (self._alone if order.alone else self._whole)(batches, order)
                if records is None:
                    self.alone = True
                    break
                done += 1
                yield records
                if self.alone != order.alone:
                    break

    def remembers(self, order: Order) -> bool:
        """Whether a hook or the backbone gives the very same batch other features, once it has met other rows."""
        (batches,) = read(self.rows, [replace(order, alone=True)], one_worker=True)
        generators, made = held_generators([self.probe, vars(self.run.trainer)["datamodule"]], (either(Trainer),)), []
        for places in (range(len(order)), [0, 0], range(len(order))):
            with reseeded(generators, 0):
                made.append(self._alone([copy.deepcopy(batches[place]) for place in places], order[list(places)]))
        return bool(self.differ(made[0], made[2], self.rounding).any())

    def steady(self, orders: Sequence[Order]) -> list[Records] | None:
        """The records of each order, or `None` if they vary, as when the data set has a generator of its own."""
        made = list(self.records([*orders] * _REPEATS, one_worker=True))
        pairs = zip(made, made[len(orders) :], strict=False)
        return None if any(self.differ(first, second, FINE).any() for first, second in pairs) else made[: len(orders)]

    def differ(self, first: Records, second: Records, share: float) -> NDArray[np.bool_]:
        """For each pair of records, whether their features and whether their targets differ by more than rounding."""
        norms = np.linalg.norm(self._comparable(first, second)[0], axis=1)
        targets, others = (side["target"].reshape(len(side), -1) for side in (first, second))
        # A real target is divided by its row's norm, and so shares its rounding.
        changed = ~np.isclose(targets, others, rtol=share if targets.dtype.kind == "f" else 0, atol=0).all(axis=1)
        return np.stack([self.distances(first, second) > share * norms, changed], axis=1)

    def distances(self, first: Records, second: Records) -> NDArray[np.float64]:
        """Between the features of each pair of records, less the step by which rounding may part them."""
        steps = np.abs(np.subtract(*self._comparable(first, second))) - 1
        return np.sqrt(np.square(steps.clip(min=0)).sum(axis=1))  # type: ignore[no-any-return]

    def _comparable(self, *sides: Records) -> list[NDArray[np.float64]]:
        """The features in steps. Raw columns get a common size, so that a large one does not hide the others."""
        features = [side["features"].astype(np.float64) for side in sides]
        if not self.raw:
            return features
        values = [np.dot(DIGIT_SCALES, side[:, :-1].reshape(len(side), len(DIGIT_SCALES), -1)) for side in features]
        sizes = np.abs(np.concatenate(values)).max(axis=0)
        return [side * (UNIT / (sizes + 1e-3 * sizes.max() + DIGIT_SCALES[0])) for side in values]

    def _whole(self, batches: list[Any], order: Order) -> Records | None:
        before = random_state(self.run.device)
        records = self._encode(*self._unpack(batches[0]), order.ids)
        return records if random_state(self.run.device) == before else None

    def _alone(self, batches: list[Any], order: Order) -> Records:
        device, pairs, parts = self.run.device, [], []
        for batch, seed in zip(batches, order.seeds("transfer"), strict=True):
            with seeded(seed, device):
                pairs.append(self._unpack(batch))
        if (whole := _concatenated(pairs)) is not None:  # the backbone is far quicker on a batch
            before, records = random_state(device), self._encode(whole[0], whole[1], order.ids)
            if random_state(device) == before:
                return records
        for place, ((inputs, targets), seed) in enumerate(zip(pairs, order.seeds("backbone"), strict=True)):
            with seeded(seed, device):
                parts.append(self._encode(inputs, targets, order.ids[place : place + 1]))
        return joined(parts)

    def _unpack(self, batch: Any) -> tuple[Any, Any]:
        return self.probe.unpack(batch_on_device(self.run.trainer, batch))

    def _encode(self, inputs: Any, targets: Any, ids: Ids) -> Records:
        values = sum(leaf.numel() for leaf in tree_flatten(inputs)[0] if isinstance(leaf, Tensor))
        self.largest = max(self.largest, values // len(ids))
        with self.run.trainer.precision_plugin.forward_context():
            features, stretch = _digits(self.probe.working_features(inputs)) if self.raw else self.probe.encode(inputs)
        if not isinstance(targets, Tensor) or targets.is_complex():
            raise UnlearningError(f"Targets must be a tensor of labels or real values, but got {targets!r:.60}.")
        if len(features) != len(ids) or targets.shape[:1] != (len(ids),):
            raise UnlearningError(
                f"A batch of {len(ids):,} rows gave {len(features):,} rows of features and targets of shape "
                f"{tuple(targets.shape)}. The `collate_fn` and the backbone must keep one row for each."
            )
        _refuse(
            ~stretch.isfinite(), ids, "have features that are not finite" + f", or overflow {MAX_VALUE:.1e}" * self.raw
        )
        targets = targets.reshape(len(ids), -1).to(stretch.device)
        return as_records(features, _checked(targets, stretch, self.probe.num_classes, ids))


def _digits(features: Tensor) -> tuple[Tensor, Tensor]:
    """Like `LinearProbe.encode`, whose stretch is not finite for a row that it cannot hold."""
    fits = (features.double().abs() < MAX_VALUE).all(dim=1, keepdim=True)
    return digit_rows(features), torch.where(fits, 1.0, torch.nan)


def _checked(targets: Tensor, stretch: Tensor, outputs: int, ids: Ids) -> Tensor:
    if targets.shape[1] != outputs and (targets.is_floating_point() or targets.shape[1] != 1):
        raise UnlearningError(
            f"Each row has {targets.shape[1]} target values of type {targets.dtype}. It needs one integer label, or "
            f"`num_classes` = {outputs} values: floating-point ones to regress on, or integer flags for several labels."
        )
    if targets.is_floating_point():
        targets = targets.double() / stretch  # a row and its target shrink together, so a linear law survives
        _refuse(~(targets.abs() < MAX_TARGET), ids, f"have targets that are not finite, or overflow {MAX_TARGET:.1e}")
        return targets
    if targets.shape[1] > 1:
        _refuse((targets != 0) & (targets != 1), ids, "have a flag for each label, but not all of them are 0 or 1")
        return targets.to(torch.uint8)
    labels, classes = targets[:, 0].long(), max(outputs, 2)
    if (outside := (labels < 0) | (labels >= classes)).any():
        found = first_few(labels[outside].unique().tolist())
        _refuse(outside, ids, f"have labels ({found}) outside 0 to {classes - 1}, the range that `num_classes` gives")
    return labels


def _concatenated(batches: list[Any]) -> Any | None:
    """One batch from several of one row, if they hold nothing but tensors of the same shapes."""
    leaves, layouts = zip(*map(tree_flatten, batches), strict=True)
    if any(layout != layouts[0] for layout in layouts):
        return None
    columns = list(zip(*leaves, strict=True))
    for column in columns:
        if not all(isinstance(leaf, Tensor) and leaf.shape == (1, *column[0].shape[1:]) for leaf in column):
            return None
    return tree_unflatten([torch.cat(column) for column in columns], layouts[0])


def _refuse(bad: Tensor, ids: Ids, what: str) -> None:
    if bad.any():
        names = name_some(ids[torch.any(bad.reshape(len(ids), -1), dim=1).cpu().numpy()])
        raise UnlearningError(f"The rows {names} {what}. Correct them or leave them out; nothing was changed.")
