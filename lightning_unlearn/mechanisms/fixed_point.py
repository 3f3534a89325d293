"""Feature rows of norm below 1, in 16-bit fixed point.

Every sum here adds whole numbers that float64 holds exactly. A row's result therefore has the same bits in any
batch and on any number of threads, which an ordinary norm or matrix product does not promise.
"""

import math

import torch
from torch import Tensor

UNIT = 2**15  # the integer that stands for 1.0
MAX_WIDTH = 2**18  # columns for which the sum in `_norm_above` stays exact
_NORM_GRID = 2**17
_PROJECTION_STD = 32


def unit_rows(features: Tensor, norm: float | None = None) -> tuple[Tensor, Tensor]:
    """Append a bias entry to each row, and scale the two together to whole numbers of norm below `UNIT`.

    A row is scaled by its own norm, or by the public constant `norm` if that is larger. Returns the rows, in
    float64, and a column of stretches: `rows / UNIT * stretch` is the input over its bias entry.

    >>> rows, _ = unit_rows(torch.tensor([[2.0, 2.0]]))
    >>> (rows / UNIT).round(decimals=3).tolist()
    [[0.667, 0.667, 0.333]]
    """
    bias = 1.0 if norm is None else norm / 4
    rows = torch.nn.functional.pad(features.double(), (0, 1), value=bias)
    rows, divisor = _shrink(rows, 0.0 if norm is None else math.hypot(norm, bias))
    return rows, divisor / bias


def random_projection(width: int, expansion: int, seed: int) -> Tensor:
    """Gaussian directions for `expand`, rounded to 8 bits. The global random state is left alone."""
    draws = torch.randn(width, expansion, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (draws * _PROJECTION_STD).round().clamp(-127, 127).to(torch.int8)


def expand(rows: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    """Put random ReLU features of about equal energy in front of unit rows, and scale as `unit_rows` does."""
    hidden = (rows @ projection.double()).relu_() / (_PROJECTION_STD * math.sqrt(projection.shape[1] / 2))
    return _shrink(torch.cat([hidden, rows], dim=1) / UNIT, 0.0)


def _shrink(rows: Tensor, least_norm: float) -> tuple[Tensor, Tensor]:
    # Rounding lengthens a row by at most half a step in each column. Leaving that room keeps ‖row‖ < UNIT,
    # on which every constant in the proofs rests.
    room = UNIT - 1 - math.sqrt(rows.shape[1]) / 2
    divisor = _norm_above(rows).clamp_min(least_norm) / room
    return (rows / divisor).round_(), divisor * UNIT


def _norm_above(rows: Tensor) -> Tensor:
    sizes = rows.abs()
    step = sizes.amax(dim=1, keepdim=True) / _NORM_GRID
    return sizes.div_(step).ceil_().square_().sum(dim=1, keepdim=True).sqrt_() * step
