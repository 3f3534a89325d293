"""The sum of the shards' changes, in whole numbers, so that neither their order nor a subtraction leaves a trace."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.sharded.members import not_finite
from lightning_unlearn.methods.sharded.origin import Origin
from lightning_unlearn.methods.sharded.stages import Snapshot, Stage
from lightning_unlearn.store.checkpoints import load, save
from lightning_unlearn.store.state import digest

UNIT = 2.0**32  # the integer that stands for a change of 1


def changes_of(weights: dict[str, Any], origin: Origin, shards: int) -> dict[str, Tensor]:
    """A shard's changes in fixed point. Each is held to its share of the range, so that no sum of them overflows."""
    if unfit := [name for name, value in weights.items() if not _mergeable(value, origin.state_dict.get(name))]:
        raise UnlearningError(
            f"Training wrote to {first_few(unfit)}, of which the shards' values have no mean. Only floating-point "
            "tensors of a fixed shape and counters can be merged. Keep it constant, or use SISA."
        )
    changes = {name: _wide(value) - _wide(origin.state_dict[name]) for name, value in weights.items()}
    if diverged := not_finite(changes):
        raise UnlearningError(
            f"Training diverged: the changes of {first_few(diverged)} are not finite. Look for rows that are not "
            "finite, or `fit` with a lower learning rate."
        )
    limit = (2**63 // UNIT - 1) / shards
    if large := [name for name, change in changes.items() if change.numel() and change.abs().max() > limit]:
        raise UnlearningError(
            f"Training changed {first_few(large)} by more than {limit:.3g}, so the sum over {shards} shards could "
            "overflow. Scale the inputs, or `fit` with a lower learning rate."
        )
    return {name: change.mul_(UNIT).round_().long() for name, change in changes.items()}


@dataclass
class Sum:
    """The changes of some shards' last stages.

    Attributes:
        totals: By tensor. One that no shard has changed may be absent.
        parts: By shard: its stage's `number` and `key`, a digest of its `weights`, and its `platforms` and `start`.
    """

    totals: dict[str, Tensor] = field(default_factory=dict)
    parts: dict[int, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Sum | None":
        """A stored one, or `None` if its file is damaged."""
        with suppress(UnlearningError, KeyError):
            content = load(path)
            return cls(content["totals"], content["parts"])
        return None

    def write(self, path: Path) -> None:
        """Store it, atomically. It keeps nothing of a shard that was taken out, not even a name."""
        totals = {name: total for name, total in sorted(self.totals.items()) if total.any()}
        save(path, {"totals": totals, "parts": dict(sorted(self.parts.items()))})

    def stage(self, shard: int) -> Stage:
        """The stage whose changes it holds for a shard."""
        return Stage(shard, self.parts[shard]["number"], self.parts[shard]["key"])

    def add(self, stage: Stage, snapshot: Snapshot, origin: Origin, shards: int) -> None:
        """Put a shard in."""
        part = {"number": stage.number, "key": stage.key, "weights": digest(snapshot.weights)}
        part |= {"platforms": snapshot.platforms, "start": snapshot.start}
        self.include(Sum(changes_of(snapshot.weights, origin, shards), {stage.shard: part}))

    def include(self, other: "Sum") -> None:
        """Put other shards in."""
        self.parts |= other.parts
        for name, total in other.totals.items():
            self.totals[name] = self.totals.get(name, 0) + total

    def subtract(self, shard: int, snapshot: Snapshot | None, origin: Origin, shards: int) -> bool:
        """Take a shard out, if this is the very snapshot that was put in."""
        if snapshot is None or digest(snapshot.weights) != self.parts.pop(shard)["weights"]:
            return False
        self.include(Sum({name: -change for name, change in changes_of(snapshot.weights, origin, shards).items()}))
        return True

    def merged(self, origin: Origin, scale: float) -> dict[str, Any]:
        """The start plus the mean change. Only parameters take the `scale`, which could make a variance negative."""
        state, trainable = dict(origin.state_dict), set(origin.trainable)
        for name, total in self.totals.items():
            start = state[name]
            step = total.double() * ((scale if name in trainable else 1.0) / (UNIT * len(self.parts)))
            # Adding zero would turn −0.0 into 0.0, and a tensor with no change may as well be absent from the sum.
            value = torch.where(total == 0, _wide(start), _wide(start) + step)
            value = torch.view_as_complex(value) if start.is_complex() else value
            state[name] = (value if start.is_floating_point() or start.is_complex() else value.round()).to(start.dtype)
        if broken := not_finite({name: state[name] for name in origin.trainable}):
            raise UnlearningError(f"At `scale={scale}`, the merged {first_few(broken)} would overflow. Lower it.")
        return state


def _mergeable(value: Any, start: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(start, Tensor)) or value.is_sparse or value.shape != start.shape:
        return False
    return value.is_floating_point() or value.is_complex() or (value.numel() == 1 and value.dtype != torch.bool)


def _wide(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).cpu().double()
