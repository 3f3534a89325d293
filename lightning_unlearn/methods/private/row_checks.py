"""Checks, before training, that a row's gradient depends on that row and the weights alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.row_gradients import RowGradients, dense, row_norms, trained_layers

Loss = Callable[[Sequence[int], int], Tensor]
"""From places among some sample rows, and a seed for every random draw, to that batch's loss."""

_BATCH = 4
_NEGLIGIBLE = 1e-12
_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FIX = "`opacus.validators.ModuleValidator.fix(model)` swaps such layers for ones that work"
_COUPLED = (
    "A row's gradient depends on the other rows of its batch, so clipping does not bound its influence. The usual "
    "causes are class weights or `ignore_index` under a mean, batch statistics, mixup, contrastive terms, and padding "
    "to the batch's longest row without a mask. Compute one loss for each row from that row alone, with "
    "`reduction='none'`, and return their `.mean()`."
)


def check_layers(module: nn.Module) -> None:
    """Refuse, all at once, the layers and parameters that rule out per-row clipping."""
    problems = [
        f"{name!r} ({type(layer).__name__}) uses statistics of the batch: use GroupNorm or LayerNorm, or freeze it in "
        "eval mode"
        for name, layer in module.named_modules()
        if isinstance(layer, _BATCH_NORM) and (layer.training or not layer.track_running_stats)
    ]
    problems += [
        f"{name!r} rescales the embeddings that a batch looks up: remove `max_norm` and `scale_grad_by_freq`"
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm or layer.scale_grad_by_freq)
    ]
    for name, layer in trained_layers(module):
        validator = ModuleValidator.VALIDATORS.get(type(layer))
        if (validator and validator(layer)) or next(layer.buffers(), None) is not None:
            problems.append(
                f"{name!r} ({type(layer).__name__}) has no per-row gradient in Opacus: replace or freeze it"
            )
        if isinstance(layer, _CONVOLUTIONS) and layer.padding_mode != "zeros":
            problems.append(f"{name!r} has a `padding_mode`, which Opacus ignores: pad in a layer of its own")
    trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    if coarse := [name for name, tensor in trainable.items() if tensor.dtype not in (torch.float32, torch.float64)]:
        problems.append(f"{first_few(coarse)} would round the noise away: keep trainable weights in float32")
    if not trainable:
        problems.append("it has no trainable parameter")
    if problems:
        more = f"\n- and {len(problems) - 10} more" if len(problems) > 10 else ""
        listed = "".join(f"\n- {problem}" for problem in problems[:10])
        raise UnlearningError(f"This model cannot be clipped row by row ({_FIX}):{listed}{more}")


def check_rows_apart(module: nn.Module, gradients: RowGradients, loss: Loss, count: int, tolerance: float) -> None:
    """Refuse a loss that couples rows, by comparing the gradients of `count` sample rows across batches.

    This finds class weights, batch statistics, mixup, contrastive terms and summed losses. It is a test on a few rows
    at the present weights, and no proof.
    """

    def by_row(places: Sequence[int], seed: int = 0) -> list[Tensor]:
        gradients.expect(len(places))
        with _NoClassWeights():
            value = loss(places, seed)
        gradients.expect(len(places))  # drops the backward passes that the loss itself took, as for adversarial inputs
        totals = torch.autograd.grad(value, list(gradients.parameters.values()), allow_unused=True)
        found = [
            tensor.new_zeros(len(places), *tensor.shape) if rows is None else dense(rows)
            for tensor, rows in zip(gradients.parameters.values(), gradients.take(), strict=True)
        ]
        _check_complete(list(gradients.parameters), found, totals, tolerance)
        return [rows * len(places) for rows in found]

    def first_differs(one: list[Tensor], other: list[Tensor]) -> bool:
        return differ(one, other, slice(1))

    def differ(one: list[Tensor], other: list[Tensor], among: slice = slice(None)) -> bool:
        change = row_norms([a[among] - b[among] for a, b in zip(one, other, strict=True)]).max()
        return bool(change > tolerance * row_norms(one).nan_to_num(0.0, 0.0).max() + _NEGLIGIBLE)

    copies = [0] * 2 * _BATCH
    drawn = by_row(copies)
    by_place = differ(drawn, [rows[:1] for rows in drawn])
    if by_place and not any(differ(drawn, by_row(copies, seed)) for seed in range(1, 4)):
        raise UnlearningError(
            "A row's gradient depends on its place in the batch, and so on the rows before it. The usual cause is a "
            "seed that `training_step` or `collate_fn` sets by itself. Draw without seeding: each batch gets a secret "
            "seed."
        )
    with _without_dropout(module):
        for row in range(0, count, 2):
            # One shape and one seed give the first row the same random draws in both batches.
            mixed = [(row + offset) % count for offset in range(_BATCH)]
            among_others, among_copies = by_row(mixed), by_row([row] * _BATCH)
            if first_differs(among_others, among_copies):
                raise UnlearningError(_COUPLED)
        single, many = by_row([0]), by_row([0] * 2 * _BATCH)
        if any(first_differs(single, by_row([0], seed)) for seed in range(1, 4)):  # random: compare typical sizes
            alone = torch.cat([row_norms(by_row([0], seed)) for seed in range(2 * _BATCH)])
            grows = bool(row_norms(many).mean() > _BATCH * alone.mean())
        else:
            grows = first_differs(many, single)
        if grows:
            raise UnlearningError(
                "A row's gradient changes with the size of its batch, as under a summed loss. Poisson batches vary in "
                "size, so `training_step` must return the mean of the rows' losses."
            )


class _NoClassWeights(TorchFunctionMode):
    """A weighted mean divides by its batch's weights. A few sample rows would miss that where a class is rare."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (functional.cross_entropy, functional.nll_loss) and kwargs.get("reduction") == "mean":
            weight = kwargs.get("weight")
            if weight is not None and not args[1].is_floating_point() and weight.min() != weight.max():
                raise UnlearningError(_COUPLED)
        return function(*args, **kwargs)


def _check_complete(names: list[str], found: list[Tensor], totals: Sequence[Tensor | None], tolerance: float) -> None:
    scale = row_norms(found).sum()
    missed = [
        name
        for name, rows, total in zip(names, found, totals, strict=True)
        if total is not None and float((rows.sum(0) - total).norm()) > tolerance * float(scale)
    ]
    if missed:
        raise UnlearningError(
            f"Opacus's per-row gradients of {first_few(missed)} do not add up to their gradient. Use each parameter "
            "only inside its own layer's `forward`, call layers with positional tensors, and move a penalty on the "
            "weights from the loss to `weight_decay`."
        )


@contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    """Its masks would differ between batches that are padded to different lengths."""
    layers = [layer for layer in module.modules() if isinstance(layer, _DROPOUT) and layer.training]
    try:
        for layer in layers:
            layer.eval()
        yield
    finally:
        for layer in layers:
            layer.train()
