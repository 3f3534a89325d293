"""The entries of trainable parameters that training never moves, and that noise must not move either."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn


def constant_entries(model: nn.Module) -> dict[nn.Parameter, int]:
    """For each trainable parameter with entries that no gradient reaches, their index: `parameter[index]`.

    These are the padding rows of embeddings, unless the weight is tied to a layer that does train that row. A module
    can still write to such a row, or use the weight outside its layer. So whoever spares these entries the noise must
    also hold them at values that never saw the data.
    """
    found: dict[nn.Parameter, set[int | None]] = {}
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            index = layer.padding_idx if isinstance(layer, nn.Embedding | nn.EmbeddingBag) else None
            if parameter.requires_grad:
                found.setdefault(parameter, set()).add(index if name == "weight" else None)
    return {parameter: index for parameter, (index, *others) in found.items() if index is not None and not others}


@contextmanager
def held_still(entries: Mapping[nn.Parameter, int]) -> Iterator[None]:
    """Give these entries their present values back at the end."""
    values: list[Tensor] = [parameter.detach()[index].clone() for parameter, index in entries.items()]
    try:
        yield
    finally:
        for (parameter, index), value in zip(entries.items(), values, strict=True):
            parameter.detach()[index] = value
