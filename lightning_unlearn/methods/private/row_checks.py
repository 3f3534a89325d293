"""Checks, before training, that a row's gradient depends on that row and the weights alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.means import Means
from lightning_unlearn.methods.private.row_gradients import NeedsOwnPass, RowGradients, dense, gradient_of, row_norms

Loss = Callable[[Sequence[int], int], Tensor]
"""From places among some sample rows, and a seed for every random draw, to that batch's loss."""

_BATCH = 4
_NEGLIGIBLE = 1e-12
_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_COUPLED = (
    "A row's gradient depends on the other rows of its batch, so clipping does not bound its influence. The usual "
    "causes are class weights under a mean, batch statistics, mixup, contrastive terms, keeping the hardest rows, and "
    "padding to the longest row without a mask. Compute one loss for each row from that row alone, with "
    "`reduction='none'`, and return their `.mean()`."
)
_SUMMED = (
    "A row's gradient changes with the size of its batch, as under a summed loss. Poisson batches vary in size, so "
    "`training_step` must return the mean of the rows' losses."
)


class Coupled(NeedsOwnPass):
    """A row's gradient seems to move with the other rows. It also seems so where a layer gets them reordered."""


def check_layers(module: nn.Module) -> None:
    """Refuse, all at once, the layers and parameters that rule out per-row clipping."""
    problems = [
        f"{name!r} rescales the embeddings that a batch looks up: remove `max_norm` and `scale_grad_by_freq`"
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm or layer.scale_grad_by_freq)
    ]
    trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    if coarse := [name for name, tensor in trainable.items() if tensor.dtype not in (torch.float32, torch.float64)]:
        problems.append(
            f"{first_few(coarse)} would round the noise away: keep trainable weights in float32, and use `bf16-mixed`"
        )
    if not trainable:
        problems.append("it has no trainable parameter: unfreeze some")
    if problems:
        more = f"\n- and {len(problems) - 10} more" if len(problems) > 10 else ""
        listed = "".join(f"\n- {problem}" for problem in problems[:10])
        raise UnlearningError(f"This model cannot be clipped row by row:{listed}{more}")


