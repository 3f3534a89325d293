"""SISA's members, which a `ShardedModule`'s factory makes under a seed, and which it keeps side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_unlearn._lightning import host
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.generators import reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, seeded
from lightning_unlearn.methods.sharded.batches import Reader, read_through
from lightning_unlearn.methods.sharded.inventory import CLOSED, Entry, attributes, inventory
from lightning_unlearn.methods.sharded.members import Members, Start, base_of, not_finite
from lightning_unlearn.methods.sharded.stages import Stage
from lightning_unlearn.methods.sharded.user_code import UserCode
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.store.state import (
    combine,
    digest,
    digest_each,
    named_modules,
    named_state,
    named_tensors,
    write_state,
)


def sharded(model: object) -> ShardedModule:
    """The model, if SISA can train it."""
    if not isinstance(model, ShardedModule):
        raise UnlearningError(
            f"SISA trains a ShardedModule, but got a {type(model).__name__}. Pass `ShardedModule(factory, shards)`, "
            "where `factory()` makes one such model."
        )
    return model


class Ensemble(Members):
    """Each stage gets a member fresh from the factory, so that only a snapshot carries over."""

    remedy = "Pass it as `backbone=`, and freeze whatever it updates in eval mode."

    def __init__(self, name: str, run: Run, seed: int) -> None:
        self._model = sharded(run.model)
        super().__init__(name, run, self._model.shards, seed)
        with seeded(0, run.device):
            for member in self._model.members:
                self._size(cast(LightningModule, member))
        run.trainer.precision_plugin.convert_module(run.model)  # a fit is about to, and digests must not differ by it
        factory = UserCode([self._model.factory], CLOSED)
        self._factory_generators = factory.generators()
        self._outside_names |= factory.names

    @contextmanager
    def lend(self, shard: int) -> Iterator[LightningModule]:
        member = self._new(shard)
        try:
            yield member
        finally:  # its Trainer is a cycle of references, which may wait long for the collector
            for name, parameter in member.named_parameters():
                if name not in self._model.shared:
                    parameter.grad, parameter.data = None, parameter.data.new_empty(0)

    def describe(self, member: LightningModule) -> dict[str, str]:
        if late := sorted(named_state(member).keys() ^ named_state(self._model.members[0]).keys()):
            raise UnlearningError(
                f"The ensemble's members and a member in training differ in {first_few(late)}. Build every layer in "
                "the member's constructor, and make `factory` return the same kind of member at every call."
            )
        state = named_state(self._model)
        public = [name for name in self._model.public_names() if name.startswith(("backbone.", "members.0."))]
        digests, fixed = digest_each({name: state[name] for name in public}), set(self._model.fixed_names())
        return {"backbone": combine({n: text for n, text in digests.items() if n in fixed}), "public": combine(digests)}

    def first_start(self) -> str:
        """The digest of the first member's seeded weights, which is all that format 1 recorded of a start."""
        return combine(digest_each(self._model.own_state(self._witness)))

    def trained_state(self, shard: int, member: LightningModule) -> dict[str, Any]:
        """A frozen parameter that is as the factory made it stays out."""
        state, start = self._model.own_state(member), self.start(shard)
        frozen = digest_each({name: state[name] for name in base_of(member) if name in state})
        remade = {name for name, text in frozen.items() if start.digests.get(name) == text[:16]} - {*start.unsteady}
        return {name: value for name, value in state.items() if name not in remade}

    def renew(self) -> None:
        """Give the ensemble's members the plain attributes and the shared buffers that the factory gives now."""
        for shard, old in enumerate(self._model.members):
            new = self._new(shard)
            self._renew_shared(old, new)
            self.run.supplied.update(f"members.{shard}.{name}" for name in self._renew_attributes(old, new))
            infinite = not_finite(self._model.own_state(new))
            self._starts[shard] = Start(self._digests(new) | self._backbone, self._unsteady, infinite)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        home = self._model.active.device
        try:
            if self._model.backbone is not None:
                self._model.backbone.to(self.run.device)
            yield
        finally:
            self._model.to(home)  # a stage's teardown takes shared layers to the CPU

    def take(self, shard: int, weights: dict[str, Any]) -> None:
        member = self._model.members[shard]
        whole = weights.keys() >= self._model.own_state(member).keys()
        write_state(member, weights if whole else self._model.own_state(self._new(shard)) | weights)

    def combine(self, lasts: dict[int, Stage], holders: dict[int, int]) -> None:
        ranks, model = self.run.ranks, self._model
        for shard, holder in sorted(holders.items()) if ranks.size > 1 else ():
            own = model.own_state(model.members[shard]) if holder == ranks.rank else {}
            state = {name: value.cpu() if torch.is_tensor(value) else value for name, value in own.items()}
            write_state(model.members[shard], ranks.broadcast(state, holder))
        model.active.copy_(torch.tensor([shard in lasts for shard in range(self.shards)]))

    def batch(self, batch: Any) -> Any:
        return self._model.member_batch(batch)

    def callbacks(self) -> list[Callback]:
        tensors = named_tensors(self._model.members[0])
        return [_Share({name: tensors[name] for name in self._model.shared})]

    def holds_generators(self) -> bool:
        return bool(self._factory_generators) or super().holds_generators()

    def _new(self, shard: int) -> LightningModule:
        seed = derive_seed(self.seed, "member", shard)
        with seeded(seed, self.run.device), reseeded(self._factory_generators, seed):
            return self._size(self._model.new_member())

    def _size(self, member: LightningModule) -> LightningModule:
        if any(isinstance(layer, LazyModuleMixin) for layer in member.modules()):
            self._model.size_lazy_layers(member, self._example)
        return member

    @cached_property
    def _example(self) -> Any:
        """A batch as a step would get it, for its shapes."""
        rows, holder = self.run.counted, self._data if self._hooks else self._model
        (batch,) = read_through(Reader(rows), rows, [(0, rows.indices[[0, -1]])])
        with seeded(0, self.run.device):
            batch = holder.transfer_batch_to_device(holder.on_before_batch_transfer(batch, 0), self._model.device, 0)
            return holder.on_after_batch_transfer(batch, 0)

    @cached_property
    def _witness(self) -> LightningModule:
        return self._new(0)

    def _public(self, member: LightningModule) -> dict[str, Any]:
        tensors = named_tensors(self._model.members[0] if member is self._witness else member)
        backbone = {name: value for name, value in named_state(self._model).items() if name.startswith("backbone.")}
        return {name: tensors[name] for name in self._model.shared} | backbone

    @cached_property
    def _unsteady(self) -> list[str]:
        first, second = self._digests(self._witness), self._digests(self._new(0))
        return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))

    @cached_property
    def _backbone(self) -> dict[str, str]:
        state = named_state(self._model)
        names = [name for name in self._model.fixed_names() if name.startswith(("backbone.", "members.0."))]
        return {"backbone": combine(digest_each({name: state[name] for name in names}))[:16]}

    def _digests(self, member: LightningModule) -> dict[str, str]:
        fixed = self._model.shared_parameters()
        tensors = digest_each({name: value for name, value in named_state(member).items() if name not in fixed})
        found = {name: text[:16] for name, text in tensors.items()} | {"layers": self._layers(member)}
        return found | self._settings(member, self._surroundings(member))

    def _surroundings(self, member: LightningModule) -> dict[str, Entry]:
        held = {} if self._model.backbone is None else inventory(self._model.backbone)
        return super()._surroundings(member) | {f"backbone.{name}": entry for name, entry in held.items()}

    def _helpers(self) -> dict[str, Any]:
        model = self._model
        return (
            {}
            if model.backbone is None
            else {"ShardedModule.unpack": model.unpack, "ShardedModule.output": model.output}
        )

    def _code(self, *holders: Any) -> UserCode:
        return super()._code(*holders, *([] if self._model.backbone is None else [self._model.backbone]))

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
        if host.spawns(self.run.trainer):
            raise UnlearningError(
                f"The factory gives another {name!r} than the ensemble's members hold, and `ddp_spawn` and `ddp_fork` "
                "cannot hand that back to the caller. Register it as a buffer of each member's own, or use `ddp`."
            )


class _Share(Callback):
    """Gives a member the very values that the ensemble shares, once it has its precision and its device."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self._shared = shared

    def on_fit_start(self, trainer: Trainer, member: LightningModule) -> None:
        write_state(member, self._shared)


def _rebuild(what: str) -> UnlearningError:
    return UnlearningError(
        f"The factory makes members with {what} than the ensemble has. Build the ShardedModule again, and pass that."
    )
