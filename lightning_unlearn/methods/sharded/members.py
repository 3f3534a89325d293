"""The members that stages train: what each starts from, and what its training must not write to."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from lightning_unlearn._lightning.bases import overrides
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.sharded.inventory import CLOSED, NOTHING, Entry, entry, inventory, registered
from lightning_unlearn.methods.sharded.platforms import Platform
from lightning_unlearn.methods.sharded.stages import Stage
from lightning_unlearn.methods.sharded.user_code import Names, UserCode, is_table, names_from
from lightning_unlearn.modules.sharded import BATCH_HOOKS
from lightning_unlearn.store.state import digest, named_modules, named_tensors


@dataclass(frozen=True)
class Start:
    """All that a shard's stages are computed from, besides its rows and the recipe.

    Attributes:
        digests: By name: the seeded tensors, the plain attributes, and what the members share.
        unsteady: The names that differ between two members made under one seed.
        infinite: The tensors that are not finite by design, as an attention mask is.
    """

    digests: dict[str, str]
    unsteady: list[str]
    infinite: list[str]

    def changes(self, then: dict[str, str | None]) -> list[str]:
        """The names that differ from a stage's record, in which `None` marks one that is not compared."""
        names = then.keys() | self.digests.keys()
        # Which variables the code uses changes with any edit, or when a debugger wraps a method.
        names = {name for name in names if ":" not in name or (name in then and name in self.digests)}
        return sorted(n for n in names - {*self.unsteady} if then.get(n, "") not in (None, self.digests.get(n)))


class Members(ABC):
    """Provides the members of one run, and puts the trained ones together as the model.

    Attributes:
        name: The method's, for messages.
    """

    remedy: str  # for a stage that changes what the members share

    def __init__(self, name: str, run: Run, shards: int, seed: int) -> None:
        self.name, self.run, self.shards, self.seed = name, run, shards, seed
        self._starts: dict[int, Start] = {}
        self._data: Any = getattr(run.trainer, "datamodule", None)
        self._hooks = [hook for hook in BATCH_HOOKS if overrides(hook, self._data)]
        self._outside_names = names_from(type(self._data), *self._hooks)

    @abstractmethod
    def lend(self, shard: int) -> AbstractContextManager[LightningModule]:
        """A shard's member before any stage. Nothing of it outlasts the context."""

    @abstractmethod
    def describe(self, member: LightningModule) -> dict[str, str]:
        """Digests of what a member is made of, once a Trainer has set it up. It may refuse the member."""

    @abstractmethod
    def trained_state(self, shard: int, member: LightningModule) -> dict[str, Any]:
        """What a stage stores of a member."""

    @abstractmethod
    def renew(self) -> None:
        """Note what each shard starts from, before any stage is looked at."""

    @abstractmethod
    def on_device(self) -> AbstractContextManager[None]:
        """Keep what the members share on this rank's device."""

    @abstractmethod
    def combine(self, lasts: dict[int, Stage], holders: dict[int, int]) -> None:
        """Make the model from each shard's last stage, on every rank. `holders` has the rank that looked at each."""

    def settled(self, lasts: dict[int, Stage]) -> dict[int, list[Platform]]:
        """The shards whose files a request need not open, with where their stages ran."""
        return {}

    def unsettle(self) -> None:  # noqa: B027 - an ensemble keeps nothing beside its stages
        """Stored stages have turned out to be unsound, so nothing that was made from them may be used."""

    def take(self, shard: int, weights: dict[str, Any]) -> None:  # noqa: B027 - `combine` may read the files
        """On a shard's holder: these are the weights at the end of its chain, or none if it has no rows."""

    def unused(self) -> list[Path]:
        """The files beside the stages that the model no longer rests on."""
        return []

    def batch(self, batch: Any) -> Any:
        """What a member takes as a training batch."""
        return batch

    def callbacks(self) -> list[Callback]:
        """Those that a stage needs besides the member's own."""
        return []

    def generators(self, member: LightningModule, callbacks: Sequence[Callback] = ()) -> list[Any]:
        """The generators of their own that a member and its callbacks could draw from."""
        return self._code(member, *callbacks).generators()

    def holds_generators(self) -> bool:
        """Whether a member has any."""
        return bool(self.generators(self._witness))

    def start(self, shard: int) -> Start:
        """What a shard starts from."""
        return self._starts[shard]

    @contextmanager
    def watched(self, shard: int) -> Iterator[tuple[LightningModule, dict[str, bool]]]:
        """Lend a member, and refuse a stage that learns outside that member's own state.

        The dict then names the shared counters and logs that the stage wrote to, and whether any code reads each.
        """
        shared, checksums = self._surroundings(self._witness), self._checksums
        written: dict[str, bool] = {}
        with self.lend(shard) as member:
            own = inventory(member)
            yield member, written
            now = checksums_of(self._public(member))
            read, lost = (self._code(member).names | self._outside_names).read, _unpredictable(member, own)
        leaks = []
        for name, before, after in _differences(shared, self._surroundings(self._witness)):
            written[name] = name.replace(":", ".").rpartition(".")[2] in read
            learnt = (before.arrays, before.reals) != (after.arrays, after.reals)
            if learnt and (written[name] or (after.arrays and ":" not in name)):
                leaks.append(name)
        if changed := [name for name in now if now[name] != checksums[name]]:
            raise _leak(changed, f"Load that network again, since it has now seen rows. {self.remedy}")
        if leaks:
            raise _leak(leaks, "Give each member its own, as a buffer that its constructor makes.")
        if lost:
            raise UnlearningError(
                f"Training wrote to {first_few(lost)}, which `forward` reads. A plain attribute reaches neither the "
                "next stage, the model nor a checkpoint. Make it a buffer, with `register_buffer`."
            )

    @property
    @abstractmethod
    def _witness(self) -> LightningModule:
        """A member that training leaves as it is, so that whatever changes in it is shared."""

    @abstractmethod
    def _public(self, member: LightningModule) -> dict[str, Any]:
        """The state that all members use, and no stage may change."""

    @cached_property
    def _checksums(self) -> dict[str, str]:
        return checksums_of(self._public(self._witness))

    def _layers(self, member: LightningModule) -> str:
        layers = [(name, type(layer).__name__, layer.training) for name, layer in named_modules(member).items()]
        return digest([layers, [name for name, tensor in named_tensors(member).items() if tensor.requires_grad]])[:16]

    def _settings(self, member: LightningModule, surroundings: dict[str, Entry]) -> dict[str, str]:
        found = {}
        for name, held in surroundings.items():
            if ":" not in name:
                found[f"{name}="] = held.digest
            elif held.measures:  # a variable's switches and counters belong to the script around the training
                found[f"{name}="] = Entry(held.arrays, held.reals, {}).digest
        code = self._code(member)
        for name, value in code.variables.items():
            if is_table(value) and name.partition(":")[2] in code.names.read:
                found[f"{name}="] = entry(name, value, set()).digest
        return found | {name: digest(figures)[:16] for name, figures in code.figures.items()}

    def _surroundings(self, member: LightningModule) -> dict[str, Entry]:
        """What a stage can read besides its batches and the registered tensors."""
        code, own = self._code(member), registered(member) | registered(self.run.model)
        values = code.constants | code.variables | self._hooked() | self._helpers()
        return inventory(member) | {name: entry(name, value, own) for name, value in values.items()}

    def _helpers(self) -> dict[str, Any]:
        """The functions outside a member that its batches pass through, but for a DataModule's."""
        return {}

    def _hooked(self) -> dict[str, Any]:
        """A DataModule's batch hooks, and what they read of it."""
        names = {*self._hooks, *names_from(type(self._data), *self._hooks).read} - {"trainer"}
        found = {name: inspect.getattr_static(self._data, name, None) for name in sorted(names)}
        if "hparams" in names:
            found["hparams"] = {name: value for name, value in self._data.hparams.items() if name in names}
        return {f"datamodule.{name}": value for name, value in found.items() if value is not None}

    def _code(self, *holders: Any) -> UserCode:
        return UserCode([*holders, *self._helpers().values(), *self._hooked().values()], CLOSED)


