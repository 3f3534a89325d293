"""Each row's gradient, by Opacus's rules or from a pass of its own, and their clipped sum."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from opacus.grad_sample import GradSampleModule
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
from opacus.layers import DPGRU, DPLSTM, DPRNN
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.clipping import clip_factor, working_device
from lightning_unlearn.store.state import derived_weights

# Squares are summed in the gradient's own type over one block, and in float64 across blocks. At worst, a float32 sum
# of 2¹¹ squares gives a norm that is short by 2⁻¹⁴, and the clip leaves twice that for each of two factors.
_BLOCK = 1 << 11
_MARGIN = 1 - 2.0**-12
_UNDERFLOW = 1e-15


class NeedsOwnPass(UnlearningError):
    """One pass over a batch does not give each row's gradient, but a pass for each row may."""


class Outer(NamedTuple):
    """A linear layer's gradients by row, left as factors: row i's is the outer product of `left[i]` and `right[i]`."""

    left: Tensor
    right: Tensor


ByRow = Tensor | Outer


def dense(rows: ByRow) -> Tensor:
    """One gradient for each row, along the first dimension."""
    return rows.left[:, :, None] * rows.right[:, None] if isinstance(rows, Outer) else rows


def gradient_of(loss: Tensor, parameters: Iterable[Tensor]) -> list[Tensor | None]:
    """Taken out of their `.grad`, which must be empty. Reentrant checkpointing rules out `torch.autograd.grad`."""
    loss.backward()
    found = []
    for parameter in parameters:
        found.append(None if parameter.grad is None else parameter.grad.to_dense())
        parameter.grad = None
    return found


def why_no_rule(module: nn.Module) -> str | None:
    """A layer for which Opacus would be wrong, or would run a copy of much of the model, if there is one."""
    for name, layer in trained_layers(module):
        whole = type(layer) not in GradSampleModule.GRAD_SAMPLERS and next(layer.children(), None) is not None
        stateful = next(layer.buffers(), None) is not None or derived_weights(layer)
        if whole or stateful or isinstance(layer, nn.RNNBase) or getattr(layer, "padding_mode", "zeros") != "zeros":
            return f"Opacus has no rule for {name!r} ({type(layer).__name__})."
    return None


def trained_layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The layers that own a trainable parameter. Opacus takes one that it has no rule for as a whole."""
    owns = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    if owns and type(module) not in (DPRNN, DPLSTM, DPGRU):  # these only lend their cells' parameters a name
        yield name, module
        if type(module) not in GradSampleModule.GRAD_SAMPLERS:
            return
    for child_name, child in module.named_children():
        yield from trained_layers(child, f"{name}.{child_name}".lstrip("."))


class RowGradients:
    """Collects each row's share of the gradient, by Opacus's rule for each layer, until `remove()`.

    Opacus's own module hooks forbid a later in-place operation, such as a ResNet's, and fail on a layer in eval mode.
    These listen on each layer's output tensor.
    """

    def __init__(self, module: nn.Module, *, attached: bool = True) -> None:
        self.parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        self._layers = {layer: name for name, layer in trained_layers(module)}
        self._found: dict[Tensor, ByRow] = {}
        self._rows = 0
        self._handles: list[RemovableHandle] = []
        if attached:
            self.attach()

    def attach(self) -> None:
        """Begin to listen."""
        for layer in self._layers:
            if type(layer) not in GradSampleModule.GRAD_SAMPLERS:
                prepare_layer(layer)
        self._handles = [layer.register_forward_hook(self._listen) for layer in self._layers]

    def remove(self) -> None:
        """Leave the module as it was."""
        for handle in self._handles:
            handle.remove()
        for layer in self._layers:
            vars(layer).pop("ft_compute_sample_grad", None)

    def expect(self, rows: int) -> None:
        """Collect from the next passes, over a batch of that many rows. With 0, collect nothing."""
        self._rows, self._found = rows, {}

    def take(self) -> list[ByRow | None]:
        """For each parameter, the terms of its gradient by row, or `None` if it took no part."""
        found = [self._found.get(parameter) for parameter in self.parameters.values()]
        self.expect(0)
        return found

    def _listen(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if not (self._rows and isinstance(output, Tensor) and output.requires_grad):
            return output
        tensors = [value.detach() for value in inputs if isinstance(value, Tensor)]
        if type(layer) is nn.Embedding and output.shape[:-2] == (1,):
            # Positions that all rows share. Broadcasting them would add up the rows' gradients.
            output, tensors = output.expand(self._rows, -1, -1), [value.expand(self._rows, -1) for value in tensors]
        if output._base is not None:  # changing a view in place would drop its hook
            output = output.clone()
        output.register_hook(partial(self._collect, layer, tensors))
        return output

    @torch.no_grad()
    def _collect(self, layer: nn.Module, inputs: list[Tensor], backprops: Tensor) -> None:
        if not self._rows:
            return
        if backprops.shape[:1] != (self._rows,):
            raise NeedsOwnPass(
                f"The layer {self._layers[layer]!r} put out a tensor of shape {tuple(backprops.shape)} for a batch of "
                f"{self._rows} rows, so its first dimension is not the batch."
            )
        try:
            by_row = _by_row(layer, inputs, backprops)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise NeedsOwnPass(f"Opacus failed on {self._layers[layer]!r} ({type(layer).__name__}): {error}") from error
        for parameter, rows in by_row.items():
            self._found[parameter] = dense(self._found[parameter]) + dense(rows) if parameter in self._found else rows


def _by_row(layer: nn.Module, inputs: list[Tensor], backprops: Tensor) -> dict[Tensor, ByRow]:
    if type(layer) is nn.Linear and backprops.ndim == 2:  # spares a copy of the weights for every row
        left, right = backprops.to(layer.weight.dtype), inputs[0].to(layer.weight.dtype)
        return {layer.weight: Outer(left, right), layer.bias: left}
    if type(layer) is nn.EmbeddingBag:
        return {layer.weight: _bags_by_row(layer, backprops, *inputs)}
    rule = GradSampleModule.GRAD_SAMPLERS.get(type(layer), ft_compute_per_sample_gradient)
    # Autocast may have run the layer in another type than that of its inputs.
    inputs = [value.to(backprops.dtype) if value.is_floating_point() else value for value in inputs]
    inputs = [value.contiguous() for value in inputs]  # Opacus's convolutions misread `channels_last`
    found = {parameter: rows.to(parameter.dtype) for parameter, rows in rule(layer, inputs, backprops).items()}
    if type(layer) is nn.Embedding and layer.padding_idx is not None:  # Opacus's rule would train the padding
        for rows in found.values():
            rows[:, layer.padding_idx] = 0
    return found


def _bags_by_row(
    layer: nn.EmbeddingBag,
    backprops: Tensor,
    words: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Opacus's rule trains the padding, and counts a repeated word once. Here each bag gets a table of its own."""
    rows, size, padding = len(backprops), layer.num_embeddings, layer.padding_idx
    places = torch.arange(len(words), device=words.device)
    bags = places[:, None] if offsets is None else torch.bucketize(places, offsets[:rows], right=True) - 1
    own = words + size * bags
    own = own if padding is None else own.where(words != padding, padding)
    options: dict[str, Any] = {"mode": layer.mode, "include_last_offset": layer.include_last_offset}
    with torch.enable_grad():
        tables = layer.weight.detach().repeat(rows, 1).requires_grad_()
        output = functional.embedding_bag(
            own, tables, offsets, per_sample_weights=weights, padding_idx=padding, **options
        )
        return torch.autograd.grad(output, tables, backprops.to(output.dtype))[0].view(rows, size, -1)


