"""Solves a mechanism's bound for the noise, the steps or ε."""

from dataclasses import dataclass
from typing import Protocol

from lightning_unlearn.accounting.gaussian import epsilon_for, mu_for
from lightning_unlearn.accounting.iterations import check_steps
from lightning_unlearn.accounting.search import least_count, rounded_up
from lightning_unlearn.errors import UnlearningError, check_number

_ROUND_UP = 1 + 2e-13  # covers float64's error in a mechanism's closed form


class Mechanism(Protocol):
    """A procedure that is μ-Gaussian indistinguishable from its reference run, with μ = sensitivity / s."""

    @property
    def least_steps(self) -> int:
        """The fewest steps for which the bound holds."""

    def sensitivity(self, steps: int) -> float:
        """μ at a noise scale of 1."""

    def best_steps(self) -> int:
        """The steps at which the sensitivity is least. It must not rise anywhere before them."""


@dataclass(frozen=True)
class RenyiAccountant:
    """Relates the noise scale s, the steps T and (ε, δ) for one mechanism. Every answer errs on the safe side.

    It reports the Rényi curve αμ²/2, but takes ε from the Gaussian pair itself, which is exact where converting
    the curve is not.

    Examples:
        >>> from lightning_unlearn.accounting import GradientClipping
        >>> accountant = RenyiAccountant(GradientClipping(model_clip=1.0, grad_clip=10.0, lr=1e-3))
        >>> round(accountant.noise_scale(epsilon=1.0, delta=1e-5, steps=100), 4)
        1.4923
    """

    mechanism: Mechanism

    def mu(self, *, noise_scale: float, steps: int) -> float:
        """The run and its reference are no easier to tell apart than N(0, 1) and N(μ, 1)."""
        return self._sensitivity(steps) / check_number("noise_scale", noise_scale)

    def epsilon(self, *, delta: float, noise_scale: float, steps: int) -> float:
        """The least ε that the bound supports at δ."""
        return epsilon_for(self.mu(noise_scale=noise_scale, steps=steps), delta)

    def rdp(self, *, order: float, noise_scale: float, steps: int) -> float:
        """The bound on the Rényi divergence of an order α ≥ 1, in either direction."""
        if check_number("order", order) < 1:
            raise ValueError(f"`order` must be at least 1, but got {order!r}.")
        mu = self.mu(noise_scale=noise_scale, steps=steps)
        return float(order) * mu * mu / 2

    def noise_scale(self, *, epsilon: float, delta: float, steps: int) -> float:
        """The least s that meets (ε, δ) in `steps` steps."""
        return self._sensitivity(steps) / mu_for(epsilon, delta) * _ROUND_UP

    def steps(self, *, epsilon: float, delta: float, noise_scale: float) -> int:
        """The least T that meets (ε, δ) with this noise. More steps than that need not meet it.

        Raises:
            UnlearningError: If no T does. The message has the nearest values that do.
        """
        check_number("epsilon", epsilon)
        best = self.mechanism.best_steps()

        def meets(steps: int) -> bool:
            return self.epsilon(delta=delta, noise_scale=noise_scale, steps=steps) <= epsilon

        least = least_count(meets, self.mechanism.least_steps, best)
        if least is None:
            needed = self.noise_scale(epsilon=epsilon, delta=delta, steps=best)
            reached = self.epsilon(delta=delta, noise_scale=noise_scale, steps=best)
            raise UnlearningError(
                f"No number of steps reaches epsilon={epsilon:g} at delta={delta:g} with noise_scale={noise_scale:g}. "
                f"The best is steps={best}, which gives epsilon={rounded_up(reached)}, and meets the target with "
                f"noise_scale={rounded_up(needed)}."
            )
        return least

    def _sensitivity(self, steps: int) -> float:
        return self.mechanism.sensitivity(check_steps("steps", steps, least=self.mechanism.least_steps)) * _ROUND_UP
