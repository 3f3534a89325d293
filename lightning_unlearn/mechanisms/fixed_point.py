"""Feature rows of norm below 1, in 16-bit fixed point.

Every sum here adds whole numbers that float64 holds exactly. A row's result therefore has the same bits in any
batch and on any number of threads, which an ordinary norm or matrix product does not promise.
"""

import itertools
import math

import psutil
import torch
from torch import Tensor

UNIT = 2**15  # the integer that stands for 1.0
MAX_WIDTH = 2**18  # columns for which the sum in `_norm_above` stays exact
DIGIT_SCALES = tuple(2.0 ** (16 * digit - 28) for digit in range(4))  # what a 1 stands for in each of `digits`
MAX_VALUE = 2.0**34  # that those digits hold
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


def digits(values: Tensor) -> list[Tensor]:
    """Values of any size below `MAX_VALUE` as four 16-bit digits, the least first, so that no scale has to be guessed.

    >>> [int(digit) for digit in digits(torch.tensor(17.0, dtype=torch.float64))]
    [0, 4096, 1, 0]
    """
    rest, found = (values / DIGIT_SCALES[0]).round(), []
    for _ in DIGIT_SCALES:
        carry = (rest / 2**16).round()
        found.append(rest - carry * 2**16)
        rest = carry
    return found


def digit_rows(features: Tensor) -> Tensor:
    """Each digit of the features in turn, and a bias entry of 1. The digits fit in int16."""
    parts = digits(features.double())
    for digit, above in itertools.pairwise(parts):
        over = (digit >= 2**15).double()
        digit.sub_(over, alpha=2**16)
        above.add_(over)
    return torch.nn.functional.pad(torch.cat(parts, dim=1), (0, 1), value=1.0)


def memory_problem(width: int, bytes_per_entry: int = 10) -> str | None:
    """Why a square matrix of that width does not fit, if it does not. By default, for `Ridge`'s sums and factor."""
    needed, memory = bytes_per_entry * width**2, psutil.virtual_memory().total
    if needed <= memory:
        return None
    return (
        f"Sums over {width - 1:,} features take {needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} GB of "
        f"memory. Use at most {math.isqrt(memory // bytes_per_entry) - 1:,} features: fewer layers, coarser grids, a "
        "lower `max_features` or less `expansion`."
    )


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
