"""The base and the start of a `MergedShards` lineage, which every shard is trained from."""

import copy
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.sharded.members import base_of, not_finite
from lightning_unlearn.store.checkpoints import load, plain, save
from lightning_unlearn.store.state import Digests, digest, named_modules, named_state, named_tensors


def copy_of(value: Any) -> Any:
    """A tensor or a piece of extra state that later training cannot reach."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


@dataclass
class Origin:
    """A model as its first `fit` found it.

    Attributes:
        state_dict: The start: all of its state but the base. A tied tensor has only its first name.
        trainable: The names in it that training is meant to change.
        base: The digest of each frozen parameter.
        in_eval: The layers that were in eval mode.
    """

    state_dict: dict[str, Any]
    trainable: list[str]
    base: dict[str, str]
    in_eval: list[str]

    @classmethod
    def of(cls, model: LightningModule, digests: Digests) -> "Origin":
        """The model in hand."""
        base, state, seen, dropped = base_of(model), dict[str, Any](), set[int](), list[str]()
        for name, value in named_state(model).items():
            if name not in base and not (isinstance(value, Tensor) and id(value) in seen):
                state[name] = copy_of(value)
                seen.add(id(value))
        tensors, state = named_tensors(model), plain(state, dropped)
        if dropped:
            raise UnlearningError(f"Cannot store {first_few(dropped)}. Keep extra state in tensors and plain data.")
        trainable = [n for n in state if isinstance(tensors.get(n), nn.Parameter) and tensors[n].requires_grad]
        in_eval = [name for name, layer in named_modules(model).items() if not layer.training]
        return cls(state, trainable, {name: digests.each[name] for name in base}, in_eval)

    @cached_property
    def key(self) -> str:
        """A digest of it all."""
        return digest([self.state_dict, self.trainable, self.base, self.in_eval])

    def changed_in(self, model: nn.Module, excused: Collection[str]) -> list[str]:
        """The names under which a model differs from the start."""
        state, names = named_state(model), self.state_dict.keys() - set(excused)
        now = plain({name: state.get(name) for name in names}, [])
        return sorted(name for name in names if digest(now.get(name)) != digest(self.state_dict[name]))

    def keep(self, run: Run) -> None:
        """Store it, unless the folder has it."""
        if _stored(run, self.key) is None:
            save(_path(run), {name: getattr(self, name) for name in self.__dataclass_fields__})


def find_origin(run: Run, digests: Digests, recorded: str | None, excused: Collection[str]) -> Origin:
    """The lineage's origin, whose key is `recorded`. The model in hand must be that, but for the `excused` names."""
    now = Origin.of(run.model, digests)
    if recorded is None:
        if not now.trainable:
            raise UnlearningError("The model has no trainable parameter. Add an adapter, or unfreeze some layers.")
        if broken := not_finite({name: now.state_dict[name] for name in now.trainable}):
            raise UnlearningError(f"The model starts with {first_few(broken)} not finite. Initialise or load it again.")
        return now
    then = now if now.key == recorded else _stored(run, recorded)
    if then is None:
        raise UnlearningError(
            f"{_path(run)} is missing or damaged, or holds another start than `fit` had. Restore it, or `fit` a model "
            "that is built and seeded as the first was, which stores it again and trains nothing anew."
        )
    if differing := sorted(set(then.trainable) ^ set(now.trainable)):
        raise _changed("set of trainable parameters", differing, "Freeze, unfreeze and tie them as they were")
    if differing := _differing(then.base, now.base):
        raise _changed("base", differing, "Load the same frozen weights, in the same precision and unmerged")
    if differing := _differing(*({n: _layout(o, n) for n in o.state_dict} for o in (then, now))):
        raise _changed("model's layout", differing, "Build it as it was")
    if differing := then.changed_in(run.model, excused):
        remedy = (
            "These weights are neither the start nor a model of this lineage. Pass one of its checkpoints as "
            f"`ckpt_path`, seed the model as before, load the `state_dict` in {_path(run)} with `strict=False`"
        )
        raise _changed("start", differing, remedy)
    return then


def _layout(origin: Origin, name: str) -> object:
    value = origin.state_dict[name]
    return (value.shape, value.dtype) if name in origin.trainable else True


def _path(run: Run) -> Path:
    return run.lineage.state / "start.pt"


def _stored(run: Run, key: str) -> Origin | None:
    with suppress(UnlearningError, KeyError):
        content = load(_path(run))
        origin = Origin(**{name: content[name] for name in Origin.__dataclass_fields__})
        return origin if origin.key == key else None
    return None


def _differing(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))


def _changed(what: str, names: list[str], remedy: str) -> UnlearningError:
    return UnlearningError(
        f"The {what} has changed since `fit`, in {first_few(names)}. {remedy}, or train a new model in another "
        "`dirpath`."
    )
