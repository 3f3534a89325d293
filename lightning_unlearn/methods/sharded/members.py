"""Seeded members: what each starts from, and what its training must not write to."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_unlearn._lightning import host
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.generators import reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, seeded
from lightning_unlearn.methods.sharded.inventory import CLOSED, NOTHING, Entry, attributes, entry, inventory, registered
from lightning_unlearn.methods.sharded.user_code import Names, UserCode, names_from
from lightning_unlearn.modules.sharded import BATCH_HOOKS, ShardedModule
from lightning_unlearn.store.state import combine, digest, digest_each, named_modules, named_state, named_tensors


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


class Members:
    """Makes the members of one run."""

    def __init__(self, run: Run, model: ShardedModule, seed: int) -> None:
        self._run, self._model, self._seed = run, model, seed
        self._starts: dict[int, Start] = {}
        self._factory = UserCode([model.factory], CLOSED)
        self._factory_generators = self._factory.generators()
        self._data: Any = getattr(run.trainer, "datamodule", None)
        self._hooks = [hook for hook in BATCH_HOOKS if is_overridden(hook, self._data)]
        self._hook_names = names_from(type(self._data), *self._hooks)

    def new(self, shard: int) -> LightningModule:
        """A shard's member before any stage."""
        seed = derive_seed(self._seed, "member", shard)
        with seeded(seed, self._run.device), reseeded(self._factory_generators, seed):
            return self._model.new_member()

    def generators(self, member: LightningModule, callbacks: Sequence[Callback] = ()) -> list[Any]:
        """The generators of their own that a member and its callbacks could draw from."""
        return self._code(member, *callbacks).generators()

    def holds_generators(self) -> bool:
        """Whether the factory or a member has any."""
        return bool(self._factory_generators or self.generators(self._witness))

    def start(self, shard: int) -> Start:
        """What a shard starts from."""
        if shard not in self._starts:
            self._starts[shard] = self._start(self.new(shard))
        return self._starts[shard]

    def renew(self) -> None:
        """Give the ensemble's members the plain attributes and the shared buffers that the factory gives now."""
        for shard, old in enumerate(self._model.members):
            new = self.new(shard)
            self._renew_shared(old, new)
            self._run.supplied.update(f"members.{shard}.{name}" for name in self._renew_attributes(old, new))
            self._starts[shard] = self._start(new)

    @contextmanager
    def watching(self, member: LightningModule) -> Iterator[dict[str, bool]]:
        """Refuse a stage that learns outside the member's own state.

        What it yields then names the shared counters and logs that the stage wrote to, and whether any code reads each.
        """
        shared, own = self._surroundings(self._witness), inventory(member)
        written: dict[str, bool] = {}
        yield written
        read, leaks = (self._code(member).names | self._factory.names | self._hook_names).read, []
        for name, before, after in _differences(shared, self._surroundings(self._witness)):
            written[name] = name.replace(":", ".").rpartition(".")[2] in read
            learnt = (before.arrays, before.reals) != (after.arrays, after.reals)
            if learnt and (written[name] or (after.arrays and ":" not in name)):
                leaks.append(name)
        if leaks:
            raise UnlearningError(
                f"Training changed {first_few(leaks)}, which the members share, so one shard's rows would reach the "
                "others. Give each member its own, as a buffer that its constructor makes."
            )
        _check_predictable(member, own)

    @cached_property
    def _witness(self) -> LightningModule:
        """A member that is never trained, so that whatever changes in it is shared."""
        return self.new(0)

    @cached_property
    def _unsteady(self) -> list[str]:
        first, second = self._digests(self._witness), self._digests(self.new(0))
        return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))

    @cached_property
    def _public(self) -> dict[str, str]:
        state = named_state(self._model)
        names = [name for name in self._model.fixed_names() if name.startswith(("backbone.", "members.0."))]
        return {"backbone": combine(digest_each({name: state[name] for name in names}))[:16]}

    def _start(self, member: LightningModule) -> Start:
        return Start(self._digests(member) | self._public, self._unsteady, not_finite(self._model.own_state(member)))

    def _digests(self, member: LightningModule) -> dict[str, str]:
        fixed = self._model.shared_parameters()
        tensors = digest_each({name: value for name, value in named_state(member).items() if name not in fixed})
        layers = [(name, type(layer).__name__, layer.training) for name, layer in named_modules(member).items()]
        trainable = [name for name, tensor in named_tensors(member).items() if tensor.requires_grad]
        found = {name: text[:16] for name, text in tensors.items()} | {"layers": digest([layers, trainable])[:16]}
        for name, held in self._surroundings(member).items():
            if ":" not in name:
                found[f"{name}="] = held.digest
            elif held.measures:  # a variable's switches and counters belong to the script around the training
                found[f"{name}="] = Entry(held.arrays, held.reals, {}).digest
        return found

    def _surroundings(self, member: LightningModule) -> dict[str, Entry]:
        """What a stage can read besides its batches and the registered tensors."""
        model, code, found = self._model, self._code(member), inventory(member)
        own = registered(member) | registered(model)
        values = code.constants | code.variables | self._hooked()
        if model.backbone is not None:
            found |= {f"backbone.{name}": held for name, held in inventory(model.backbone).items()}
            values |= {"ShardedModule.unpack": model.unpack, "ShardedModule.output": model.output}
        return found | {name: entry(name, value, own) for name, value in values.items()}

    def _hooked(self) -> dict[str, Any]:
        """A DataModule's batch hooks, and what they read of it."""
        names = {*self._hooks, *self._hook_names.read} - {"trainer"}
        found = {name: inspect.getattr_static(self._data, name, None) for name in sorted(names)}
        if "hparams" in names:
            found["hparams"] = {name: value for name, value in self._data.hparams.items() if name in names}
        return {f"datamodule.{name}": value for name, value in found.items() if value is not None}

    def _code(self, *holders: Any) -> UserCode:
        model = self._model
        shared = () if model.backbone is None else (model.backbone, model.unpack, model.output)
        return UserCode([*holders, *shared, *self._hooked().values()], CLOSED)

    @torch.no_grad()
    def _renew_shared(self, old: nn.Module, new: nn.Module) -> None:
        then, now = named_tensors(old), named_tensors(new)
        for name in self._model.shared:
            if then[name] is now[name] or digest(then[name]) == digest(now[name].to(then[name].dtype)):
                continue
            if name in self._model.shared_parameters() or then[name].shape != now[name].shape:
                raise _rebuild(f"another frozen {name!r}")
            self._check_in_reach(name)
            then[name].data = now[name].to(then[name], copy=True)

    def _renew_attributes(self, old: nn.Module, new: nn.Module) -> Iterator[str]:
        """It yields the name of each that it has changed."""
        layers, kinds = named_modules(old), {name: type(layer).__name__ for name, layer in named_modules(new).items()}
        if kinds != {name: type(layer).__name__ for name, layer in layers.items()}:
            raise _rebuild("other layers")
        then, now = inventory(old), inventory(new)
        for full, layer, name in attributes(old):
            if full not in now and then[full].arrays and name in self._code(new).names.stored:
                del vars(layer)[name]  # its own code left it there, during validation or a fit without SISA
                yield full
        for full, layer, name in attributes(new):
            if then.get(full) != now[full]:
                if now[full].measures and f"{full}=" not in self._unsteady:
                    self._check_in_reach(full)
                vars(layers[full.rpartition(".")[0]])[name] = vars(layer)[name]
                yield full

    def _check_in_reach(self, name: str) -> None:
        if host.spawns(self._run.trainer):
            raise UnlearningError(
                f"The factory gives another {name!r} than the ensemble's members hold, and `ddp_spawn` and `ddp_fork` "
                "cannot hand that back to the caller. Register it as a buffer of each member's own, or use `ddp`."
            )


def not_finite(state: dict[str, Any]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor) and not value.is_sparse}
    return [name for name, tensor in tensors.items() if tensor.is_floating_point() and not tensor.isfinite().all()]


def _differences(then: dict[str, Entry], now: dict[str, Entry]) -> Iterator[tuple[str, Entry, Entry]]:
    for name in sorted(then.keys() | now.keys()):
        if then.get(name, NOTHING) != now.get(name, NOTHING):
            yield name, then.get(name, NOTHING), now.get(name, NOTHING)


def _check_predictable(member: LightningModule, own: dict[str, Entry]) -> None:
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
    if lost:
        raise UnlearningError(
            f"Training wrote to {first_few(lost)}, which `forward` reads. A plain attribute reaches neither the next "
            "stage, the ensemble nor a checkpoint. Make it a buffer, with `register_buffer`."
        )


def _rebuild(what: str) -> UnlearningError:
    return UnlearningError(
        f"The factory makes members with {what} than the ensemble has. Build the ShardedModule again, and pass that."
    )
