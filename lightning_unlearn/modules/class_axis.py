"""Which dimension of a network's output holds its classes, where it has more than two."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.mechanisms.modes import evaluating

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def class_axis(network: nn.Module, run: Callable[[], Tensor]) -> int:
    """1 or -1. It is where the last layer to run leaves its features, unless the output shows that they were moved.

    >>> tagger, tokens = nn.Linear(8, 5), torch.zeros(2, 5, 8)
    >>> class_axis(tagger, lambda: tagger(tokens)), class_axis(tagger, lambda: tagger(tokens).transpose(1, 2))
    (-1, 1)
    """
    ran: list[Any] = []
    with ExitStack() as stack, torch.no_grad(), evaluating(network):
        for layer in network.modules():
            if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
                stack.enter_context(layer.register_forward_hook(lambda layer, *_: ran.append(layer)))
        with torch.compiler.set_stance("force_eager"):  # a graph from before would skip the hooks
            output = run()
    if not ran:
        return 1
    linear = isinstance(ran[-1], nn.Linear)
    width = ran[-1].out_features if linear else ran[-1].out_channels
    if len(fitting := [axis for axis in (1, -1) if output.shape[axis] == width]) == 1:
        return fitting[0]
    return -1 if linear and output.stride(-1) == 1 else 1
