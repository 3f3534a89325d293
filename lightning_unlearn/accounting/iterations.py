"""One bound for noisy iterations, and the mechanisms that are instances of it."""

import math
import sys
from dataclasses import dataclass
from typing import ClassVar

from lightning_unlearn.errors import check_count, check_number

MAX_STEPS = 10**15  # float64 still counts exactly here


def check_steps(name: str, value: object, *, least: int = 1) -> int:
    """Return `value` as a number of steps that the bounds can handle, or raise `ValueError`."""
    steps = check_count(name, value, least=least)
    if steps > MAX_STEPS:
        raise ValueError(f"`{name}` must be at most {MAX_STEPS:.0e}.")
    return steps


@dataclass(frozen=True)
class Contraction:
    """A factor c in (0, 1], held as ln c because 1 − c may be below float64's spacing at 1."""

    log: float

    @classmethod
    def of_step(cls, lr: float, *curvatures: float) -> "Contraction":
        """c = max |1 − η·curvature|, rounded up. A step that expands has no bound, and is refused."""
        products = [lr * curvature for curvature in curvatures]
        if max(products) > 2:
            raise ValueError(
                f"With `lr` = {lr:g} and a weight decay or smoothness of {max(curvatures):g}, each step pushes two "
                f"runs apart, and no bound holds. Their product must be at most 2: lower `lr` to "
                f"{1 / max(curvatures):g}."
            )
        gap = min(min(product, 2 - product) - product * sys.float_info.epsilon for product in products)
        return cls(math.log1p(-max(gap, 0.0)))

    def power(self, steps: int) -> float:
        """c^steps."""
        return math.exp(self.log * steps)

    def sum(self, steps: int) -> float:
        """S₁ = Σ c^k over k < steps."""
        return math.expm1(self.log * steps) / math.expm1(self.log) if self.log else float(steps)

    def noise_gain(self, steps: int) -> float:
        """√S₂ = √(Σ c^2k): the noise in the last iterate, in units of one step's."""
        return math.sqrt(Contraction(2 * self.log).sum(steps))


@dataclass(frozen=True)
class NoisyIteration:
    """Two runs that start `distance` (z₀) apart, and that each step contracts by c and then parts by `drift` (b).

    μ = (c^T z₀ + b S₁) / (s √S₂)
    """

    contraction: Contraction
    distance: float
    drift: float

    least_steps: ClassVar[int] = 1

    def separation(self, steps: int) -> float:
        """How far apart the runs can end if they draw the same noise."""
        return self.contraction.power(steps) * self.distance + self.contraction.sum(steps) * self.drift

    def sensitivity(self, steps: int) -> float:
        """μ·s."""
        return self.separation(steps) / self.contraction.noise_gain(steps)

    def best_steps(self) -> int:
        """The T with the least μ. μ falls until c^T = 1 − (1 − c) z₀/b, or T = z₀/b if c = 1, and rises after it."""
        log = self.contraction.log
        pull = -math.expm1(log) * self.distance
        if pull >= self.drift:  # μ falls for ever, but no longer in float64 once c^T has underflowed
            turn = math.log(sys.float_info.min) / log if log else math.inf
        else:
            turn = math.log1p(-pull / self.drift) / log if log else self.distance / self.drift
        below = int(min(max(turn, 1), MAX_STEPS - 1))
        return min(below, below + 1, key=self.sensitivity)


@dataclass(frozen=True)
class GradientClipping:
    """Noisy fine-tuning (Koloskova et al. 2025), with θ measured from the anchor.

        θ₀ = clip(θ_trained, C₀);    θ ← θ − η (clip(g, C_g) + λθ) + sZ

    Args:
        model_clip: C₀.
        grad_clip: C_g.
        lr: η.
        weight_decay: λ, with ηλ at most 2.
    """

    model_clip: float
    grad_clip: float
    lr: float
    weight_decay: float = 0.0

    least_steps: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for name in ("model_clip", "grad_clip", "lr", "weight_decay"):
            number = check_number(name, getattr(self, name), allow_zero=name == "weight_decay")
            object.__setattr__(self, name, number)  # a NumPy float32 would bring its own rounding
        if not math.isfinite(self._iteration.distance + self._iteration.drift):
            raise ValueError("`model_clip`, or `lr` times `grad_clip`, overflows float64. Lower it.")

    @property
    def _iteration(self) -> NoisyIteration:
        contraction = Contraction.of_step(self.lr, self.weight_decay)
        return NoisyIteration(contraction, distance=2 * self.model_clip, drift=2 * self.lr * self.grad_clip)

    def sensitivity(self, steps: int) -> float:
        """μ·s after T steps."""
        return self._iteration.sensitivity(steps)

    def best_steps(self) -> int:
        """The T that needs the least noise."""
        return self._iteration.best_steps()
