"""A sample of a model's weights, small enough to keep for every run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from lightning_unlearn.audit.attacks import Flags, Floats
from lightning_unlearn.modules.linear_probe import LinearProbe

_MOST_VALUES = 4096  # of each tensor: enough to measure a spread to a few percent


@dataclass(frozen=True)
class Weights:
    """Evenly spaced values of every floating-point parameter and buffer.

    Attributes:
        rounding: The most by which storing each value can have moved it.
        trained: Which values belong to trainable parameters or, in a probe, to the head's weight.
        norm: Of those parameters, whole.
        is_head: The model is a probe.
    """

    values: Floats
    rounding: Floats
    trained: Flags
    norm: float
    is_head: bool

    @classmethod
    def of(cls, model: nn.Module) -> "Weights":
        """The same places of any two models of one shape."""
        trainable = [model.head.weight] if isinstance(model, LinearProbe) else model.parameters()
        learning = {id(tensor) for tensor in trainable if tensor.requires_grad}
        values, rounding, trained, squares = [], [], [], 0.0
        for tensor in (*model.parameters(), *model.buffers()):
            if nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
                continue
            flat = tensor.detach().to_dense().flatten()
            sample = flat[:: math.ceil(len(flat) / _MOST_VALUES) or 1].cpu().double().numpy()
            values.append(np.clip(np.nan_to_num(sample), -1e30, 1e30))
            precision = torch.finfo(tensor.dtype)
            rounding.append(precision.eps / 2 * np.maximum(np.abs(values[-1]), precision.tiny))
            trained.append(np.full(len(sample), id(tensor) in learning))
            squares += float(flat.float().square().sum()) if id(tensor) in learning else 0.0
        is_head = isinstance(model, LinearProbe)
        return cls(_joined(values), _joined(rounding), _joined(trained) > 0, math.sqrt(squares), is_head)

    def distance(self, other: "Weights") -> float:
        """The root mean square difference. A procedure may return models of several sizes: the rest counts as 0."""
        size = max(len(self.values), len(other.values), 1)
        mine, theirs = (np.pad(values, (0, size - len(values))) for values in (self.values, other.values))
        return math.sqrt(np.mean((mine - theirs) ** 2))


def _joined(parts: Iterable[Floats | Flags]) -> Floats:
    return np.concatenate([np.empty(0), *parts])
