"""What a model holds outside its parameters and buffers, where no method reaches."""

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_unlearn.engine.checks import stray_tensors
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.state import digest, named_modules

_REGISTERED = frozenset(vars(nn.Module())) | {"_hparams", "_hparams_initial", "_example_input_array"}


def plain_numbers(model: nn.Module) -> dict[str, str]:
    """The digests of the numbers and arrays that modules hold as plain attributes, outside any checkpoint."""
    return {
        f"{prefix}.{name}".lstrip("."): digest(value)
        for prefix, module in named_modules(model).items()
        for name, value in vars(module).items()
        if name not in _REGISTERED and not isinstance(module, Metric) and _is_number(value)
    }


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and value.size <= 1 << 16  # a larger one is taken for data
    return isinstance(value, float | np.floating) or (isinstance(value, Tensor) and value.numel() == 1)


def check_attributes(run: Run, shapes: set[object]) -> None:
    """Tensors that are neither parameters nor buffers are out of any method's reach."""
    vouched = set(run.history.facts.learnt_attributes)
    for prefix, module in named_modules(run.model).items():
        # Weight norm, spectral norm and pruning rebuild `weight` from its parameters in every forward pass.
        derived = {name.rpartition("_")[0] for name, _ in module.named_parameters(recurse=False)}
        plain = {name: value for name, value in vars(module).items() if name not in _REGISTERED | derived}
        for name, tensor in () if isinstance(module, Metric) else stray_tensors(plain, run.model):
            name = f"{prefix}.{name}".lstrip(".")
            if tensor.shape in shapes and tensor.is_floating_point():
                raise UnlearningError(
                    f"The module's attribute `{name}` looks like a copy of its weights, through which the old model "
                    "could come back. Set it to None first, or register it as a buffer or a submodule."
                )
            vouched.add(name)
    if vouched:
        run.assumptions.append(
            f"The module's plain attributes ({', '.join(sorted(vouched))}) carry nothing of the forgotten rows."
        )