def check_rows_apart(module: nn.Module, gradients: RowGradients, loss: Loss, count: int, tolerance: float) -> None:
    """Refuse unless one pass gives each row's own gradient, by comparing those of `count` sample rows across batches.

    This finds class weights, batch statistics, mixup, contrastive terms and summed losses. It is a test on a few rows
    at the present weights, and no proof.
    """
    by_row, differ = partial(_by_row, module, gradients, loss, tolerance), partial(_differ, tolerance)
    first_differs = partial(differ, among=slice(1))
    copies = [0] * 2 * _BATCH
    drawn = by_row(copies)
    by_place = differ(drawn, [rows[:1] for rows in drawn])
    if by_place and not any(differ(drawn, by_row(copies, seed)) for seed in range(1, 4)):
        raise Coupled(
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
                raise Coupled(_COUPLED)
        single, many = by_row([0]), by_row([0] * 2 * _BATCH)
        if any(first_differs(single, by_row([0], seed)) for seed in range(1, 4)):  # random: compare typical sizes
            alone = torch.cat([row_norms(by_row([0], seed)) for seed in range(2 * _BATCH)])
            grows = bool(row_norms(many).mean() > _BATCH * alone.mean())
        else:
            grows = first_differs(many, single)
        if grows:
            raise Coupled(_SUMMED)


def check_other_batches(
    module: nn.Module, gradients: RowGradients, loss: Loss, count: int, tolerance: float, *, size: int, trials: int
) -> None:
    """After `check_rows_apart`, refuse a loss that couples rows only in some batches, or in those of the real `size`.

    The seed that `loss` gets must be the batch's number too.
    """
    by_row = partial(_by_row, module, gradients, loss, tolerance)
    mixed, copies = [row % count for row in range(_BATCH)], [0] * _BATCH
    with _without_dropout(module):
        usual = loss(mixed, 0).item()
        ways = {value: trial for trial in range(1, trials + 1) if abs((value := loss(mixed, trial).item()) - usual) > 0}
        if any(_differ(tolerance, by_row(mixed, way), by_row(copies, way), slice(1)) for way in ways.values()):
            raise UnlearningError(_COUPLED)
        # A loss near zero is mostly rounding.
        if not ways and abs(loss(mixed * -(-size // _BATCH), 0).item() - usual) > tolerance * max(abs(usual), 1e-2):
            raise UnlearningError(_COUPLED)


def check_mean_of_rows(module: nn.Module, loss: Loss, count: int, tolerance: float) -> bool:
    """Refuse a loss whose gradient is not the mean of those that its rows have alone. Say whether that could be told.

    A pass for each row keeps the bound whatever the loss, but a contrastive one, say, would no longer teach anything.
    A mean over the targets that `ignore_index` leaves passes too. It becomes the mean of the rows' own means.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def gradient(places: Sequence[int], seed: int = 0) -> tuple[Tensor, int]:
        value, means = _watched(loss, places, seed)
        module.zero_grad()
        found = zip(parameters, gradient_of(value, parameters), strict=True)
        parts = [(torch.zeros_like(parameter) if part is None else part).flatten() for parameter, part in found]
        return torch.cat(parts), means.targets

    with _without_dropout(module):
        for row in range(0, count, _BATCH):
            places = [(row + offset) % count for offset in range(_BATCH)]
            alone, targets = zip(*(gradient([place]) for place in places), strict=True)
            alone = tuple(one.nan_to_num(0.0, 0.0, 0.0) for one in alone)  # a row without targets has no mean
            slack = tolerance * max(float(one.norm()) for one in alone) + _NEGLIGIBLE
            batch, shares = gradient(places)[0], [[1 / _BATCH] * _BATCH, [n / max(sum(targets), 1) for n in targets]]
            if all((batch - sum(map(torch.mul, alone, share))).norm() > slack for share in shares):
                if any((gradient(places[:1], seed)[0] - alone[0]).norm() > slack / _BATCH for seed in range(1, 9)):
                    return False
                raise UnlearningError(_COUPLED if (batch - sum(alone)).norm() > _BATCH * slack else _SUMMED)
    return True


def _watched(loss: Loss, places: Sequence[int], seed: int) -> tuple[Tensor, Means]:
    with Means(len(places)) as means:
        value = loss(places, seed)
    if means.weighs_classes:
        raise UnlearningError(_COUPLED)
    return value, means


def _by_row(
    module: nn.Module, gradients: RowGradients, loss: Loss, tolerance: float, places: Sequence[int], seed: int = 0
) -> list[Tensor]:
    gradients.expect(len(places))
    value, means = _watched(loss, places, seed)
    if means.uneven:
        raise NeedsOwnPass("The loss is a mean over targets, and `ignore_index` leaves its rows different numbers.")
    module.zero_grad()
    gradients.expect(len(places))  # drops the backward passes that the loss itself took, as for adversarial inputs
    totals = gradient_of(value, gradients.parameters.values())
    found = [
        tensor.new_zeros(len(places), *tensor.shape) if rows is None else dense(rows)
        for tensor, rows in zip(gradients.parameters.values(), gradients.take(), strict=True)
    ]
    _check_complete(list(gradients.parameters), found, totals, tolerance)
    return [rows * len(places) for rows in found]


def _differ(tolerance: float, one: list[Tensor], other: list[Tensor], among: slice = slice(None)) -> bool:
    change = row_norms([a[among] - b[among] for a, b in zip(one, other, strict=True)]).max()
    return bool(change > tolerance * row_norms(one).nan_to_num(0.0, 0.0).max() + _NEGLIGIBLE)


def _check_complete(names: list[str], found: list[Tensor], totals: Sequence[Tensor | None], tolerance: float) -> None:
    scale = row_norms(found).sum()
    missed = [
        name
        for name, rows, total in zip(names, found, totals, strict=True)
        if total is not None and float((rows.sum(0) - total).norm()) > tolerance * float(scale)
    ]
    if missed:
        raise NeedsOwnPass(f"Opacus's per-row gradients of {first_few(missed)} do not add up to their gradient.")


@contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    """Its masks would differ between batches of other shapes. Attention and RNNs keep its rate as a plain number."""
    with ExitStack() as stack:
        for layer in module.modules():
            rates = [name for name, value in vars(layer).items() if "dropout" in name and isinstance(value, float)]
            stack.enter_context(shadowed(layer, **dict.fromkeys(["p"] if isinstance(layer, _DROPOUT) else rates, 0.0)))
        yield
