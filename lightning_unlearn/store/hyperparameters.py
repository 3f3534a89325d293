"""Hyperparameters that are objects, such as a module. Only a load with `weights_only=False` unpickles them."""

import io
import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor, TypedStorage, UntypedStorage, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn._namespaces import either
from lightning_unlearn.store.checkpoints import plain
from lightning_unlearn.store.loading import Call, may_unpickle
from lightning_unlearn.store.state import digest_each, named_modules, named_tensors, plain_name

_OF_TRAINING = (Dataset, DataLoader, either(LightningDataModule, Trainer), Optimizer)
_CONTAINERS = (
    Mapping,
    Sequence,
    nn.Module,
    type,
    TypedStorage,
    UntypedStorage,
)  # tensors are judged, not storages


class Objects:
    """Pickles a model's hyperparameters without its tensors, which the checkpoint has once, and without other weights.

    Args:
        stored: The model's tensors that the checkpoint holds, by name.
        versions: Digests that they have had. A copy of a submodule at one of these is stored as that submodule.
    """

    def __init__(self, model: nn.Module, stored: Mapping[str, Tensor], versions: Iterable[Mapping[str, str]]) -> None:
        self.modules, self.versions = named_modules(model), list(versions)
        self.names = {id(tensor): name for name, tensor in stored.items()}
        self.pickles: dict[str, bytes] = {}

    def take(self, hyperparameters: Mapping[str, Any]) -> list[str]:
        """Pickle those that are no plain data, and name them. Any that may hold rows or other weights is left."""
        for name, value in hyperparameters.items():
            dropped: list[str] = []
            plain({name: value}, dropped)
            if dropped:
                with suppress(Exception):  # a pickler can raise anything
                    _Pickler(file := io.BytesIO(), self).dump(value)
                    self.pickles[name] = file.getvalue()
        return list(self.pickles)

    def beside(self, values: dict[str, Any], state: Any, buffers: Any) -> Any:
        """What to save in place of the plain `values`, in a checkpoint with this state dict and these buffers."""
        return Call(with_objects, (values, self.pickles, state, buffers)) if self.pickles else values

    def original_of(self, copy: nn.Module) -> nn.Module:
        """The submodule that was made as a copy of this one."""
        texts = digest_each(named_tensors(copy))
        for prefix, module in self.modules.items():
            named = {f"{prefix}.{name}".lstrip("."): text for name, text in texts.items()}
            if type(module) is type(copy) and any(named.items() <= known.items() for known in self.versions):
                return module
        raise pickle.PicklingError("It has weights that are not the model's.")


def with_objects(values: dict[str, Any], pickles: dict[str, bytes], *tensors: dict[str, Any]) -> dict[str, Any]:
    """Undo `Objects.beside` during `torch.load`."""
    if may_unpickle():
        state = {plain_name(name): value for part in tensors for name, value in part.items()}
        made: dict[str, Tensor] = {}
        for name, content in pickles.items():
            try:
                values[name] = _Unpickler(content, state, made).load()
            except Exception as error:  # the caller may pass it instead
                warnings.warn(f"The hyperparameter {name!r} cannot be loaded: {error!r}.", stacklevel=1)
    return values


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, objects: Objects) -> None:
        super().__init__(file)
        self.objects, self.own = objects, set(map(id, objects.modules.values()))
        self.constants: set[int] = set()  # of the modules met so far, such as a loss's class weights

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self.objects.names and type(value) in (Tensor, nn.Parameter):
            return self.objects.names[id(value)], isinstance(value, nn.Parameter), value.requires_grad
        indexed = hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")  # an array, or a table
        harmless = isinstance(value, _CONTAINERS) or id(value) in self.constants
        if isinstance(value, (nn.Parameter, *_OF_TRAINING)) or (indexed and not harmless):
            raise pickle.PicklingError("It may hold rows, or weights that saw them.")
        return None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return NotImplemented
        weights = [id(tensor) in self.objects.names for tensor in value.parameters()]
        if weights and not any(weights) and id(value) not in self.own:
            value = self.objects.original_of(value)
        self.constants |= {id(t) for t in (*value.buffers(), *vars(value).values()) if isinstance(t, Tensor)}
        return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, state: Mapping[str, Any], made: dict[str, Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self.state, self.made = state, made

    def persistent_load(self, key: Any) -> Tensor:
        name, is_parameter, requires_grad = key
        if name not in self.made:  # a copy, since the module's constructor may initialise it anew
            tensor = self.state[name].clone()
            self.made[name] = nn.Parameter(tensor, requires_grad) if is_parameter else tensor
        return self.made[name]
