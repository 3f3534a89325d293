"""What `on_fit_start` and `on_train_start` do to a module in the user's Trainer.

Each stage runs the module's own again, and a request runs them nowhere else. So no stage may find their work done.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.mechanisms.generators import is_users_module
from lightning_unlearn.store.attributes import Kept, write_attributes
from lightning_unlearn.store.state import Bindings, named_modules, named_tensors

_OF_LAYERS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_TENSORS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# From all fits in this process: the keys of the hooks that they added, and the attributes' values from before.
_DONE: WeakKeyDictionary[nn.Module, tuple[set[int], dict[str, Kept]]] = WeakKeyDictionary()


class Prelude:
    """Begins before those hooks run, and ends before the first stage."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._watch, self._keys = model, Watch(model), _keys(model)

    def end(self) -> None:
        """Note what has been done."""
        keys, values = _DONE.get(self._model, (set(), {}))
        _DONE[self._model] = keys | (_keys(self._model) - self._keys), self._watch.changes() | values


@contextmanager
def before_preludes(model: nn.Module) -> Iterator[None]:
    """Undo them for a while. Whatever else is done to the model's attributes and hooks ends with the context."""
    keys, values = _DONE.get(model, (set(), {}))
    bindings, watch = Bindings(model), Watch(model)
    hooks = {id(table): dict(table) for _, table in _tables(model)}
    try:
        write_attributes(model, values)
        for _, table in _tables(model):
            for key in keys & table.keys():
                del table[key]
        yield
    finally:
        bindings.restore()
        watch.undo()
        for _, table in _tables(model):
            table.clear()
            table.update(hooks.get(id(table), {}))


def users_hooks(model: nn.Module) -> list[tuple[str, str]]:
    """The place and the name of each torch hook that no library has put there."""
    found = [(place, _function(hook)) for place, table in _tables(model) for hook in table.values()]
    return [(place, hook.__name__) for place, hook in found if is_users_module(hook.__module__)]


def _function(hook: Any) -> Any:
    hook = hook.func if isinstance(hook, partial) else hook
    return hook if hasattr(hook, "__name__") and hasattr(hook, "__module__") else type(hook)


def _keys(model: nn.Module) -> set[int]:
    return {key for _, table in _tables(model) for key in table}


def _tables(model: nn.Module) -> Iterator[tuple[str, dict[int, Any]]]:
    for owners, kinds in ((named_modules(model), _OF_LAYERS), (named_tensors(model), _OF_TENSORS)):
        for name, owner in owners.items():
            tables = {f"{name}.{kind}": getattr(owner, kind) for kind in kinds}
            yield from ((place, table) for place, table in tables.items() if table is not None)
