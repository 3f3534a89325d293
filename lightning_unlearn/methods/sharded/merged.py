"""Exact unlearning with one model to serve: the mean of changes that shards have learnt apart."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Unpack

from lightning.pytorch import LightningModule
from torch import nn

from lightning_unlearn._lightning.shadows import without_hooks
from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.attributes import reset_attributes
from lightning_unlearn.engine.locate import requests_behind
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.past import Past, past_of
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, check_count, check_number, first_few
from lightning_unlearn.methods.sharded.base import Staged, StagedFit
from lightning_unlearn.methods.sharded.in_place import InPlace
from lightning_unlearn.methods.sharded.members import base_of
from lightning_unlearn.methods.sharded.origin import Origin, find_origin
from lightning_unlearn.methods.sharded.prelude import Prelude
from lightning_unlearn.methods.sharded.recipe import Budget, Recipe
from lightning_unlearn.methods.sharded.replay import Replay
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.store.state import Digests, named_tensors


class MergedShards(Staged):
    """Exact unlearning for a module as it is, such as a language model with an adapter.

    The frozen parameters are the base, and the weights at the first `fit` are the start. Each shard trains from the
    start on its own rows, slice after slice, and the model is the start plus `scale` times the mean of their changes.
    A request replays the shards that it touches, from the first touched slice.

    Args:
        shards: S. A request for one id replays 1/S of the training at most. Fewer shards learn more.
        slices: P, the slices of each shard. A request replays (P + 1)/2P of a shard on average, and the folder holds
            the trainable tensors P times for each.
        seed: Of the rows' places, the batches, dropout and augmentation.
        scale: Of the parameters' mean change. A later `fit` with another merges again, and trains nothing.
        threads: The threads of a stage on the CPU, as for `SISA`.
    """

    _pacing = staticmethod(Budget.in_order)

    def __init__(
        self,
        *,
        shards: int,
        slices: int = 4,
        seed: int = 0,
        scale: float = 1.0,
        threads: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(slices=slices, seed=seed, threads=threads, **common)
        self.shards = check_count("shards", shards)
        self.scale = check_number("scale", scale)

    def algorithm(self, model: object) -> Algorithm:
        if isinstance(model, ShardedModule):
            raise UnlearningError("MergedShards needs no ShardedModule. Pass it one such member, or use SISA.")
        return self

    def untouched(self, model: LightningModule) -> list[str]:
        return list(base_of(model))

    def prepare(self, run: Run) -> Training:
        reset_attributes(run, trains=True)  # validation of the merged model may have left what every shard has learnt
        replay = self._fit_plan(run)
        state = run.history.facts.state | replay.recipe.state() | {"scale": self.scale}
        return _Merging(run, replay, state, Prelude(run.model))

    def check(self, run: Run) -> Replay:
        self._refuse_changes(run.history.facts.state, {"scale": self.scale})
        return super().check(run)

    def forget(self, run: Run, plan: Replay) -> Outcome:
        if base_of(run.model):
            run.assumptions.append("The base, which is the model's frozen parameters, has never seen the data.")
        run.assumptions.append(
            "The start, which is the rest of the model as the first `fit` found it, has never seen the data. A "
            "shard's member learns from its batches alone."
        )
        reference = "A fresh MergedShards fit on the retained rows, with the same start, seed and settings."
        return self._replayed(run, plan, reference, scale=self.scale)

    def _members(self, run: Run, recorded: Recipe | None, fitting: bool) -> InPlace:
        model, ranks, digests = run.model, run.ranks, run.before
        if lazy := [name for name, tensor in named_tensors(model).items() if nn.parameter.is_lazy(tensor)]:
            raise UnlearningError(
                f"Every shard starts from the model's weights, but {first_few(lazy)} are lazy and have none yet. Give "
                "those layers their sizes, or run a batch of zeros through the model before `fit`."
            )
        if recorded is None and ranks.on_zero(lambda: past_of(run)) >= Past.TRAINED:
            raise UnlearningError(
                "Every shard would start from weights that have been trained already, by an earlier Trainer, in the "
                "resumed checkpoint or in another lineage, and no request could take those rows out. Start from "
                "weights that never saw the data, or use Retrain. If that training had none of these rows, load its "
                "state dict into a new module, and keep this lineage's folder and `default_root_dir` apart from its."
            )
        if fitting and run.trainer.precision.endswith(("16-true", "64-true")):  # the Trainer is about to
            digests = Digests.of(run.trainer.precision_plugin.convert_module(model))
        if len(set(ranks.gather(digests.model))) > 1:
            if not fitting:
                raise UnlearningError("The ranks hold different weights. Pass a checkpoint as `ckpt_path`.")
            ranks.broadcast_(named_tensors(model).values())  # as DDP would, for ranks that were not seeded alike
            digests = Digests.of(model)
        key, weights = recorded.member["origin"] if recorded else None, [run.before.weights, digests.weights]
        known = key is not None and ranks.on_zero(lambda: requests_behind(run.lineage, weights)) is not None
        # The ledger knows a model by its state dict, which says nothing of the buffers that are not saved.
        excused = [*digests.saved, *run.history.facts.state.get("written", ())] if known else []
        origin = ranks.together(lambda: find_origin(run, digests, key, excused))
        return InPlace(self.name, run, self.shards, self.seed, origin, self.scale)


@dataclass
class _Merging(StagedFit):
    """The epochs belong to the stages. The one of the user's Trainer has no step, so the module does not hear of it."""

    prelude: Prelude
    _hidden: ExitStack = field(default_factory=ExitStack)
    _merged: dict[str, str] = field(default_factory=dict)

    def begin(self) -> None:
        self.run.stack.enter_context(self._hidden).enter_context(without_hooks(self.run.model, "on_train_epoch_start"))

    def train(self) -> None:
        self._hidden.close()
        self.prelude.end()
        run, earlier = self.run, self.run.history.facts.state
        run.ranks.on_zero(lambda: self._origin.keep(run))
        try:
            super().train()
        except UnlearningError:
            if earlier and run.ranks.rank == 0:  # requests go on with the settings that made the model
                run.lineage.ledger.update(state=earlier)
            raise
        self._hidden.enter_context(without_hooks(self.run.model, "on_train_epoch_end"))
        self._merged = self._note()  # validation may yet fail, and the user try again with this model

    def end(self) -> None:
        now = self._note() if self._merged else {}  # a fit that resumes past its end has merged nothing
        if changed := [name for name in self._origin.state_dict if now.get(name) != self._merged.get(name)]:
            warnings.warn(
                f"Validation or a hook changed {first_few(changed)} after the shards were merged. A request will give "
                "the merged model, without that change.",
                stacklevel=1,
            )

    @property
    def _origin(self) -> Origin:
        assert isinstance(self.replay.members, InPlace)
        return self.replay.members.origin

    def _note(self) -> dict[str, str]:
        """Make the model known to the ledger, with the unsaved buffers that this fit has written."""
        run, origin = self.run, self._origin
        digests = Digests.of(run.model, known=origin.base)
        self.state["written"] = sorted({*self.state.get("written", ()), *origin.changed_in(run.model, digests.saved)})
        weights = {digests.weights: run.history.requests} if digests.each != run.history.facts.start_digests else {}
        run.ranks.on_zero(lambda: run.lineage.ledger.update(weights=weights, state=self.state))
        return digests.each
