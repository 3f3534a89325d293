"""How the wrappers read a batch and a model's result."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_unlearn.errors import UnlearningError

Unpack = Callable[[Any], tuple[Any, Any]]
Output = Callable[[Any], Tensor]


def unpack_pair(batch: Any) -> tuple[Any, Any]:
    """The default `unpack`: a batch is `(inputs, targets)`."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    raise UnlearningError(
        f"Expected a batch of (inputs, targets), but got this {type(batch).__name__}. Pass `unpack=`, a function "
        "from a batch to that pair."
    )


def inputs_of(batch: Any, unpack: Unpack) -> Any:
    """The inputs of a batch for prediction, which may come without targets."""
    if unpack is unpack_pair and not (isinstance(batch, tuple | list) and len(batch) == 2):
        return batch[0] if isinstance(batch, tuple | list) else batch
    return unpack(batch)[0]


def apply_model(model: nn.Module, inputs: Any, output: Output | None) -> Tensor:
    """Call a model, with a mapping of inputs as keyword arguments, and turn its result into a tensor."""
    result = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    result = result if output is None else output(result)
    if not isinstance(result, Tensor):
        raise UnlearningError(
            f"The model returned a {type(result).__name__}, not a tensor. Pass `output=`, a function that picks the "
            "tensor, such as `operator.attrgetter('logits')`."
        )
    return result
