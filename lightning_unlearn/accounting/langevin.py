"""Bounds for a full-batch Langevin chain, θ ← Π(θ − η∇f(θ) + sZ), at the temperature τ = s/√(2η)."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.claim import Claim
from lightning_unlearn.accounting.iterations import MAX_STEPS, Contraction, check_steps
from lightning_unlearn.accounting.losses import LOSSES
from lightning_unlearn.accounting.search import boundary, least_count
from lightning_unlearn.accounting.stretches import Stretches, as_stretches, length
from lightning_unlearn.errors import UnlearningError, check_count, check_number

HEAD_WEIGHT_DECAY = 1e-3
NETWORK_LR = 0.5
NETWORK_CLIP = 1.0
SNAPSHOTS = 16


def noise_scale_at(temperature: float, lr: float) -> float:
    """s = τ√(2η)."""
    return temperature * math.sqrt(2 * lr)


def temperature_at(noise_scale: float, lr: float) -> float:
    """τ = s/√(2η)."""
    return noise_scale / math.sqrt(2 * lr)


def check_chain_settings(claim: Claim) -> None:
    """What every chain's certificate says of its steps: the noise is the temperature's, and the ball is one."""
    noise_scale = noise_scale_at(claim.number("temperature"), claim.number("lr"))
    claim.derived("noise_scale", noise_scale, "`temperature` and `lr`")
    claim.number("weight_decay", allow_zero=True)
    if claim.parameters["radius"] is not None:
        claim.number("radius")


@dataclass(frozen=True)
class ConvexLangevin:
    """The chain on a strongly convex loss, against the same chain on the retained rows alone.

    Both start at one point. A step on n rows, m of them now forgotten, parts them by at most 2ηGm/n, and every step
    contracts. To `RenyiAccountant`, `steps` are the K further steps on the retained rows.

    Args:
        lr: η.
        strong_convexity: λ.
        smoothness: L, with the regulariser.
        lipschitz: G, a bound on the gradient of one row's loss without the regulariser.
        train_steps: The steps on all the rows.
        num_samples: How many rows those were.
        num_forgotten: Rows, over all requests so far.
        since: (steps, rows) for what the chain ran after training, for earlier requests or in a later `fit`.
    """

    lr: float
    strong_convexity: float
    smoothness: float
    lipschitz: float
    train_steps: int
    num_samples: int
    num_forgotten: int
    since: Stretches = ()

    least_steps: ClassVar[int] = 0

    def __post_init__(self) -> None:
        for name in ("lr", "strong_convexity", "smoothness", "lipschitz"):
            object.__setattr__(self, name, check_number(name, getattr(self, name)))
        if self.smoothness < self.strong_convexity:
            raise ValueError("`smoothness` includes the regulariser, so it cannot be below `strong_convexity`.")
        check_steps("train_steps", self.train_steps)
        retained = check_count("num_samples", self.num_samples) - check_count(
            "num_forgotten", self.num_forgotten, least=0
        )
        if not 0 < retained <= self._stretches[-1][1]:
            raise ValueError("`num_forgotten` must leave a row, and count those that earlier requests removed.")
        object.__setattr__(self, "since", as_stretches(self.since))
        self._contraction  # noqa: B018 - refuses a step that expands

    @cached_property
    def _stretches(self) -> Stretches:
        return as_stretches([(self.train_steps, self.num_samples), *self.since])

    @cached_property
    def _contraction(self) -> Contraction:
        return Contraction.of_step(self.lr, self.strong_convexity, self.smoothness)

    @cached_property
    def _separation(self) -> float:
        retained, separation = self.num_samples - self.num_forgotten, 0.0
        for steps, rows in self._stretches:
            drift = 2 * self.lr * self.lipschitz * (rows - retained) / rows
            separation = self._contraction.power(steps) * separation + self._contraction.sum(steps) * drift
        return separation

    def sensitivity(self, steps: int) -> float:
        """μ·s after K steps on the retained rows."""
        gain = self._contraction.noise_gain(length(self._stretches) + steps)
        return self._contraction.power(steps) * self._separation / gain

    def best_steps(self) -> int:
        """Each step helps, until c^K underflows."""
        log = self._contraction.log
        return math.ceil(min(math.log(sys.float_info.min) / log if log else math.inf, MAX_STEPS))

    def temperature(self, *, epsilon: float, delta: float, steps: int) -> float:
        """The least τ at which K steps meet (ε, δ)."""
        return temperature_at(RenyiAccountant(self).noise_scale(epsilon=epsilon, delta=delta, steps=steps), self.lr)

    def noise_level(self, temperature: float) -> float:
        """The noise in the trained weights along a direction where the loss is flat, and so in a unit row's logit."""
        return noise_scale_at(temperature, self.lr) * self._contraction.noise_gain(self.train_steps)

    def published(self, temperature: float) -> "DecayingRenyi":
        """The bound of Chien et al. (2024) for one request at stationarity. It is for comparison only."""
        ratio = self.num_forgotten * self.lipschitz / (check_number("temperature", temperature) * self.num_samples)
        return DecayingRenyi(start=4 * ratio**2 / self.strong_convexity, rate=self.lr * self.strong_convexity)

    def published_temperature(self, *, epsilon: float, delta: float, steps: int) -> float:
        """The least τ at which the published bound meets (ε, δ) in K steps."""
        check_number("epsilon", epsilon)
        return boundary(
            lambda temperature: self.published(temperature).epsilon(delta=delta, steps=steps) <= epsilon,
            safe=1e50,
            unsafe=1e-50,
            tolerance=1e-9,
        )


