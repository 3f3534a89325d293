"""Norms and clipping of many tensors taken as one vector. Nothing here waits for a CUDA device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_HOST_BLOCK = 1 << 19  # small enough that a block's float64 copy stays in the cache
_DEVICE_BLOCK = 1 << 22
# Covers the rounding of the norm itself. The error of summing n squares in float64 is below n · 2⁻⁵³, and no sum
# here has more than 2²² terms.
_NORM_ERROR = 2.0**-30


def working_device(device: torch.device) -> torch.device:
    """Where float64 arithmetic for tensors on `device` takes place. Some accelerators, such as Apple's, have none."""
    return device if device.type == "cuda" else torch.device("cpu")


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The Euclidean norm of all the values, as a float64 scalar. It is not finite if any value is not.

    Squares are formed and summed in float64. In float32 they overflow above 2e19 and vanish below 1e-23, and a
    long sum comes out too small, which would let a clip overshoot.
    """
    total = torch.zeros((), dtype=torch.float64)
    scratch = torch.empty(0, dtype=torch.float64)
    for tensor in tensors:
        values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        values = values.to(working_device(values.device)).reshape(-1)
        for block in values.split(_DEVICE_BLOCK if values.is_cuda else _HOST_BLOCK):
            if scratch.numel() < block.numel() or scratch.device != block.device:
                scratch = torch.empty_like(block, dtype=torch.float64)
            wide = scratch[: block.numel()].copy_(block)
            square = wide.dot(wide)
            total = total + (square.to(total.device) if total.is_cuda else square)  # a host scalar joins any device
    return total.sqrt()


def clip_factor(norm: Tensor, bound: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """min(1, `bound` / `norm`) for each float64 norm, or 0 where that is not finite.

    The factor errs low, so that a vector scaled by it in `dtype` is still within `bound` after rounding.
    """
    limits = torch.finfo(dtype)
    factor = (bound * (1 - 2 * limits.eps - _NORM_ERROR) / norm).clamp(max=1.0)
    # Below the smallest normal number, rounding is too coarse for that margin. NaN fails the comparison too.
    return torch.where(factor >= limits.tiny, factor, 0.0)


def clip_(tensors: Sequence[Tensor], bound: float) -> Tensor:
    """Scale dense tensors in place to a joint norm of at most `bound`, and return the norm they had.

    If any value is not finite, all become zero.
    """
    norm = total_norm(tensors)
    coarsest = max((tensor.dtype for tensor in tensors), key=lambda dtype: torch.finfo(dtype).eps, default=norm.dtype)
    factor = clip_factor(norm, bound, coarsest)
    for tensor in tensors:
        tensor.detach().mul_(factor.to(tensor.dtype).to(tensor.device)).nan_to_num_(0.0, 0.0, 0.0)
    return norm
