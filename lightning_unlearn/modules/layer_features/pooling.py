"""From a layer's output to its block of features."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.modules.layer_features.layouts import Layout

Pooling = int | Literal["first", "max", "opening"]

_AVERAGE = {1: functional.adaptive_avg_pool1d, 2: functional.adaptive_avg_pool2d, 3: functional.adaptive_avg_pool3d}
_OPENING = 4  # tokens over which the weight of "opening" falls by a factor of e


def width_of(layout: Layout, pooling: Pooling) -> int:
    """The features in a block."""
    return layout.channels * (int(pooling ** len(layout.sides)) if isinstance(pooling, int) else 1)


def pool(name: str, output: Tensor, layout: Layout, pooling: Pooling, mask: Tensor | None) -> Tensor:
    """A new tensor with one line for each row, in at least single precision."""
    values = output.movedim(layout.axes, (0, 1)).to(torch.promote_types(output.dtype, torch.float32))
    if layout.kind == "vector":
        return values.clone()
    if layout.kind == "sequence":
        return _pool_sequence(name, values, pooling, mask)
    if pooling == "first":
        return values[:, :, 0].clone()
    if layout.kind == "patches":
        values = values[:, :, layout.extra :]
        if pooling not in (1, "max"):
            values = _on_grid(name, values, layout)
    if isinstance(pooling, int):
        return torch.flatten(_AVERAGE[values.ndim - 2](values, pooling), 1)
    return values.flatten(2).amax(dim=2)


def _on_grid(name: str, patches: Tensor, layout: Layout) -> Tensor:
    if patches.shape[2] != (expected := torch.Size(layout.sides).numel()):
        raise UnlearningError(
            f"The layer {name!r} gave {patches.shape[2]} patches, but {expected} for `example`, so their grid is not "
            "known. Resize the images to the size of `example`."
        )
    return torch.unflatten(patches, 2, layout.sides)


def _pool_sequence(name: str, values: Tensor, pooling: Pooling, mask: Tensor | None) -> Tensor:
    rows, _, length = values.shape
    mask = values.new_ones(rows, length, dtype=torch.bool) if mask is None else mask
    if mask.shape[1] < length or mask[:, length:].any():
        raise UnlearningError(
            f"The layer {name!r} has {length} positions and the attention mask {mask.shape[1]}, so its padding cannot "
            "be left out. Name other layers, or cut all inputs to one length and pass no mask."
        )
    real = mask[:, None, :length]
    place, count = real.cumsum(dim=2) - 1, real.sum(dim=2, keepdim=True)
    if pooling == "max":
        return values.masked_fill(~real, -torch.inf).amax(dim=2).masked_fill(count[:, 0] == 0, 0)
    if isinstance(pooling, int):  # the windows of adaptive pooling, over each row's own tokens
        part = torch.arange(pooling, device=values.device)[:, None]
        windows = real & ((place + 1) * pooling > part * count) & (place * pooling < (part + 1) * count)
    elif pooling == "opening":
        windows = real * (-place.to(values.dtype) / _OPENING).exp()
    else:
        windows = real & (place == 0)
    weights = windows.to(values.dtype) / windows.sum(dim=2, keepdim=True).clamp_min(1)
    return (values.masked_fill(~real, 0) @ weights.mT).flatten(1)  # padding may hold NaN
