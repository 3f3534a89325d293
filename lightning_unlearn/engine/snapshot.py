"""A way back to a model as it was."""

import copy
from collections import deque
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.store.tensors import extra_state_owners, named_tensors

_SMALL = 1 << 16  # a larger plain tensor is taken for data, which training does not write to


class Attributes:
    """Every submodule's attributes, with the contents of its containers and of its small plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = [(module, dict(vars(module))) for module in model.modules()]
        self._contents: list[tuple[Any, Any]] = []
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        for value in values:
            if isinstance(value, Tensor) and value.is_leaf and value.numel() <= _SMALL:
                self._contents.append((value, value.detach().clone()))
        seen = set()
        while values:
            if isinstance(value := values.pop(), dict | list | set | deque) and id(value) not in seen:
                seen.add(id(value))
                self._contents.append((value, parts := _parts(value)))
                values += parts

    def restore(self) -> None:
        """Put them back, in the very same containers."""
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        for holder, content in self._contents:
            if isinstance(holder, Tensor):
                with torch.inference_mode(holder.is_inference()), torch.no_grad():
                    holder.data = content.clone()
            elif list(map(id, _parts(holder))) != list(map(id, content)):  # a frozen one would refuse the write
                holder.clear()
                if isinstance(holder, dict):
                    holder.update(dict(zip(content[::2], content[1::2], strict=True)))
                else:
                    (holder.update if isinstance(holder, set) else holder.extend)(content)


def _parts(container: Any) -> list[Any]:
    return [*chain.from_iterable(container.items())] if isinstance(container, dict) else list(container)


class Snapshot(Attributes):
    """The attributes, and the values, types and devices of all tensors. The `untouched` ones are not copied."""

    def __init__(self, model: nn.Module, untouched: Collection[str] = ()) -> None:
        super().__init__(model)
        skipped = set(untouched)
        distinct = {id(t): (name, t) for name, t in named_tensors(model).items() if not nn.parameter.is_lazy(t)}
        self._tensors = [
            (
                tensor,
                tensor.data,
                tensor.requires_grad,
                None if name in skipped else tensor.detach().to("cpu", copy=True),
            )
            for name, tensor in distinct.values()
        ]
        self._extra = [(owner, copy.deepcopy(owner.get_extra_state())) for owner in extra_state_owners(model).values()]

    def restore(self) -> None:
        super().restore()
        for tensor, data, requires_grad, values in self._tensors:
            if values is not None:
                data.copy_(values)
            tensor.grad = None
            tensor.data = data
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for owner, state in self._extra:
            owner.set_extra_state(state)
