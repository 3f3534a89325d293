"""What a cross-entropy's mean divides by. If that depends on the rows, each of them scales the others' gradients."""

from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NEAR_LOSS = 32  # nodes of the autograd graph
_MEAN = 1  # torch's number for that reduction


class Means(TorchFunctionMode):
    """Watches those of a batch of that many rows.

    Attributes:
        targets: How many they count.
        uneven: Whether `ignore_index` leaves out more of one row's targets than of another's.
        weighs_classes: Whether one divides by class weights. Comparing a few rows would miss that of a rare class.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.targets = rows, 0
        self.uneven = self.weighs_classes = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        averages = function in (functional.cross_entropy, functional.nll_loss) and kwargs.get("reduction") == "mean"
        if averages and not args[1].is_floating_point():
            weight, ignored = kwargs.get("weight"), args[1] == kwargs["ignore_index"]
            self.weighs_classes |= weight is not None and bool(weight.min() != weight.max())
            self.uneven |= _uneven(ignored, self._rows)
            self.targets += int((~ignored).sum())
        return function(*args, **kwargs)


def is_uneven(loss: Tensor, rows: int) -> bool:
    """`Means.uneven` of a real batch, whose rare ignored targets a sample would miss. This slows no other operation."""
    nodes: list[Any] = [loss.grad_fn]
    for node in islice(filter(None, nodes), _NEAR_LOSS):
        if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN:
            index = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # it comes unsigned
            if _uneven(node._saved_target == index, rows):
                return True
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _uneven(ignored: Tensor, rows: int) -> bool:
    if ignored.numel() % rows:
        return bool(ignored.any())
    by_row = ignored.reshape(rows, -1)
    return bool((by_row != by_row[:1]).any())
