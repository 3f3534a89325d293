"""The gradient of DP-SGD, and the projected step that makes a Langevin chain of it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.mechanisms.clipping import clip_
from lightning_unlearn.mechanisms.constants import constant_entries, held_still
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.private.row_gradients import RowGradients, add_clipped_, gradient_of


class PrivateGradient:
    """Turns the backward passes of one step into ḡ = (Σ clip(gᵢ, C) + σC·Z) / `normaliser`.

    Args:
        clip: C.
        noise_multiplier: σ.
        normaliser: The expected size of a batch. It must not depend on which rows were drawn.
        key: From `new_key`, and the same on every rank.
    """

    def __init__(self, module: nn.Module, *, clip: float, noise_multiplier: float, normaliser: float, key: bytes):
        self.rows = RowGradients(module, attached=False)  # until the probe knows whether they can serve
        self._clip, self._deviation, self._normaliser = clip, noise_multiplier * clip, normaliser
        self._noise = GaussianNoise(key)
        self.constants = constant_entries(module)
        parameters = list(self.rows.parameters.values())
        kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for parameter in parameters:
            kinds.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        self._flat: list[Tensor] = []  # so that a step needs one all-reduce
        views: dict[Tensor, Tensor] = {}
        for alike in kinds.values():
            sizes = [parameter.numel() for parameter in alike]
            self._flat.append(alike[0].new_zeros(sum(sizes)))
            views |= {p: part.view(p.shape) for p, part in zip(alike, self._flat[-1].split(sizes), strict=True)}
        self._totals = [views[parameter] for parameter in parameters]

    def collect(self, scale: float) -> None:
        """Add the rows of the last backward pass, whose loss held each row's divided by `scale`."""
        add_clipped_(self._totals, self.rows.take(), self._clip, scale)

    def collect_row(self, loss: Tensor) -> None:
        """Add one row, from the loss of a pass of its own."""
        found = gradient_of(loss, self.rows.parameters.values())
        add_clipped_(self._totals, [part if part is None else part[None] for part in found], self._clip, 1.0)

    def clear(self) -> None:
        """Drop what was collected."""
        for flat in self._flat:
            flat.zero_()

    @torch.no_grad()
    def release(self, sum_over_ranks: Callable[[Tensor], object]) -> None:
        """Overwrite every trainable parameter's `.grad` with ḡ. A step without rows still gets its noise."""
        for flat in self._flat:
            sum_over_ranks(flat)
        self._noise.add_(self._flat, self._deviation)  # once, after the sum, so the number of ranks does not enter
        for parameter, total in zip(self.rows.parameters.values(), self._totals, strict=True):
            if not parameter.requires_grad:  # frozen since
                parameter.grad = None
                continue
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            torch.div(total, self._normaliser, out=parameter.grad)
            if parameter in self.constants:  # with the noise goes the rows' share, so nothing there needs hiding
                parameter.grad[self.constants[parameter]] = 0
        self.clear()


class ProjectedDescent(torch.optim.Optimizer):
    """θ ← Π(θ − η(g + λθ)), onto the ball of that radius about the origin, or with `None` onto everything.

    It has no state, and what a scheduler or a hook writes to `param_groups` has no effect. The `constants` are no part
    of θ.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.configure(lr=0.0, weight_decay=0.0, radius=None, constants={})

    def configure(
        self, *, lr: float, weight_decay: float, radius: float | None, constants: Mapping[nn.Parameter, int]
    ) -> None:
        """Set η, λ and the radius. Lightning asks for its optimizer before a stored chain's are known."""
        for group in self.param_groups:
            group["lr"] = lr  # for the loggers
        self._lr, self._keep, self._radius, self._constants = lr, 1 - lr * weight_decay, radius, constants

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step."""
        with torch.enable_grad():
            loss = closure and closure()
        parameters = [tensor for group in self.param_groups for tensor in group["params"] if tensor.requires_grad]
        with held_still(self._constants):
            for parameter in parameters:
                parameter.mul_(self._keep).sub_(parameter.grad, alpha=self._lr)
            if self._radius is not None:
                for parameter, index in self._constants.items():
                    parameter[index] = 0
                clip_(parameters, self._radius)
        return loss
