"""A model's state: read and written by name, digested, scrubbed, and kept for a way back."""

import copy
import hashlib
import json
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from xxhash import xxh3_128_intdigest

EXTRA_STATE = "_extra_state"
_SMALL = 1 << 16  # a larger plain tensor is taken for data, which training does not write to
_MOST_RECALLED = 1 << 14
_RECALLED: dict[tuple[torch.dtype, torch.Size, int], str] = {}


def plain_name(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod") if "_orig_mod" in name else name


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every submodule, by its plain name."""
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, saved or not. A tied one appears under each of its names."""
    pairs = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return {plain_name(name): tensor for name, tensor in pairs}


def extra_state_owners(model: nn.Module) -> dict[str, nn.Module]:
    """The submodules that define `get_extra_state`, by the name of that state."""
    return {
        f"{name}.{EXTRA_STATE}".lstrip("."): module
        for name, module in named_modules(model).items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def named_state(model: nn.Module) -> dict[str, Any]:
    """Every parameter, buffer and piece of extra state."""
    return named_tensors(model) | {name: owner.get_extra_state() for name, owner in extra_state_owners(model).items()}


@torch.no_grad()
def write_state(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Set the entries of `named_state` that `values` names."""
    tensors, owners = named_tensors(model), extra_state_owners(model)
    for name, value in values.items():
        if name in owners:
            owners[name].set_extra_state(value)
        elif tensors[name].shape == value.shape:
            tensors[name].copy_(value)
        else:  # a buffer that grows with training
            tensors[name].data = value.to(tensors[name], copy=True)


def derived_weights(module: nn.Module) -> dict[str, Any]:
    """The attributes that weight norm, spectral norm or pruning rebuild before each forward pass, with their hooks."""
    hooks = [hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.utils.")]
    return {getattr(hook, "_tensor_name", None) or getattr(hook, "name", ""): hook for hook in hooks}


def scrub_model(model: nn.Module) -> None:
    """Drop gradients, running metrics and stale derived weights. Metrics may be buffers, so do it before a digest."""
    model.zero_grad(set_to_none=True)
    for module in model.modules():
        if isinstance(module, Metric):
            module.reset()
        for hook in derived_weights(module).values():  # these are still what the last forward pass made them
            training, module.training = module.training, False  # or spectral norm would iterate
            with torch.no_grad():
                hook(module, None)
            module.training = training


def digest(value: Any) -> str:
    """The SHA-256 of a tensor's type, shape and values, whatever its device and layout; or of plain data."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())  # which also takes negative strides
    if not isinstance(value, Tensor):
        text = json.dumps(value, default=lambda v: digest(v) if isinstance(v, Tensor | np.ndarray) else repr(v))
        return hashlib.sha256(text.encode()).hexdigest()
    if nn.parameter.is_lazy(value):
        return "lazy"
    hasher = hashlib.sha256(f"{value.dtype}{tuple(value.shape)}".encode())
    if value.numel():
        hasher.update(_bytes_of(value))
    return hasher.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def _recalled(value: Any) -> str:
    """`digest`, but a large tensor that this process has hashed before is known by a checksum, ten times as fast."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.numel() <= _SMALL:
        return digest(value)
    value = value.cpu()
    key = (value.dtype, value.shape, xxh3_128_intdigest(_bytes_of(value)))
    if (text := _RECALLED.get(key)) is None:
        if len(_RECALLED) > _MOST_RECALLED:
            _RECALLED.clear()
        text = _RECALLED[key] = digest(value)
    return text


def digest_each(values: Mapping[str, Any], hashed: Callable[[Any], str] = digest) -> dict[str, str]:
    """The digest of each value, by its plain name."""
    names = map(plain_name, values)
    if sum(v.numel() for v in values.values() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)) < 1 << 20:
        return dict(zip(names, map(hashed, values.values()), strict=True))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # hashlib lets go of the interpreter's lock
        return dict(zip(names, pool.map(hashed, values.values()), strict=True))


def combine(digests: Mapping[str, str]) -> str:
    """One digest of many named ones."""
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Digests:
    """The digests of a model's entries. `saved` names those in its state dict."""

    each: dict[str, str]
    saved: frozenset[str]

    @classmethod
    def of(cls, model: nn.Module, known: Mapping[str, str] | None = None, *, trusted: bool = True) -> "Digests":
        """Hash a model, except for the entries whose digests are `known`.

        A checksum catches any accident but not a forgery, so a model that is not `trusted` is hashed in full.
        """
        saved = {plain_name(name): value for name, value in model.state_dict().items()}
        values = named_tensors(model) | saved
        kept = {name: text for name, text in (known or {}).items() if name in values}
        rest = {name: value for name, value in values.items() if name not in kept}
        return cls(kept | digest_each(rest, _recalled if trusted else digest), frozenset(saved))

    @property
    def model(self) -> str:
        """Of everything: what a certificate states."""
        return combine(self.each)

    @property
    def weights(self) -> str:
        """Of the state dict: what survives a checkpoint, and so identifies a model in a new process."""
        return combine({name: self.each[name] for name in self.saved})


class Bindings:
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
            if isinstance(value := values.pop(), (dict, list, set, deque)) and id(value) not in seen:
                seen.add(id(value))
                self._contents.append((value, parts := _parts(value) if value else []))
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
            elif (content or holder) and list(map(id, _parts(holder))) != list(map(id, content)):
                holder.clear()  # only if it differs, since a frozen one would refuse
                if isinstance(holder, dict):
                    holder.update(dict(zip(content[::2], content[1::2], strict=True)))
                else:
                    (holder.update if isinstance(holder, set) else holder.extend)(content)


def _parts(container: Any) -> list[Any]:
    return [*chain.from_iterable(container.items())] if isinstance(container, dict) else list(container)


class Snapshot(Bindings):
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
