"""DP-SGD's bound for a group of rows.

A step draws each of the m rows with chance q, and each drawn row moves the clipped sum by at most the clip. In units
of the noise, the step is then no easier to tell apart than N(0, 1) and N(k/σ, 1) with k ~ Binomial(m, q).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import betainc, betaincc, ndtr, ndtri

from lightning_unlearn.accounting.gaussian import epsilon_for, mu_for
from lightning_unlearn.accounting.privacy_losses import Floats, Losses, composed_epsilon
from lightning_unlearn.accounting.search import boundary, least_count
from lightning_unlearn.accounting.stretches import Stretches, as_stretches, head, length
from lightning_unlearn.errors import check_number

_TAIL_SHARE = 1e-5  # of δ, for each tail that is cut off and counted as a failure
_MOST_SHIFTS = 128
_MOST_CELLS = 1 << 14
_CELLS_PER_DEVIATION = 16
_ROUND_UP = 1 + 1e-6  # for float64's error in the cells' chances
_SHIFTS_ON_A_GRID = (1e-7, 1e4)  # outside, the cells' chances cancel or underflow


@dataclass(frozen=True)
class SampledGaussian:
    """Steps on Poisson batches, against the same steps with some rows never eligible.

    Args:
        sample_rate: q, each row's chance to be in a step.
        stretches: (steps, rows) for each part of the run, where `rows` counts the forgotten rows eligible in it.

    Examples:
        >>> round(SampledGaussian(0.01, [(2000, 1)]).epsilon(delta=1e-5, noise_multiplier=2.0), 2)
        0.9
    """

    sample_rate: float
    stretches: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "sample_rate", check_number("sample_rate", self.sample_rate))
        if self.sample_rate > 1:
            raise ValueError(f"`sample_rate` must be at most 1, but got {self.sample_rate!r}.")
        object.__setattr__(self, "stretches", as_stretches(self.stretches))

    def epsilon(self, *, delta: float, noise_multiplier: float) -> float:
        """An upper bound on ε in both directions, for noise of σ times the clip. It covers every iterate at once."""
        exposed = tuple((steps, rows) for steps, rows in self.stretches if rows)
        delta, sigma = check_number("delta", delta, below=1), check_number("noise_multiplier", noise_multiplier)
        return _epsilon(self.sample_rate, exposed, delta, sigma)

    def noise_multiplier(self, *, epsilon: float, delta: float) -> float:
        """The least σ that meets (ε, δ), to within 0.1%."""
        unsampled = _unsampled_shift(as_stretches(self.stretches)) / mu_for(epsilon, delta)
        if not unsampled:
            raise ValueError("No step sees a forgotten row, so any noise would do.")
        return boundary(
            lambda sigma: self.epsilon(delta=delta, noise_multiplier=sigma) <= epsilon,
            safe=unsampled * _ROUND_UP,
            unsafe=unsampled * self.sample_rate / 2,
            tolerance=1e-3,
        )

    def latest(self, marks: Sequence[int], *, epsilon: float, delta: float, noise_multiplier: float) -> int:
        """The greatest of the sorted step counts `marks` up to which the run meets (ε, δ), or else 0."""
        stretches = as_stretches(self.stretches)
        backward = [0, *(mark for mark in marks if mark <= length(stretches))][::-1]

        def meets(index: int) -> bool:
            start = SampledGaussian(self.sample_rate, head(stretches, backward[index]))
            return start.epsilon(delta=delta, noise_multiplier=noise_multiplier) <= epsilon

        return backward[0 if meets(0) else least_count(meets, 1, len(backward) - 1) or -1]


def capacity(
    sample_rate: float, steps: int, rows: int, *, epsilon: float, delta: float, noise_multiplier: float
) -> int:
    """The most of its `rows` that a run can forget within (ε, δ)."""

    def exceeds(forgotten: int) -> bool:
        run = SampledGaussian(sample_rate, [(steps, forgotten)])
        return forgotten > rows or run.epsilon(delta=delta, noise_multiplier=noise_multiplier) > epsilon

    beyond = 1
    while not exceeds(beyond):
        beyond *= 2
    return (least_count(exceeds, beyond // 2 + 1, beyond) or beyond) - 1


def epoch_steps(rows: int, batch_size: int) -> int:
    """The steps of an epoch. As in Opacus, q is one over this, so that an epoch reads each row once on average."""
    return -(-rows // batch_size)


def snapshot_steps(steps: int, count: int) -> list[int]:
    """At most `count` evenly spaced steps to go back to, the last among them. Step 0 is always kept besides."""
    count = min(count, steps)
    return [steps * index // count for index in range(1, count + 1)]


def _unsampled_shift(stretches: Stretches) -> float:
    return math.sqrt(sum(steps * rows**2 for steps, rows in stretches))


@lru_cache(maxsize=256)
def _epsilon(rate: float, stretches: Stretches, delta: float, sigma: float) -> float:
    unsampled = epsilon_for(_unsampled_shift(stretches) / sigma, delta)  # as if every step drew every row
    if rate == 1 or unsampled == 0:
        return unsampled
    tail = _TAIL_SHARE * delta / length(stretches)
    if not _SHIFTS_ON_A_GRID[0] < rate * stretches[0][1] / sigma < _SHIFTS_ON_A_GRID[1] or tail < 1e-200:
        return unsampled
    mixtures = [_Mixture.of(rate, rows, sigma, tail) for _, rows in stretches]
    counts = [steps for steps, _ in stretches]
    # Each step's variance is about its χ², or less where that is large.
    variances = [math.expm1(min(mixture.log_chi_square(), 1.0)) for mixture in mixtures]
    spacing = max(
        math.sqrt(np.average(variances, weights=counts)) / _CELLS_PER_DEVIATION,
        max(mixture.width() for mixture in mixtures) / _MOST_CELLS,
    )
    directions = zip(*(mixture.losses(spacing) for mixture in mixtures), strict=True)
    sampled = max(composed_epsilon(list(zip(counts, steps, strict=True)), delta) for steps in directions)
    return min(sampled * _ROUND_UP, unsampled)


@dataclass(frozen=True)
class _Mixture:
    """Σ weights·N(shifts, 1) against N(0, 1), within `span`. Draws outside it, and `dropped`, give the run away."""

    shifts: Floats
    weights: Floats
    dropped: float
    span: Floats

    @classmethod
    def of(cls, rate: float, rows: int, sigma: float, tail: float) -> "_Mixture":
        reach = -float(ndtri(tail))
        spread = reach * math.sqrt(rows * rate) + reach**2
        least, most = max(math.floor(rows * rate - spread), 0), min(math.ceil(rows * rate + spread), rows)
        most = least_count(lambda k: k == rows or betainc(k + 1, rows - k, rate) <= tail, max(least, 1), most) or most
        # A count between two of these is taken as the greater.
        counts = np.unique(np.ceil(np.linspace(least, most, _MOST_SHIFTS)))
        rest = np.maximum(rows - counts, 1)
        above = np.where(counts < rows, betainc(counts + 1, rest, rate), 0)
        up_to = np.where(counts < rows, betaincc(counts + 1, rest, rate), 1)
        weights = _between(np.append(0, up_to), np.append(1, above))
        shifts = counts[weights > 0] / sigma
        return cls(shifts, weights[weights > 0], float(above[-1]), np.array([-reach, shifts[-1] + reach]))

    def loss(self, points: Floats) -> tuple[Floats, Floats]:
        """The log-likelihood ratio, which is increasing and convex, and its slope."""
        logs = np.log(self.weights) + self.shifts * (points[:, None] - self.shifts / 2)
        top = logs.max(axis=1)
        terms = np.exp(logs - top[:, None])
        total = terms.sum(axis=1)
        return top + np.log(total), terms @ self.shifts / total

    def log_chi_square(self) -> float:
        """ln(1 + χ²)."""
        products = np.minimum(np.outer(self.shifts, self.shifts), 500)
        return math.log1p(self.weights @ np.expm1(products) @ self.weights)

    def width(self) -> float:
        """The range of the losses."""
        return float(np.ptp(self.loss(self.span)[0]))

    def losses(self, spacing: float) -> tuple[Losses, Losses]:
        """The loss distribution with the rows against without them, and the reverse."""
        points = np.linspace(self.span[0], self.span[1], 1024)
        table = self.loss(points)[0]
        first, last = math.floor(table[0] / spacing), math.floor(table[-1] / spacing) + 1
        targets = np.arange(first + 1, last) * spacing
        inner = points[np.searchsorted(table, targets).clip(max=len(points) - 1)]
        for _ in range(100):  # Newton's method falls straight to the root of a convex function from its right
            values, slopes = self.loss(inner)
            if np.all(values - targets <= 1e-8 * spacing + 1e-15):
                break
            inner = inner - (values - targets) / slopes
        edges = np.concatenate([self.span[:1], inner, self.span[1:]])

        offsets = edges[:, None] - self.shifts
        below, above = ndtr(offsets) @ self.weights, ndtr(-offsets) @ self.weights
        shifted, centred = _between(below, above), _between(ndtr(edges), ndtr(-edges))
        return (
            Losses.of_cells(first, spacing, shifted, centred, self.dropped + below[0] + above[-1]),
            Losses.of_cells(-last, spacing, centred[::-1], shifted[::-1], ndtr(edges[0]) + ndtr(-edges[-1])),
        )


def _between(below: Floats, above: Floats) -> Floats:
    """The chances between neighbouring edges, each from the nearer tail, where it does not cancel."""
    return np.where(below[1:] < 0.5, np.diff(below), -np.diff(above)).clip(min=0)
