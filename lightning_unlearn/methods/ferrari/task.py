"""From a mask and a client's data to the task of removing a feature, with every refusal that comes before a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import rows_of
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.methods.ferrari import scores
from lightning_unlearn.methods.ferrari.sample import UNNAMED, Sample, as_function, read_sample
from lightning_unlearn.methods.ferrari.sensitivity import Feature, Function, outputs_of, sensitivity, with_baseline
from lightning_unlearn.modules.batches import Output, Unpack
from lightning_unlearn.store.state import digest

LEAST_ROWS = 8
HELD_OUT_ROWS = 256  # or a quarter of the rows, if that is fewer
SCORED_ROWS = 512  # of the client's, for accuracy


@dataclass(frozen=True)
class Reading:
    """What is measured of a model. `blanked` is its outputs for the held-out rows without the feature."""

    sensitivity: float
    blanked: Tensor
    accuracy: float | None


@dataclass(frozen=True)
class Task:
    """The client's rows, split, and the feature in them. No label is trained on, so `scored` may overlap `train`."""

    feature: Feature
    train: Sample
    held_out: Sample
    scored: Sample
    scored_name: str  # "client" or "validation"
    classifies: bool
    size: int  # the most rows in one forward pass
    seed: int
    output: Output | None

    def sensitivity(self, function: Function) -> float:
        """On the held-out rows, with the same noise at every call."""
        return sensitivity(function, self.held_out.inputs, self.feature, self.size, self.seed)

    def measure(self, run: Run) -> Reading:
        """Read the model as it stands."""
        with as_function(run, self.output) as function:
            return Reading(
                self.sensitivity(function),
                outputs_of(function, self.feature.blanked(self.held_out.inputs), self.size),
                scores.accuracy(outputs_of(function, self.scored.inputs, self.size), self.scored.targets),
            )


class TaskReader:
    """The arguments of `Ferrari` that say what the feature is and how the data is read, checked."""

    def __init__(
        self, mask: Any, baseline: Any, noise: Any, max_rows: int, unpack: Unpack | None, output: Output | None
    ) -> None:
        self.key: str
        self.key, values = next(iter(mask.items())) if isinstance(mask, Mapping) and len(mask) == 1 else (UNNAMED, mask)
        flags = _as_tensor("mask", values)
        if not flags.ndim or not flags.any() or not ((flags == 0) | (flags == 1)).all():
            raise ValueError(f"`mask` must be true on the feature and false elsewhere, not indices. Got {mask!r:.80}.")
        self.mask = flags.bool()
        self.baseline = None if baseline is None else _as_tensor("baseline", baseline)
        if not isinstance(noise, tuple | list) or len(noise) != 2:
            raise ValueError(f"`noise` must be the least and the greatest standard deviation, but got {noise!r}.")
        self.noise = check_number("noise", noise[0]), check_number("noise", noise[1])
        if self.noise[0] > self.noise[1]:
            raise ValueError(f"`noise` must give the least standard deviation first, but got {noise!r}.")
        self.max_rows = check_count("max_rows", max_rows, least=LEAST_ROWS)
        for name, function in (("unpack", unpack), ("output", output)):
            if not (function is None or callable(function)):
                raise ValueError(f"`{name}` must be a function, but got {function!r}.")
        self.unpack, self.output = unpack, output

    def read(self, run: Run, size: int, seed: int) -> Task | None:
        """The task on rank 0, and `None` on the others."""
        run.ranks.agree((self.key, digest(self.mask)), "The ranks got different masks. Give each the same.")
        return run.ranks.together(lambda: None if run.ranks.rank else self._read(run, size, seed))

    def _read(self, run: Run, size: int, seed: int) -> Task:
        generator = Generator().manual_seed(seed)
        rows = read_sample(run, run.opaque if run.rows is None else run.rows, self.unpack, self.max_rows, generator)
        if len(rows) < LEAST_ROWS:
            raise UnlearningError(f"At least {LEAST_ROWS} rows are needed, to hold some out, but got {len(rows)}.")
        cut = min(HELD_OUT_ROWS, len(rows) // 4)
        held_out, train, scored, name = rows[:cut], rows[cut:], rows[:SCORED_ROWS], "client"
        if (validation := run.validation()) is not None:
            scored = read_sample(run, rows_of(validation, None) or validation, self.unpack, self.max_rows, generator)
            name = "validation"
        feature = self._feature(rows)
        with as_function(run, self.output) as function:
            _check_gradients(function, rows[:2])
            outputs = outputs_of(function, scored.inputs, size)
            if not outputs.isfinite().all():
                raise UnlearningError(f"The model's outputs for the {name} rows are not all finite.")
            if name == "validation" and scores.accuracy(outputs, scored.targets) is None:
                raise UnlearningError("`val_dataloaders` must have labels of several classes, or real targets.")
            if scored.targets is None:
                classifies = outputs.shape[1] > 1
            else:
                classifies = scores.labels_of(scored.targets, outputs) is not None
            if self.baseline is None:
                feature = with_baseline(function, train.inputs, feature, size, classifies)
                blind = classifies and scores.accuracy(outputs, scored.targets) is None
                if blind and scores.one_class(outputs_of(function, feature.blanked(train.inputs), size)):
                    raise UnlearningError(
                        "Without the feature, the model gives all these rows one class, and their labels cannot show a "
                        "collapse either. Pass `val_dataloaders` with several classes, or set `baseline`."
                    )
        return Task(feature, train, held_out, scored, name, classifies, size, seed, self.output)

    def _feature(self, rows: Sample) -> Feature:
        if self.key not in rows.inputs:
            remedy = "a tensor" if UNNAMED in rows.inputs else f"`{{name: mask}}`, with one of {list(rows.inputs)}"
            raise UnlearningError(f"`mask` names no entry of these inputs. Give it as {remedy}.")
        values = rows.inputs[self.key]
        if not values.is_floating_point():
            raise UnlearningError(
                f"Noise cannot be added to inputs of type {values.dtype}. Convert them in the data set, and give "
                "categories as one-hot columns."
            )
        if not values.isfinite().all():
            raise UnlearningError("Some of the inputs are not finite. Fill in missing values in the data set.")
        mask = _spread("mask", self.mask, values.shape[1:])
        if mask.all() and len(rows.inputs) == 1:
            raise UnlearningError("`mask` covers the whole input, which would leave the model nothing. Narrow it.")
        feature = Feature(self.key, mask, self.noise, values.new_zeros(()))
        if self.baseline is None:
            return feature
        return replace(feature, baseline=_spread("baseline", self.baseline, mask.shape).to(values))


def _check_gradients(function: Function, rows: Sample) -> None:
    with torch.enable_grad():
        if not function(rows.inputs).requires_grad:
            raise UnlearningError(
                "The model's outputs have no gradient, so no step could change them. Unfreeze some parameters, and "
                "have `forward` return logits, not decisions."
            )


def _as_tensor(name: str, values: Any) -> Tensor:
    problem = f"`{name}` must be finite numbers, as a tensor, an array or nested lists, but got {values!r:.80}."
    try:
        tensor = torch.as_tensor(values).detach().to("cpu", copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(problem) from error
    if not tensor.isfinite().all():
        raise ValueError(problem)
    return tensor


def _spread(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    pairs = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise UnlearningError(
            f"`{name}` has the shape {tuple(values.shape)}, which does not broadcast to one row of the inputs, "
            f"{tuple(shape)}. For images, a region is (H, W) and channels are (C, 1, 1)."
        )
    return values.expand(shape).contiguous()