def base_of(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters."""
    tensors = named_tensors(model).items()
    return {name: tensor for name, tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.requires_grad}


def not_finite(state: dict[str, Any]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor) and not value.is_sparse}
    return [name for name, tensor in tensors.items() if tensor.is_floating_point() and not tensor.isfinite().all()]


def _differences(then: dict[str, Entry], now: dict[str, Entry]) -> Iterator[tuple[str, Entry, Entry]]:
    for name in sorted(then.keys() | now.keys()):
        if then.get(name, NOTHING) != now.get(name, NOTHING):
            yield name, then.get(name, NOTHING), now.get(name, NOTHING)


def _unpredictable(member: LightningModule, own: dict[str, Entry]) -> list[str]:
    """A stage hands on registered state alone, so `forward` must need no other array that training wrote."""
    names, lost = Names(), []
    for kind in {type(layer) for layer in member.modules()}:
        names |= names_from(kind, "forward")
    for full, before, after in _differences(own, inventory(member)):
        name = full.rpartition(".")[2]
        scratch = name in names.stored and not before.arrays  # `forward` makes it for itself
        then = [before.arrays.get(path, (kind, "")) for path, (kind, _) in after.arrays.items()]
        learnt = any(old[0] == new[0] and old != new for old, new in zip(then, after.arrays.values(), strict=True))
        if learnt and name in names.read and not scratch:
            lost.append(full)
    return lost


def checksums_of(state: dict[str, Any]) -> dict[str, str]:
    """Several times quicker than digests. Every stage ends with those of a network far larger than its own."""

    def checksum(value: Any) -> str:
        if not isinstance(value, Tensor) or value.is_sparse or not value.numel():
            return digest(value)
        return xxh3_128_hexdigest(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)

    found = {key: checksum(value) for key, value in {id(value): value for value in state.values()}.items()}
    return {name: found[id(value)] for name, value in state.items()}


def _leak(names: list[str], remedy: str) -> UnlearningError:
    return UnlearningError(
        f"Training changed {first_few(names)}, which the members share, so one shard's rows would reach the others. "
        + remedy
    )
