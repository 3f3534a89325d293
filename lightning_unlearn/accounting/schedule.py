"""Completes the settings of noisy fine-tuning from whichever of them the user chose.

The budget is one inequality, 2 c^T C₀ + 2 η C_g S₁ ≤ μ* τ, where τ = s √S₂ is the noise in the final weights.
Nothing here sees the trained weights, so no default can leak them.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.gaussian import epsilon_for, mu_for
from lightning_unlearn.accounting.iterations import Contraction, GradientClipping, NoisyIteration, check_steps
from lightning_unlearn.accounting.search import least_count, rounded_up
from lightning_unlearn.errors import UnlearningError, check_number

DEFAULT_STEPS = 10
DEFAULT_LR = 1e-3
MODEL_SHARE = 0.5  # f: the old model's part of the budget when both clips are free
GIVEN_SHARE = 0.9  # the most that one given clip takes, where a free noise or T can make room for the other
MOST_STEPS_BY_CHOICE = 100  # when any T would do
MOST_STEPS_BY_NEED = 100_000  # when a given noise needs more steps to hide a given model_clip
WIDEST_MODEL_CLIP = 1e6  # in units of τ; as c^T goes to 0, any radius would do


@dataclass(frozen=True)
class Schedule:
    """All that sets the ε of noisy fine-tuning: C₀, C_g, η, λ, s and T."""

    model_clip: float
    grad_clip: float
    lr: float
    weight_decay: float
    noise_scale: float
    steps: int

    @property
    def mu(self) -> float:
        """The run and its reference are no easier to tell apart than N(0, 1) and N(μ, 1)."""
        mechanism = GradientClipping(self.model_clip, self.grad_clip, self.lr, self.weight_decay)
        return RenyiAccountant(mechanism).mu(noise_scale=self.noise_scale, steps=self.steps)

    @property
    def noise_level(self) -> float:
        """τ, the standard deviation of the noise in each final weight."""
        return self.noise_scale * Contraction.of_step(self.lr, self.weight_decay).noise_gain(self.steps)


def calibrate(
    epsilon: float,
    delta: float,
    *,
    noise_level: float,
    steps: int | None = None,
    noise_scale: float | None = None,
    model_clip: float | None = None,
    grad_clip: float | None = None,
    lr: float | None = None,
    weight_decay: float = 0.0,
) -> Schedule:
    """Keep every given value, and fill in the others so that the schedule meets (ε, δ).

    `noise_level` is the τ to aim for. It yields to a given `noise_scale`, and to given clips that need another.

    Raises:
        ValueError: If an argument is out of range.
        UnlearningError: If the given values cannot reach ε. The message has the nearest ones that can.
    """
    given = _Given(
        epsilon=check_number("epsilon", epsilon),
        delta=check_number("delta", delta, below=1),
        noise_level=check_number("noise_level", noise_level),
        steps=None if steps is None else check_steps("steps", steps),
        noise_scale=None if noise_scale is None else check_number("noise_scale", noise_scale),
        model_clip=None if model_clip is None else check_number("model_clip", model_clip),
        grad_clip=None if grad_clip is None else check_number("grad_clip", grad_clip),
        weight_decay=check_number("weight_decay", weight_decay, allow_zero=True),
    )
    preferred, *others = given.learning_rates() if lr is None else [check_number("lr", lr)]
    try:
        return given.complete(preferred)
    except UnlearningError:
        for other in others:
            with suppress(UnlearningError):
                return given.complete(other)
        raise


@dataclass(frozen=True)
class _Given:
    epsilon: float
    delta: float
    noise_level: float
    steps: int | None
    noise_scale: float | None
    model_clip: float | None
    grad_clip: float | None
    weight_decay: float

    @property
    def mu(self) -> float:
        return mu_for(self.epsilon, self.delta)

    def learning_rates(self) -> list[float]:
        """The preferred η, then others by their distance from it: less drifts less, and more decays faster."""
        preferred = DEFAULT_LR
        if self.grad_clip is not None:  # η then sets the gradients' part of the budget
            steps = self.steps or DEFAULT_STEPS
            if self.noise_scale is None:
                budget = max(self.mu * self.noise_level, 2 * (self.model_clip or 0) / MODEL_SHARE)
            else:
                budget = self.mu * self.noise_scale * math.sqrt(steps)
            preferred = (1 - MODEL_SHARE) * budget / (2 * self.grad_clip * steps)
        most = 1 / self.weight_decay if self.weight_decay else preferred
        powers = sorted(range(-30, 31), key=abs)
        return list(dict.fromkeys(min(min(preferred, most) * 2.0**power, most) for power in powers))

    def complete(self, lr: float) -> Schedule:
        if self.model_clip is None or self.grad_clip is None:
            schedule = self._solve_for_clips(lr)
        else:
            schedule = self._solve_for_noise_or_steps(
                GradientClipping(self.model_clip, self.grad_clip, lr, self.weight_decay)
            )
        if epsilon_for(schedule.mu, self.delta) > self.epsilon:
            raise self._unreachable(schedule.mu, schedule.noise_scale, schedule.steps, lr)
        return schedule

    def _solve_for_noise_or_steps(self, mechanism: GradientClipping) -> Schedule:
        accountant, steps, noise_scale = RenyiAccountant(mechanism), self.steps, self.noise_scale
        if noise_scale is None:
            steps = steps or min(mechanism.best_steps(), MOST_STEPS_BY_CHOICE)
            noise_scale = accountant.noise_scale(epsilon=self.epsilon, delta=self.delta, steps=steps)
        elif steps is None:
            steps = accountant.steps(epsilon=self.epsilon, delta=self.delta, noise_scale=noise_scale)
        return Schedule(mechanism.model_clip, mechanism.grad_clip, mechanism.lr, self.weight_decay, noise_scale, steps)

    def _solve_for_clips(self, lr: float) -> Schedule:
        contraction = Contraction.of_step(lr, self.weight_decay)
        fixed = NoisyIteration(contraction, 2 * (self.model_clip or 0), 2 * lr * (self.grad_clip or 0))
        steps = self.steps or self._steps_with_room(fixed)
        gain, spent = contraction.noise_gain(steps), fixed.separation(steps)
        noise_scale = self.noise_scale or max(self.noise_level, spent / (GIVEN_SHARE * self.mu)) / gain
        left = self.mu * noise_scale * gain - spent
        if left <= 0:
            raise self._unreachable(spent / (GIVEN_SHARE * noise_scale * gain), noise_scale, steps, lr)

        model_clip, decay = self.model_clip, contraction.power(steps)
        if model_clip is None:
            share = left * (MODEL_SHARE if self.grad_clip is None else 1)
            model_clip = min(share / (2 * decay) if decay else math.inf, WIDEST_MODEL_CLIP * noise_scale * gain)
            left -= 2 * decay * model_clip
        grad_clip = self.grad_clip or left / (2 * lr * contraction.sum(steps))
        return Schedule(model_clip, grad_clip, lr, self.weight_decay, noise_scale, steps)

    def _steps_with_room(self, fixed: NoisyIteration) -> int:
        """The default T, unless the given noise and clip would leave the other clip too little there."""
        room = GIVEN_SHARE * self.mu * (self.noise_scale or math.inf)
        if fixed.sensitivity(DEFAULT_STEPS) <= room:
            return DEFAULT_STEPS
        best = min(fixed.best_steps(), MOST_STEPS_BY_NEED)
        return least_count(lambda steps: fixed.sensitivity(steps) <= room, 1, best) or best

    def _unreachable(self, mu: float, noise_scale: float, steps: int, lr: float) -> UnlearningError:
        return UnlearningError(
            f"These values cannot reach epsilon={self.epsilon:g} at delta={self.delta:g}. With steps={steps} and "
            f"lr={lr:g}, raise the noise to noise_scale={rounded_up(noise_scale * mu / self.mu)}, or accept "
            f"epsilon={rounded_up(epsilon_for(mu, self.delta))}. Smaller clips need less noise, and any value left "
            "at None is solved for."
        )
