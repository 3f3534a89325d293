"""The update of noisy fine-tuning (Koloskova et al., 2025), with θ measured from an anchor:

θ₀ = clip(θ_trained, C₀)
θ ← θ − η (clip(g, C_g) + λθ) + sZ
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.mechanisms.clipping import clip_, clip_factor, total_norm, working_device
from lightning_unlearn.mechanisms.noise import GaussianNoise

_LEAST_SPACINGS = 64  # the noise's standard deviation must span this many of the master's rounding steps


class NoisyDescent:
    """Owns a master copy of θ, and keeps `parameters` equal to `anchor` + θ.

    The master is float32, or float64 for float64 weights, so low-precision parameters cannot round the noise away.
    The caller lists tied parameters once, and averages gradients over ranks before `step`.

    Args:
        parameters: What is covered, as one vector. Construction overwrites them with the clipped start.
        anchor: One tensor per parameter, which must not depend on the data.
        model_clip: C₀.
        grad_clip: C_g.
        lr: η.
        weight_decay: λ.
        noise_scale: s, the standard deviation of one step's noise in each value.
        key: From `new_key`, and the same on every rank.
        constants: The rows that no gradient would repair, such as an embedding's padding. They are the anchor's.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        anchor: Sequence[Tensor],
        *,
        model_clip: float,
        grad_clip: float,
        lr: float,
        weight_decay: float,
        noise_scale: float,
        key: bytes,
        constants: Mapping[Parameter, int] | None = None,
    ) -> None:
        self._constants = constants or {}
        model_clip = check_number("model_clip", model_clip, allow_zero=True)
        self._grad_clip = check_number("grad_clip", grad_clip, allow_zero=True)
        self._lr = check_number("lr", lr)
        self._decay = 1 - self._lr * check_number("weight_decay", weight_decay, allow_zero=True)
        self._noise_scale = check_number("noise_scale", noise_scale)
        self._noise = GaussianNoise(key)
        self._parameters = list(parameters)
        _check_pairs(self._parameters, anchor)

        self._anchor: list[Tensor] = []
        self._master: list[Tensor] = []
        for parameter, point in zip(self._parameters, anchor, strict=True):
            device = working_device(parameter.device)
            self._anchor.append(_real(point).to(device))
            master = torch.empty(self._anchor[-1].shape, dtype=_master_dtype(parameter, point), device=device)
            master.copy_(_real(parameter)).sub_(self._anchor[-1]).nan_to_num_(0.0, 0.0, 0.0)
            self._master.append(master)
        clip_(self._master, model_clip)  # any two starts are now at most 2C₀ apart

        self.steps = 0
        self._non_finite = torch.zeros((), dtype=torch.int64)  # a host scalar joins the norm's device without a copy
        self.write()

    @property
    def non_finite_steps(self) -> int:
        """How many gradients counted as zero for holding NaN or infinity. Reading this waits for the device."""
        return int(self._non_finite)

    def step(self) -> None:
        """Take one step from the parameters' `.grad`. It always decays and adds noise, whatever the gradient is."""
        gradients = [_gradient(parameter) for parameter in self._parameters]
        norm = total_norm(gradient for gradient in gradients if gradient is not None)
        self._non_finite = self._non_finite + ~norm.isfinite()
        rate = -self._lr * clip_factor(norm, self._grad_clip, torch.float64)
        # One sum, rounded only once it holds the noise. In a large model a value's share of the gradient is about one
        # float32 spacing, so rounding any earlier could lengthen the step past its clip.
        self._noise.step_(self._master, self._noise_scale, keep=self._decay, directions=gradients, rate=rate)
        self.steps += 1
        self.write()

    def state(self) -> dict[str, Any]:
        """Where it stands. The noise's key and counter are no part of that."""
        return {"steps": self.steps, "master": self._master, "non_finite": self.non_finite_steps}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state`, under this descent's own key. The iterate is not clipped again."""
        for master, kept in zip(self._master, state["master"], strict=True):
            master.copy_(kept)
        self.steps, self._non_finite = state["steps"], torch.tensor(state["non_finite"])
        self.write()

    def write(self) -> None:
        """Set the parameters to the anchor plus the master, whatever has happened to them since."""
        for parameter, point, master in zip(self._parameters, self._anchor, self._master, strict=True):
            if parameter.device == master.device:
                torch.add(point, master, out=_real(parameter))
            else:
                _real(parameter).copy_((point + master).to(_real(parameter).dtype))
            if (row := self._constants.get(parameter)) is not None:  # after the noise, so the bound does not notice
                _real(parameter)[row] = point[row]


def check_resolution(
    anchor: Sequence[Tensor],
    *,
    model_clip: float,
    grad_clip: float,
    lr: float,
    weight_decay: float,
    noise_scale: float,
    steps: int,
) -> None:
    """Refuse a run whose master copy could not hold its noise. Only the settings decide, never the trained weights.

    The anchor's size does not matter: it is added after the noise, and rounding then is post-processing.
    """
    if not all(bool(point.isfinite().all()) for point in anchor):
        raise UnlearningError("The anchor holds NaN or infinite values. Pass an `anchor` with finite weights.")
    limits = max((torch.finfo(_master_dtype(point)) for point in anchor), key=lambda limits: limits.eps)
    # How many steps' worth of drift, or of variance, can pile up under the decay.
    shrink = 1 - abs(1 - lr * weight_decay)
    memory = min(check_count("steps", steps), 1 / shrink if shrink > 0 else math.inf)
    largest = model_clip + lr * grad_clip * memory + 6 * noise_scale * math.sqrt(memory)
    if not 4 * largest < limits.max:
        raise UnlearningError(
            f"The weights could reach {largest:.3g}, which overflows {limits.dtype}. "
            "Lower `noise_scale`, `model_clip` and `grad_clip`."
        )
    spacing = max(limits.eps * largest, limits.tiny)
    if noise_scale < _LEAST_SPACINGS * spacing:
        raise UnlearningError(
            f"A `noise_scale` of {noise_scale:.3g} is too close to the spacing of {limits.dtype} numbers, which is "
            f"{spacing:.3g} for weights that can move {largest:.3g} from the anchor, so rounding would eat the noise. "
            f"Use a `noise_scale` above {_LEAST_SPACINGS * spacing:.3g} (a smaller `epsilon` gives more noise), "
            "smaller clips, fewer steps, or a float64 model."
        )


def _gradient(parameter: Parameter) -> Tensor | None:
    gradient = parameter.grad
    if gradient is None:
        return None
    # Repeated sparse entries are summed once, here, so that the norm measures the very values that are applied.
    return _real(gradient.coalesce() if gradient.is_sparse else gradient.resolve_conj())


def _real(tensor: Tensor) -> Tensor:
    """A view outside autograd, in which a complex value is two real ones."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _master_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(_real(tensor).dtype == torch.float64 for tensor in tensors) else torch.float32


def _check_pairs(parameters: Sequence[Parameter], anchor: Sequence[Tensor]) -> None:
    if not parameters or [parameter.shape for parameter in parameters] != [point.shape for point in anchor]:
        raise ValueError("`anchor` must hold one tensor of the same shape for each of at least one parameter.")
    if not all(parameter.is_floating_point() or parameter.is_complex() for parameter in parameters):
        raise ValueError("Integer parameters cannot take Gaussian noise. Leave them out, if they never saw the data.")
    owned = {parameter.data_ptr() for parameter in parameters if parameter.numel()}
    if any(point.data_ptr() in owned for point in anchor):
        raise ValueError("`anchor` shares memory with the parameters, so it would move with them. Pass a copy.")
