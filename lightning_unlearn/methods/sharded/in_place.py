"""The members of `MergedShards`. Each is the user's own module, put back to its start for as long as a stage lasts."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_unlearn._lightning.shadows import ignore, shadowed, without_hooks
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.sharded.inventory import NOTHING, Entry, attributes
from lightning_unlearn.methods.sharded.members import Members, Start, checksums_of, not_finite
from lightning_unlearn.methods.sharded.origin import Origin, copy_of
from lightning_unlearn.methods.sharded.platforms import Platform
from lightning_unlearn.methods.sharded.prelude import before_preludes, users_hooks
from lightning_unlearn.methods.sharded.stages import Stage, Stages, delete
from lightning_unlearn.methods.sharded.sums import Sum, changes_of
from lightning_unlearn.methods.sharded.user_code import names_from
from lightning_unlearn.store.checkpoints import STAMP
from lightning_unlearn.store.state import (
    Snapshot,
    digest,
    named_modules,
    named_state,
    named_tensors,
    scrub_model,
    write_state,
)

# The module has been set up already, and what it does when training is over is meant for the merged model.
_ONCE = ("setup", "configure_model", "teardown", "on_train_end", "on_fit_end")


class InPlace(Members):
    """No member is a copy, so the base is in memory once, and hooks and closures reach the layers that they mean."""

    remedy = "Keep frozen parameters constant, and make a buffer of any that training is to write."

    def __init__(self, name: str, run: Run, shards: int, seed: int, origin: Origin, scale: float) -> None:
        super().__init__(name, run, shards, seed)
        self.origin, self._scale, self._model = origin, scale, run.model
        self._files = Stages(run.lineage.state)
        self._trainable = set(origin.trainable)
        self._rest = {name: digest(value) for name, value in origin.state_dict.items() if name not in self._trainable}
        self._checksums = checksums_of(self._public(run.model))  # now, before a hook of the user's Trainer runs
        self._kept = Sum()  # on rank 0: the stored sum, less the shards that have changed
        self._sum_path: Path | None = None

    @contextmanager
    def lend(self, shard: int) -> Iterator[LightningModule]:
        model = self._model
        with ExitStack() as stack:
            stack.callback(scrub_model, model)
            stack.enter_context(before_preludes(model))
            stack.callback(Snapshot(model, self.origin.base).restore)
            for held in vars(model).values():
                if isinstance(held, Optimizer | LRScheduler):
                    stack.callback(held.load_state_dict, copy.deepcopy(held.state_dict()))
            self._become(self.origin.state_dict)
            in_eval = set(self.origin.in_eval)
            for name, layer in named_modules(model).items():
                layer.training = name not in in_eval
            stack.enter_context(without_hooks(model, *_ONCE))
            stack.enter_context(shadowed(model, cpu=ignore))  # or each stage's teardown would move the base
            yield model

    def describe(self, member: LightningModule) -> dict[str, str]:
        _check_frozen(member, self.origin)
        return {"origin": self.origin.key}

    def trained_state(self, shard: int, member: LightningModule) -> dict[str, Any]:
        state = named_state(member)
        if late := sorted(self._names ^ state.keys()):
            raise UnlearningError(
                f"Training added or removed {first_few(late)}. Build every layer in the constructor, in `setup` or in "
                "`configure_model`."
            )
        names = [*self.origin.trainable, *(name for name, text in self._rest.items() if digest(state[name]) != text)]
        weights = {name: copy_of(state[name]) for name in names}
        changes_of(weights, self.origin, self.shards)  # a stage that cannot be merged is refused before it is stored
        return weights

    def renew(self) -> None:
        self._names = set(named_state(self._model))
        # A stage's own hooks set these again, and a new process has yet to run them.
        again = names_from(type(self._model), "on_fit_start", "on_train_start").stored
        with before_preludes(self._model):
            surroundings = self._surroundings(self._model)
            for full, layer, name in attributes(self._model):
                held = surroundings.pop(full)
                if (layer is not self._model or name not in again) and (setting := _setting(layer, name, held)):
                    surroundings[full] = setting
        with self.lend(0) as member:
            digests = self._settings(member, surroundings) | {"layers": self._layers(member)}
            digests |= {"hooks": digest(hooks)[:16]} if (hooks := users_hooks(member)) else {}
        self._starts = dict.fromkeys(range(self.shards), Start(digests, [], not_finite(self.origin.state_dict)))

    @contextmanager
    def on_device(self) -> Iterator[None]:
        home = self._model.device
        try:
            self._model.to(self.run.device)
            yield
        finally:
            self._model.to(home)

    def generators(self, member: LightningModule, callbacks: Sequence[Callback] = ()) -> list[Any]:
        return super().generators(member, callbacks) if callbacks else self._generators

    def callbacks(self) -> list[Callback]:
        return [_Frozen(self.origin)]

    def settled(self, lasts: dict[int, Stage]) -> dict[int, list[Platform]]:
        return self.run.ranks.on_zero(lambda: self._settle(lasts))

    def unsettle(self) -> None:
        self.run.ranks.on_zero(lambda: delete(self._stored_sums()))

    def combine(self, lasts: dict[int, Stage], holders: dict[int, int]) -> None:
        ranks = self.run.ranks
        total = Sum() if self._kept.parts.keys() & holders.keys() else self._kept  # they have come under suspicion
        kept = ranks.broadcast(set(total.parts))

        def own() -> Sum:
            part = Sum()
            for shard in (shard for shard in lasts.keys() - kept if holders[shard] == ranks.rank):
                part.add(lasts[shard], self._files.read_back(lasts[shard]), self.origin, self.shards)
            return part

        part = ranks.together(own)
        for rank in range(ranks.size):
            total.include(ranks.broadcast(part if rank == ranks.rank else Sum(), rank))
        path = self._sum_path = self._path(lasts)

        def merge() -> dict[str, Any]:
            state = total.merged(self.origin, self._scale)
            total.write(path)
            return state

        self._become(ranks.on_zero(merge))

    def unused(self) -> list[Path]:
        return [path for path in self._stored_sums() if path != self._sum_path]

    def _settle(self, lasts: dict[int, Stage]) -> dict[int, list[Platform]]:
        """Take the changed shards out of a stored sum. Failing that, the sum is made again from all shards."""
        paths = sorted(self._stored_sums(), key=lambda path: path != self._path(lasts))
        total = Sum.read(paths[0]) if paths else None
        if total is None or any(self.start(shard).changes(part["start"]) for shard, part in total.parts.items()):
            return {}
        for shard in [shard for shard in total.parts if total.stage(shard) != lasts.get(shard)]:
            if not total.subtract(shard, self._files.load(total.stage(shard)), self.origin, self.shards):
                return {}
        self._kept = total
        return {shard: part["platforms"] for shard, part in total.parts.items()}

    def _path(self, lasts: dict[int, Stage]) -> Path:
        return self._files.folder / f"sum-{digest([stage.key for stage in lasts.values()])[:32]}.pt"

    def _stored_sums(self) -> list[Path]:
        return sorted(self._files.folder.glob("sum-*.pt"))

    def _become(self, state: dict[str, Any]) -> None:
        write_state(self._model, {n: v if isinstance(v, Tensor) else copy_of(v) for n, v in state.items()})
        tensors = named_tensors(self._model)
        for name in (*self._trainable, *self.origin.base):  # a hook may have frozen some for the rest of the fit
            tensors[name].requires_grad_(name in self._trainable)
        scrub_model(self._model)

    @cached_property
    def _generators(self) -> list[Any]:
        return super().generators(self._model)

    @property
    def _witness(self) -> LightningModule:
        return self._model

    def _public(self, member: LightningModule) -> dict[str, Any]:
        tensors = named_tensors(member)
        return {name: tensors[name] for name in self.origin.base}


class _Frozen(Callback):
    """Stops a stage before its optimizer could write to the base, of which no copy is in memory."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._base: list[Tensor] = []

    def on_fit_start(self, trainer: Trainer, member: LightningModule) -> None:
        self._base = [tensor for name, tensor in named_tensors(member).items() if name in self._origin.base]

    def on_before_optimizer_step(self, trainer: Trainer, member: LightningModule, optimizer: Optimizer) -> None:
        if any(tensor.requires_grad for tensor in self._base):
            _check_frozen(member, self._origin)


def _check_frozen(member: LightningModule, origin: Origin) -> None:
    if thawed := [name for name, t in named_tensors(member).items() if name in origin.base and t.requires_grad]:
        raise UnlearningError(
            f"Training unfreezes {first_few(thawed)}, which all shards share as their base. Unfreeze all that is ever "
            "trained before `fit`. A hook may then freeze some of it for a while."
        )


def _setting(layer: nn.Module, name: str, held: Entry) -> Entry | None:
    """What counts of a plain attribute. Generating and saving leave flags and text in Hugging Face's objects."""
    value = vars(layer)[name]
    if any(type(part).__module__.startswith(("transformers.", "peft.")) for part in (layer, value)):
        others = {path: text for path, text in held.others.items() if text.isdecimal()}
        if isinstance(kernel := getattr(value, "_attn_implementation", None), str):  # each rounds in its own way
            others["attention"] = kernel
        held = Entry(held.arrays, held.reals, others)
    return None if name in (STAMP, "generation_config") or held == NOTHING else held
