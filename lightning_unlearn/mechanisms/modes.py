"""A pass that leaves a network as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each layer gets its own mode back."""
    with ExitStack() as stack:
        for layer in network.modules():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
        yield