def row_norms(gradients: Sequence[ByRow]) -> Tensor:
    """The norm of each row's gradient over all the parameters, in float64."""
    parts = []
    for gradient in gradients:
        if isinstance(gradient, Outer):
            parts.append((row_norms([gradient.left]) * row_norms([gradient.right]))[:, None])
            continue
        flat = gradient.reshape(len(gradient), -1)
        whole = flat.shape[1] // _BLOCK * _BLOCK
        if whole:
            parts.append(torch.linalg.vector_norm(flat[:, :whole].unflatten(1, (-1, _BLOCK)), dim=2))
        parts.append(torch.linalg.vector_norm(flat[:, whole:], dim=1, keepdim=True))
    blocks = torch.cat([part.to(working_device(part.device)).double() for part in parts], dim=1)
    # Squares below float32's range vanish. A factor's may, while the other factor makes the product large.
    norms: Tensor = torch.linalg.vector_norm(blocks, dim=1) + _UNDERFLOW
    return norms


@torch.no_grad()
def add_clipped_(totals: Sequence[Tensor], gradients: Sequence[ByRow | None], clip: float, scale: float) -> None:
    """Add each row's gradient, times `scale` and clipped to norm `clip`. A row with NaN or infinity adds nothing."""
    pairs = [(total, rows) for total, rows in zip(totals, gradients, strict=True) if rows is not None]
    if not pairs:
        return
    factors = scale * clip_factor(scale * row_norms([rows for _, rows in pairs]), _MARGIN * clip)
    maybe_broken = factors.is_cuda or not factors.all()  # asking would stall a CUDA device

    def finite(values: Tensor) -> Tensor:
        return values.nan_to_num(0.0, 0.0, 0.0) if maybe_broken else values

    with _full_precision(totals[0].device):
        for total, rows in pairs:
            weights = factors.to(total.dtype).to(total.device)
            if isinstance(rows, Outer):
                total.addmm_(finite(rows.left).T * weights, finite(rows.right))
            else:
                total.view(-1).addmv_(finite(rows).reshape(len(rows), -1).T, weights)


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """TF32 or bfloat16 products could round a clipped row past the clip."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if hasattr(backend, "matmul") and hasattr(backend.matmul, "fp32_precision"):  # since torch 2.9
        restore = partial(setattr, backend.matmul, "fp32_precision", backend.matmul.fp32_precision)
        backend.matmul.fp32_precision = "ieee"
    else:
        restore = partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        restore()
