"""Privacy loss distributions on a grid, and their composition.

The loss of a pair (A, B) is ln(dA/dB) at a draw from A. Losses of successive steps add, and
δ(ε) = E[max(0, 1 − e^(ε − loss))]. Each approximation here can only raise δ.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.accounting.search import least_count

Floats = NDArray[np.float64]

_MOST_POINTS = 1 << 21
_LOG_OUTSIDE = math.log(1e-13)  # of the tilted mass on either side of the window


@dataclass(frozen=True)
class Losses:
    """`masses[i]` is the chance of the loss (`first` + i)·`spacing`, and `infinite` that of giving the run away."""

    first: int
    spacing: float
    masses: Floats
    infinite: float

    @classmethod
    def of_cells(cls, first: int, spacing: float, own: Floats, other: Floats, infinite: float) -> "Losses":
        """From the chances under A and B that the loss lies between each two neighbours on the grid.

        A cell's mass goes to its two ends, in the one way that keeps both chances. Merging the ends again gives the
        true pair, so that is a post-processing of this one. Unlike rounding up, it errs only to second order.
        """
        with np.errstate(divide="ignore"):
            at_lower_end = np.exp((first + np.arange(len(own))) * spacing + np.log(other))
        upper = np.clip((own - at_lower_end) / -math.expm1(-spacing), 0, own)
        return cls(first, spacing, np.append(own - upper, 0) + np.append(0, upper), infinite)

    def tilted(self, slope: float) -> tuple[Floats, float]:
        """The masses times e^(slope·loss), scaled to sum to 1, and the logarithm of what they summed to."""
        with np.errstate(divide="ignore"):
            logs = np.log(self.masses) + slope * self.spacing * (self.first + np.arange(len(self.masses)))
        weights = np.exp(logs - logs.max())
        return weights / weights.sum(), float(logs.max() + np.log(weights.sum()))

    def coarser(self) -> "Losses":
        """The same on a grid of twice the spacing."""
        masses = np.concatenate([np.zeros(self.first % 2), self.masses, np.zeros(2)])
        cells = (len(masses) - 1) // 2
        ends, middles = masses[0::2][: cells + 1].copy(), masses[1::2][:cells]
        upper = middles / (1 + math.exp(-self.spacing))
        ends[:-1] += middles - upper
        ends[1:] += upper
        return Losses(self.first // 2, 2 * self.spacing, ends, self.infinite)


def composed_epsilon(parts: Sequence[tuple[int, Losses]], delta: float) -> float:
    """The least ε at δ of a run that takes each step so many times. All the steps share one spacing.

    The sum is one FFT. Its rounding would swamp a small δ, so the masses are first tilted by the slope of the best
    Chernoff bound, which moves the tail that decides ε to the centre.
    """
    finite_delta = delta - sum(count * part.infinite for count, part in parts)
    return _finite_epsilon(parts, finite_delta) if finite_delta > 0 else math.inf


def _finite_epsilon(parts: Sequence[tuple[int, Losses]], delta: float) -> float:
    spacing = parts[0][1].spacing
    slopes = 2.0 ** np.arange(-26, 2, 0.5) / spacing

    def cumulant(slope: float) -> float:
        return sum(count * part.tilted(slope)[1] for count, part in parts)

    def chernoff(base: float, sign: int, log_chance: float) -> tuple[float, float]:
        """How far the sum, tilted by `base`, reaches in one direction but for that chance; and the slope used."""
        start = cumulant(base) if base else 0.0

        def reach(index: int) -> float:
            return float((cumulant(base + sign * slopes[index]) - start - log_chance) / slopes[index])

        best = least_count(lambda index: reach(index) <= reach(index + 1), 0, len(slopes) - 2)
        best = len(slopes) - 1 if best is None else best
        return sign * reach(best), float(slopes[best])

    ceiling, slope = chernoff(0.0, 1, math.log(delta))
    slope *= 0.8  # ε lies a little below the Chernoff bound
    low, high = (chernoff(slope, sign, _LOG_OUTSIDE)[0] for sign in (-1, 1))
    first = math.floor(low / spacing)
    size = 1 << (math.ceil(high / spacing) - first + 1).bit_length()
    if size > _MOST_POINTS:
        if spacing > 1:  # the grid's own error would now grow as fast as the grid
            return max(ceiling, 0.0)
        return _finite_epsilon([(count, part.coarser()) for count, part in parts], delta)

    spectrum = np.ones(size // 2 + 1, complex)
    for count, part in parts:
        places = (part.first + np.arange(len(part.masses))) % size
        spectrum *= np.fft.rfft(np.bincount(places, part.tilted(slope)[0], size)) ** count
    rounding = 16 * sys.float_info.epsilon * (sum(count for count, _ in parts) + 32) * np.abs(spectrum).mean()
    tilted = np.roll(np.fft.irfft(spectrum, size), -(first % size)).clip(min=0) + rounding
    losses, scale = np.arange(first, first + size, dtype=np.float64) * spacing, cumulant(slope)
    masses = np.exp(np.minimum(np.log(tilted) + scale - slope * losses, 0))
    # What lies outside the window wraps into it, which only adds. What lies above it is also charged in full.
    delta -= math.exp(min(_LOG_OUTSIDE + scale - slope * high, 0))
    return max(min(_least_epsilon(losses, masses, delta), ceiling), 0.0)


def _least_epsilon(losses: Floats, masses: Floats, delta: float) -> float:
    def excess(index: int) -> float:
        return float(masses[index:] @ -np.expm1(losses[index] - losses[index:]))

    index = least_count(lambda index: excess(index) <= delta, 0, len(losses) - 1)
    if index is None:
        return math.inf
    if index == 0:  # nothing is known of the losses below the window
        return float(losses[0])
    # Between two points of the grid, δ is linear in e^ε.
    weight = float(masses[index:] @ np.exp(losses[index] - losses[index:]))
    factor = 1 - (delta - excess(index)) / weight
    return float(max(losses[index] + math.log(factor), losses[index - 1]) if factor > 0 else losses[index])
