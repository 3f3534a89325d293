"""How much a function's outputs depend on one feature of its inputs, and the descent that removes that dependence."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from lightning_unlearn.methods.ferrari.scores import information, one_class

Inputs = Mapping[str, Tensor]  # each entry has one row for each row of data
Function = Callable[[Inputs], Tensor]  # to a matrix, with one row of outputs for each

WARMUP_STEPS = 10
COOLING_STEPS = 80
CHECK_STEPS = 5
PRESSURE = 1.01  # each step above the target raises the sensitivity's weight by this factor, up to MOST_PRESSURE
MOST_PRESSURE = 10.0


@dataclass(frozen=True)
class Feature:
    """The entries of `inputs[key]` under `mask`, which has the shape of one row.

    Attributes:
        noise: The range of σ.
        baseline: What stands in the feature's place in a row without it.
    """

    key: str
    mask: Tensor
    noise: tuple[float, float]
    baseline: Tensor

    @property
    def mean_baseline(self) -> float:
        """The baseline as one number."""
        return self.baseline.expand_as(self.mask)[self.mask].mean().item()

    def blanked(self, inputs: Inputs) -> Inputs:
        """The rows without the feature."""
        return {**inputs, self.key: torch.where(self.mask, self.baseline, inputs[self.key])}

    def perturbed(self, inputs: Inputs, generator: Generator) -> tuple[Inputs, Tensor]:
        """x + δ and ‖δ‖₂, where δ is Gaussian on the feature alone, and σ is drawn anew for each row."""
        values = inputs[self.key]
        sigma = torch.empty(len(values), 1).uniform_(*self.noise, generator=generator)
        delta = (sigma * torch.randn(len(values), int(self.mask.sum()), generator=generator)).to(values)
        moved = values + torch.zeros_like(values).masked_scatter(self.mask, delta)
        return {**inputs, self.key: moved}, delta.norm(dim=1).clamp(min=self.noise[0] / 1000)  # one draw may be 0


def count(inputs: Inputs) -> int:
    """The number of rows."""
    return len(next(iter(inputs.values())))


def take(inputs: Inputs, rows: Tensor | slice) -> Inputs:
    """Some of the rows."""
    return {key: values[rows] for key, values in inputs.items()}


def join(parts: Sequence[Inputs]) -> Inputs:
    """The rows of all parts."""
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


@torch.no_grad()
def outputs_of(function: Function, inputs: Inputs, size: int) -> Tensor:
    """The outputs for all rows, `size` at a time."""
    return torch.cat([function(take(inputs, slice(start, start + size))) for start in range(0, count(inputs), size)])


def sensitivity(function: Function, inputs: Inputs, feature: Feature, size: int, seed: int, draws: int = 512) -> float:
    """An estimate of E ‖f(x) − f(x + δ)‖₂ / ‖δ‖₂, from at least `draws` draws. One seed always gives the same δ."""
    generator, plain = Generator().manual_seed(seed), outputs_of(function, inputs, size)
    ratios = []
    for _ in range(-(-draws // count(inputs))):
        moved, norms = feature.perturbed(inputs, generator)
        ratios.append(distance(plain, outputs_of(function, moved, size)) / norms.to(plain))
    return torch.cat(ratios).mean().item()


def distance(first: Tensor, second: Tensor) -> Tensor:
    """‖first − second‖₂ for each row."""
    norms: Tensor = torch.linalg.vector_norm(first - second, dim=1)
    return norms


def with_baseline(function: Function, inputs: Inputs, feature: Feature, size: int, classifies: bool) -> Feature:
    """The feature with a baseline: its own mean, or for a region, a level under which rows are better told apart.

    Where a region bears a trigger, its mean is the trigger, and even 0 may set it off: the function then gives one
    class whatever the rest of the row holds. Columns and channels have units of their own, so other levels are tried
    only if that happens.
    """
    values = inputs[feature.key]
    mean = replace(feature, baseline=values.mean(0))
    some = take(inputs, slice(128))
    if not classifies or not (_is_region(feature.mask) or one_class(outputs_of(function, mean.blanked(some), size))):
        return mean
    levels = torch.stack([values.new_zeros(()), values.min(), values.max()]).unique()
    candidates = [mean, *(replace(feature, baseline=level) for level in levels)]
    scores = [information(outputs_of(function, candidate.blanked(some), size)) for candidate in candidates]
    return candidates[scores.index(max(scores))] if max(scores) > 1.02 * scores[0] else mean


def _is_region(mask: Tensor) -> bool:
    """Whether it is a part of an image's plane. With two axes only, a whole line may be a channel or a column."""
    varies = [bool(mask.diff(dim=axis).any()) for axis in (-2, -1)] if mask.ndim > 1 else [False]
    return any(varies) if mask.ndim > 2 else all(varies)


@dataclass(frozen=True)
class Descent:
    """Adam on   w · sensitivity / its starting value  +  `preserve` · distance to the kept outputs / their spread.

    Both terms are ratios and each tensor's step is relative to its size, so one set of defaults serves many models.
    The weight w starts at 1, and grows while the target is not met. Once it is, or `max_steps` is near, the learning
    rate falls to zero over a last stretch, since weights left at the full rate are noisy.
    """

    lr: float
    preserve: float
    target: float
    max_steps: int
    batch_size: int

    def steps(
        self,
        function: Function,
        parameters: Sequence[Tensor],
        inputs: Inputs,
        feature: Feature,
        start: float,
        measure: Callable[[], float],
        generator: Generator,
    ) -> Iterator[float]:
        """Take the steps, and after each yield a moving average of the batches' sensitivity, as a share of `start`.

        `measure` gives the sensitivity on held-out rows. It is asked only once the batches have met the target.
        """
        kept = outputs_of(function, feature.blanked(inputs), 3 * self.batch_size) if self.preserve else None
        spread = 1.0 if kept is None else distance(kept, kept.mean(0)).mean().item() or 1.0
        rates = [self.lr * max(tensor.detach().square().mean().sqrt().item(), 0.01) for tensor in parameters]
        fused = all(tensor.is_cpu or tensor.is_cuda for tensor in parameters)
        optimizer = torch.optim.Adam([{"params": [tensor]} for tensor in parameters], fused=fused)
        share, weight, step = 1.0, 1.0, 0
        cooling = min(COOLING_STEPS, -(-self.max_steps // 3))
        last = self.max_steps
        while step < last:
            rows = torch.randint(count(inputs), (self.batch_size,), generator=generator)
            batch = take(inputs, rows)
            moved, norms = feature.perturbed(batch, generator)
            views = [batch, moved] if kept is None else [batch, moved, feature.blanked(batch)]
            outputs = function(join(views)).chunk(len(views))
            ratio = (distance(outputs[0], outputs[1]) / norms.to(outputs[0])).mean() / start
            loss = weight * ratio
            if kept is not None:  # with the feature, with noise on it, and without it: all as the old model without it
                plain, noisy, blank = (distance(view, kept[rows]).mean() for view in outputs)
                loss = loss + self.preserve * (plain + noisy + 2 * blank) / (4 * spread)

            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(1, (step + 1) / WARMUP_STEPS, (last - step) / cooling)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            share += (ratio.item() - share) / 5
            if step + cooling < last:
                if share <= self.target and step % CHECK_STEPS == 0 and measure() <= self.target * start:
                    last = step + cooling
                weight = min(weight * PRESSURE, MOST_PRESSURE)
            yield share
