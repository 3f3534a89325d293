"""New values for a trained model's tensors, from the initialisers of its layers or of its library."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_unlearn.methods.anchored import libraries
from lightning_unlearn.store.state import Snapshot, derived_weights, named_tensors

_POWER_ITERATIONS = 15  # as torch's spectral norm starts with


def new_values(model: nn.Module, names: Collection[str], *, library_first: bool) -> dict[str, Tensor]:
    """A value for each of these tensors that some initialiser resets. The model is left as it was."""
    values = {} if library_first else _reset_in_place(model, names, by_library=False)
    values |= libraries.rebuilt(model, [name for name in names if name not in values])
    return values | _reset_in_place(model, [name for name in names if name not in values], by_library=True)


def is_pattern(value: Any) -> bool:
    """Whether a buffer is a run of positions or a causal mask, which have no room for anything of the data."""
    if not isinstance(value, Tensor) or value.is_sparse or value.is_complex() or (table := value.squeeze()).ndim == 0:
        return False
    table = table.cpu()
    if table.ndim == 1:
        return len(table) > 2 and torch.equal(table.double(), torch.arange(len(table)).double())
    if table.ndim > 2 or min(table.shape) < 2:
        return False
    above, below = table[0, -1], table[-1, 0]
    if above == below or not {float(above), float(below)} <= {0.0, 1.0, -math.inf}:
        return False
    lower = torch.ones_like(table, dtype=torch.bool)
    return any(torch.equal(table, torch.where(lower.tril(offset), below, above)) for offset in (0, -1))


@torch.no_grad()
def _reset_in_place(model: nn.Module, names: Collection[str], *, by_library: bool) -> dict[str, Tensor]:
    """Run the initialisers on marked memory. What is still marked afterwards, they did not reset."""
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if not nn.parameter.is_lazy(tensor)}
    wanted = {id(tensors[name]) for name in names if name in tensors}
    if not wanted:
        return {}
    modules = [m for m in model.modules() if not wanted.isdisjoint(map(id, (*m.parameters(), *m.buffers())))]
    snapshot = Snapshot(model, untouched=tensors)
    try:
        for tensor in tensors.values():  # public ones too, which a parent's initialiser may write to or read
            tensor.data = torch.full_like(tensor, _mark(tensor)) if id(tensor) in wanted else tensor.clone()
        for module in _children_first(model, set(modules)):
            _reset(module)
            if by_library:
                libraries.initialise(module)
        tensors = named_tensors(model)
        values = {name: tensors[name].detach().cpu() for name in names if name in tensors}
    finally:
        snapshot.restore()
    return {name: value for name, value in values.items() if not _is_marked(value)}


def _children_first(module: nn.Module, pending: set[nn.Module]) -> list[nn.Module]:
    if module not in pending:
        return []
    pending.remove(module)
    return [*(inner for child in module.children() for inner in _children_first(child, pending)), module]


def _reset(module: Any) -> None:
    """A weight that is computed from others is reset itself, and they are then derived from it."""
    hooks, derived = derived_weights(module), dict(getattr(module, "parametrizations", {}))
    for name in hooks:  # these still hold what the last forward pass made of the trained values
        setattr(module, name, torch.full_like(getattr(module, name), math.nan))
    with parametrize.cached():
        for name in ("reset_parameters", "_reset_parameters"):  # the second is that of torch's attention layers
            if callable(getattr(type(module), name, None)):
                getattr(module, name)()
        weights = {name: getattr(module, name) for name in (*hooks, *derived)}
    for name, hook in hooks.items():
        if isinstance(hook, WeightNorm):
            getattr(module, f"{name}_v").copy_(weights[name])
            getattr(module, f"{name}_g").copy_(torch.norm_except_dim(weights[name], 2, hook.dim))
        else:
            getattr(module, f"{name}_orig").copy_(weights[name])
        if isinstance(hook, SpectralNorm):
            _redraw(getattr(module, f"{name}_u"), getattr(module, f"{name}_v"))
    for name, steps in derived.items():
        setattr(module, name, weights[name])
        for step in steps:
            if type(step).__name__ == "_SpectralNorm" and weights[name].ndim > 1:
                _redraw(step._u, step._v)
                step._power_method(step._reshape_weight_to_matrix(weights[name]), _POWER_ITERATIONS)
    if hasattr(type(module), "reset_lora_parameters"):  # PEFT's adapters start as no change to their base
        for adapter in module.active_adapters:
            module.reset_lora_parameters(adapter, True)


def _redraw(*vectors: Tensor) -> None:
    for vector in vectors:
        vector.copy_(functional.normalize(torch.randn_like(vector), dim=0))


def _mark(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _is_marked(tensor: Tensor) -> bool:
    return bool((tensor.isnan() | (tensor == _mark(tensor))).any())
