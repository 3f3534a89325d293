"""BatchNorm keeps rows apart only in eval mode, which a hook or `training_step` itself may be the one to set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_unlearn.errors import UnlearningError


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    """Those of every dimension, by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}


@contextmanager
def batch_statistics_refused(model: nn.Module) -> Iterator[None]:
    """Raise when one is about to use them, so that they reach neither a gradient nor a buffer."""
    with ExitStack() as stack:
        for name, layer in batch_norms(model).items():
            stack.enter_context(layer.register_forward_pre_hook(partial(_refuse, name)))
        yield


def _refuse(name: str, layer: _BatchNorm, inputs: Any) -> None:
    if layer.training or layer.running_mean is None:
        raise UnlearningError(
            f"{name!r} ({type(layer).__name__}) uses statistics of the batch, so rows cannot be clipped one by one. "
            "Replace each BatchNorm with `nn.GroupNorm(1, channels)`. If it has pretrained statistics, call its "
            "`.eval()` instead, before `fit` or in `on_train_epoch_start`."
        )
