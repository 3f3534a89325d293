"""What no method can work with, refused before anything is touched."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from lightning_unlearn._lightning.bases import AnyModule, defaults_of
from lightning_unlearn._lightning.callbacks import callbacks_of, unknown_state
from lightning_unlearn._lightning.host import has_comm_hook
from lightning_unlearn._namespaces import either, is_old, like
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.state import named_tensors

# What the search for stray tensors does not enter: it is reset elsewhere, or is no part of a model.
_CLOSED = (
    *(either(Trainer, Logger, LightningDataModule), Method, Metric, Optimizer, LRScheduler, DataLoader, Dataset),
    *(str, bytes, type, FunctionType, MethodType, ModuleType),
)


def refuse_mixed(trainer: Trainer, *things: object) -> None:
    """Lightning's two namespaces have classes of the same names that do not work together."""
    for thing in things:
        kind = defaults_of(thing) if isinstance(thing, either(LightningModule, LightningDataModule)) else None
        if kind and not isinstance(thing, AnyModule) and is_old(thing) != is_old(trainer):
            theirs, own = (type_.__module__.partition(".")[0] for type_ in (kind, like(trainer, Trainer)))
            raise UnlearningError(
                f"{type(thing).__name__} comes from `{theirs}`, but the Trainer from `{own}`. Import both from one."
            )


def method_of(trainer: Trainer) -> Method:
    """The Trainer's one unlearning callback."""
    methods = [callback for callback in callbacks_of(trainer) if isinstance(callback, Method)]
    if len(methods) != 1:
        found = " and ".join(method.name for method in methods) or "none"
        raise UnlearningError(
            f"A Trainer needs exactly one unlearning callback, but this one has {found}. Pass one, such as "
            "`callbacks=[NoisyFinetune(epsilon=1.0, delta=1e-5)]`."
        )
    return methods[0]


def check_strategy(trainer: Trainer) -> None:
    """Refuse what clips, steps or shards the weights on its own."""
    strategy = trainer.strategy
    name = type(strategy).__name__
    family = " ".join(base.__name__ for base in type(strategy).__mro__)
    if not isinstance(strategy, either(SingleDeviceStrategy, DDPStrategy)) or "DeepSpeed" in family or "XLA" in family:
        raise UnlearningError(
            f"{name} shards, clips or steps on its own, which no certificate here accounts for. Use one device, "
            "or `strategy='ddp'`. A model trained that way can be adopted from a consolidated checkpoint."
        )
    if has_comm_hook(trainer):
        raise UnlearningError(
            f"{name} has a communication hook, which may keep state from old gradients or step on its own. Leave out "
            "`ddp_comm_hook` and `ddp_comm_state`."
        )


def ranks_of(trainer: Trainer) -> Ranks:
    """The ranks of a Trainer whose processes are connected."""
    return Ranks(trainer.global_rank, trainer.world_size)


def check_callbacks(callbacks: list[Callback], model: LightningModule) -> None:
    """Refuse a callback that could bring back the old model, as a home-made moving average would."""
    for callback in callbacks:
        if not isinstance(callback, Method):
            for name, _ in stray_tensors(unknown_state(callback), model):
                raise UnlearningError(
                    f"The callback {type(callback).__name__} holds a tensor in `{name}`, which may carry the forgotten "
                    "rows' influence and cannot be reset. Clear it, or unlearn with a Trainer without that callback. "
                    "Lightning's WeightAveraging and StochasticWeightAveraging are reset for you."
                )


def stray_tensors(attributes: Mapping[str, Any], model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors within reach of these attributes, scalars and the model's own aside, by their attribute."""
    seen: set[int] = set()
    own: set[int] = set()
    for name, start in attributes.items():
        stack = [(start, 0)]
        while stack:
            value, depth = stack.pop()
            if id(value) in seen or value is model or isinstance(value, _CLOSED):
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                own = own or {storage_of(tensor) for tensor in named_tensors(model).values()}
                if value.numel() > 1 and storage_of(value) not in own:
                    yield name, value
            elif depth < 8:
                stack += [(part, depth + 1) for part in _parts(value)]


def storage_of(tensor: Tensor) -> int:
    """What views of one tensor have in common."""
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _parts(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return list(named_tensors(value).values())
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    return list(getattr(value, "__dict__", {}).values())