def head_chain(
    outputs: int, rows: int, train_steps: int, forgotten: int, weight_decay: float | None, lr: float | None
) -> ConvexLangevin:
    """The chain of a linear head on unit rows, by default with η = 1/L."""
    loss = LOSSES["logistic" if outputs == 1 else "softmax"]
    decay = check_number("weight_decay", HEAD_WEIGHT_DECAY if weight_decay is None else weight_decay)
    if forgotten >= rows:
        raise ValueError(f"Expecting to forget {forgotten:,} of {rows:,} rows leaves none to train on.")
    smoothness = loss.smoothness + decay
    return ConvexLangevin(lr or 1 / smoothness, decay, smoothness, loss.gradient, train_steps, rows, forgotten)


@dataclass(frozen=True)
class DecayingRenyi:
    """A Rényi divergence of order α that starts at α·`start`, and that K steps shrink by exp(−K·`rate`/α)."""

    start: float
    rate: float

    def __post_init__(self) -> None:
        check_number("start", self.start, allow_zero=True)
        check_number("rate", self.rate, allow_zero=True)

    @classmethod
    def non_convex(
        cls, *, lr: float, temperature: float, smoothness: float, log_sobolev: float, renyi: float
    ) -> "DecayingRenyi":
        """The rate of Chien et al. for an L-smooth loss whose chain has the log-Sobolev constant C."""
        lr, temperature = check_number("lr", lr), check_number("temperature", temperature)
        stretch = 1 + lr * check_number("smoothness", smoothness)
        spread = stretch * stretch * check_number("log_sobolev", log_sobolev)
        return cls(check_number("renyi", renyi), math.log1p(2 * lr * temperature * temperature / spread))

    def epsilon(self, *, delta: float, steps: int) -> float:
        """min over α of the divergence plus ln(1/δ)/(α − 1). Every α gives a bound, so the search is safe."""
        log_delta = math.log(check_number("delta", delta, below=1))
        decay = check_steps("steps", steps, least=0) * self.rate
        low, high = -30.0, 40.0
        for _ in range(3):  # each grid over ln(α − 1) spans two cells of the last
            grid = np.linspace(low, high, 257)
            orders = 1 + np.exp(grid)
            with np.errstate(over="ignore"):
                values = np.exp(-decay / orders) * orders * self.start - log_delta / (orders - 1)
            best = int(values.argmin())
            low, high = grid[max(best - 1, 0)], grid[min(best + 1, 256)]
        return float(values[best])

    def steps(self, *, epsilon: float, delta: float) -> int:
        """The least K that meets (ε, δ)."""
        check_number("epsilon", epsilon)
        least = least_count(lambda steps: self.epsilon(delta=delta, steps=steps) <= epsilon, 0, MAX_STEPS)
        if least is None:
            raise UnlearningError(
                f"At a rate of {self.rate:.3g} a step, not even {MAX_STEPS:.0e} steps reach epsilon={epsilon:g}. "
                "Raise the temperature, or declare no constants and let the chain go back to a checkpoint."
            )
        return least
