"""Watching a backbone run: hooks that last for one call, and the tree of its modules' calls."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_unlearn.modules.layer_features.layouts import ROWS, Layout, LayoutReader
from lightning_unlearn.modules.layer_features.masks import mask_of

Hooks = Mapping[nn.Module, Callable[..., Any]]

_REGISTERING = threading.Lock()  # torch numbers its hooks from an unguarded counter


@contextmanager
def watching(before: Hooks, after: Hooks) -> Iterator[None]:
    """Hook modules for this thread alone. `before` gets a call's args and kwargs, and `after` its result."""
    thread = threading.get_ident()

    def enter(module: nn.Module, args: Any, kwargs: Any = None) -> Any:  # no kwargs while another thread removes it
        return before[module](args, kwargs) if threading.get_ident() == thread else None

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == thread:
            after[module](result)

    with ExitStack() as stack:
        with _REGISTERING:
            for module in before:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            for module in after:
                stack.enter_context(module.register_forward_hook(leave))
        yield


@dataclass(eq=False)
class Call:
    """One run of a submodule, with those that it made in turn.

    Attributes:
        turn: Which of the module's runs this is, from 1.
        masked: The length of the attention mask among its arguments, if there is one.
        start, end: Its place among the starts and ends of all calls.
    """

    name: str
    module: nn.Module
    turn: int
    masked: int | None
    start: int
    end: int = 0
    layout: Layout | None = None
    children: list["Call"] = field(default_factory=list)

    def walk(self) -> Iterator["Call"]:
        """Itself and all calls within it, in the order in which they start."""
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def depth(self) -> int:
        """How many of those have a matrix or a filter."""
        own = any(parameter.ndim > 1 for parameter in self.module.parameters(recurse=False))
        return (own and not isinstance(self.module, nn.Embedding)) + sum(child.depth for child in self.children)


def stand_in(example: Any, device: torch.device | None) -> Any:
    """`ROWS` rows of ones with the example's shapes and types. A one is a valid pixel, token and mask entry."""
    text = isinstance(example, Mapping) and "input_ids" in example

    def fill(tensor: Tensor) -> Tensor:
        shape = (ROWS + 1,) if text and tensor.shape[1:] == (ROWS,) else tensor.shape[1:]  # or it passes for the rows
        return torch.ones((ROWS, *shape) if tensor.ndim else (), dtype=tensor.dtype, device=device)

    filled = apply_to_collection(dict(example) if isinstance(example, Mapping) else example, Tensor, fill)
    if isinstance(filled, dict):  # but RoBERTa has one type of token, and in torch's mask a one is padding
        for name in filled.keys() & {"token_type_ids", "src_key_padding_mask"}:
            filled[name] = apply_to_collection(filled[name], Tensor, torch.zeros_like)
    return filled


def trace(backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Run the backbone once on a `stand_in`, and return its call."""
    images = [value.shape[2:] for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.ndim == 4]
    reader, turns, clock = LayoutReader(images), Counter[str](), 0
    names = {module: name for name, module in backbone.named_modules()}
    stack = [Call("", backbone, 0, None, 0)]

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal clock
        clock += 1
        turns[names[module]] += 1
        mask = mask_of(module, args, kwargs)
        call = Call(names[module], module, turns[names[module]], None if mask is None else mask.shape[1], clock)
        stack[-1].children.append(call)
        stack.append(call)

    def leave(result: Any) -> None:
        call = stack.pop()
        call.layout, call.end = reader.read(call.module, result), clock

    with torch.no_grad(), watching({m: partial(enter, m) for m in names}, dict.fromkeys(names, leave)):
        backbone(*args, **kwargs)
    return stack[0].children[0]
