"""Which axis of a layer's output is which, found from one run on a constant input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

ROWS = 2  # of that input. With one, a table of positions would pass for a batch
_MOST_EXTRA = 16  # class, distillation and register tokens

Sides = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A layer's output, as `(rows, *positions, channels)`.

    Attributes:
        kind: `patches` are an image's tokens in one line, and a `sequence` is text or a signal of any length.
        sides: The positions along each axis; for `patches`, those of their grid.
        axes: Where the rows and the channels are in the layer's own output.
        extra: The tokens in front of the patches.
    """

    kind: Literal["vector", "map", "patches", "sequence"]
    channels: int
    sides: Sides = ()
    axes: tuple[int, int] = (0, -1)
    extra: int = 0

    @property
    def finest(self) -> float:
        """The side of the largest grid to which it can be pooled."""
        return math.inf if self.kind == "sequence" else min(self.sides, default=1)


def first_tensor(result: Any) -> Tensor | None:
    """A module's result, or the first of its results that can be features. Attention weights and the like follow it."""
    if isinstance(result, Tensor):
        if result.is_nested:  # how torch's own encoder skips padding
            return result.to_padded_tensor(0.0)
        return result if result.is_floating_point() and result.ndim > 1 else None
    if isinstance(result, Mapping):  # CLIP's output has its projection first
        result = [result.get("last_hidden_state"), *result.values()]
    parts = map(first_tensor, result) if isinstance(result, tuple | list) else ()
    return next((part for part in parts if part is not None), None)


class LayoutReader:
    """Reads each output in the light of the inputs and of the layers that ran before it."""

    def __init__(self, images: Sequence[Sides]) -> None:
        self._images = list(images)
        self._convolved: list[Sides] = []
        self._signal_channels: int | None = None  # of the last layer that mixed channels, if that was a Conv1d

    def read(self, module: nn.Module, result: Any) -> Layout | None:
        """The layout of a module's result, or None if that does not hold one entry for each row."""
        output = first_tensor(result)
        if output is None or not output.numel():
            return None
        if isinstance(module, nn.Conv1d | nn.Linear):
            self._signal_channels = module.out_channels if isinstance(module, nn.Conv1d) else None
        if output.ndim == 3:
            return self._tokens(output)
        if len(output) != ROWS or output.ndim > 5:
            return None
        if output.ndim == 2:
            return Layout("vector", output.shape[1])
        first, last = tuple(output.shape[2:]), tuple(output.shape[1:-1])
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            self._convolved.append(first)
        elif self._channels_last(output):
            return Layout("map", output.shape[-1], last)
        return Layout("map", output.shape[1], first, (0, 1))

    def _channels_last(self, output: Tensor) -> bool:
        first, last = tuple(output.shape[2:]), tuple(output.shape[1:-1])
        grids = self._grids()
        if (first in grids) != (last in grids):
            return last in grids
        if output.shape[1] == 1 or output.shape[-1] == 1:
            return output.shape[1] < output.shape[-1]
        if first != last and output.ndim == 4 and (first[0] == first[1]) != (last[0] == last[1]):
            return last[0] == last[1]
        # The shape does not tell. Under a constant input, neighbouring positions agree and channels do not.
        return bool(output.diff(dim=1).abs().mean() < output.diff(dim=-1).abs().mean())

    def _tokens(self, output: Tensor) -> Layout | None:
        if ROWS not in output.shape[:2]:
            return None
        rows = 0 if len(output) == ROWS else 1
        if rows == 0 and output.shape[1] == self._signal_channels:
            return Layout("sequence", output.shape[1], (output.shape[2],), (0, 1))
        tokens, channels = output.shape[1 - rows], output.shape[2]
        grids = [sides for sides in self._grids() if 0 <= tokens - math.prod(sides) <= _MOST_EXTRA]
        if not grids:
            return Layout("sequence", channels, (tokens,), (rows, -1))
        sides = max(grids, key=math.prod)
        return Layout("patches", channels, sides, (rows, -1), tokens - math.prod(sides))

    def _grids(self) -> set[Sides]:
        """Those on which positions may lie: a convolution's or a cut of the image, and what merging leaves of them."""
        grids = set(self._convolved) or {
            (height // patch, width // patch)
            for height, width in self._images
            for patch in range(1, min(height, width) + 1)
            if height % patch == width % patch == 0
        }
        return {tuple(math.ceil(side / 2**merges) for side in sides) for sides in grids for merges in range(5)}
