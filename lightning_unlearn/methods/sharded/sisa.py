"""Sharded, isolated, sliced and aggregated training (Bourtoule et al., 2021)."""

from dataclasses import replace
from typing import Any, Unpack

from lightning_unlearn.engine.algorithm import Algorithm
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import first_few
from lightning_unlearn.methods.sharded.base import Staged, name_shards
from lightning_unlearn.methods.sharded.ensemble import Ensemble, sharded
from lightning_unlearn.methods.sharded.placement import Likelihood, check_likelihood
from lightning_unlearn.methods.sharded.recipe import Budget, Recipe
from lightning_unlearn.methods.sharded.replay import Replay
from lightning_unlearn.methods.sharded.trainer import StageTrainer


class SISA(Staged):
    """Exact unlearning for a `ShardedModule`, by replaying only the stages that saw the forgotten rows.

    Each member trains on its own shard, in P stages: stage p reads slices 1 to p, and is saved. A row's place depends
    on its id and the seed alone, and a stage on the seed, the stage before and its own rows. So `fit` and a request do
    the same thing: they run the stages that the folder lacks for the start and the rows in hand.

    Args:
        slices: P, the slices of each shard. Raising it shortens a replay by up to a third, and stores P copies of each
            member.
        seed: Of the rows' places, the members' starts, the batches and the augmentation.
        likelihood: How likely each id is to be withdrawn, from 0 to 1: a mapping, in which a missing id counts as 0,
            or a function of the id as text. Likely leavers go to the last slices, which are the cheapest to replay.
        threads: The threads of a stage on the CPU, whose number changes the rounding. By default, as many as one
            process would have had in the first `fit`, however many ranks there are.
    """

    _pacing = staticmethod(Budget.cumulative)

    def __init__(
        self,
        *,
        slices: int = 1,
        seed: int = 0,
        likelihood: Likelihood = None,
        threads: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        check_likelihood(likelihood)
        super().__init__(slices=slices, seed=seed, threads=threads, **common)
        self.likelihood = likelihood

    def algorithm(self, model: object) -> Algorithm:
        sharded(model)
        return self

    def untouched(self, model: object) -> list[str]:
        return sharded(model).fixed_names()

    def forget(self, run: Run, plan: Replay) -> Outcome:
        run.assumptions.append(
            "The factory makes members that have never seen the data, and a member learns from its batches alone."
        )
        outcome = self._replayed(run, plan, "A fresh SISA fit on the retained rows, with the same seed and settings.")
        if unrecorded := plan.unrecorded():
            run.assumptions.append(
                f"The members of {name_shards(unrecorded)}, whose stages an earlier release stored, have the plain "
                "attributes that they had in `fit`."
            )
        if sharded(run.model).public_names():
            run.assumptions.append("The frozen network that the members share has never seen the data.")
        if outside := [n for n in run.before.each if n.partition(".")[0] not in ("members", "backbone", "active")]:
            run.assumptions.append(f"No stage trains {first_few(outside)}, which were not fitted on the data either.")
        if self.likelihood is not None:
            run.assumptions.append("No id's `likelihood` was worked out from other ids' rows.")
        return replace(outcome, state=(plan.recipe if unrecorded else replace(plan.recipe, start=None)).state())

    def _members(self, run: Run, recorded: Recipe | None, fitting: bool) -> Ensemble:
        return run.ranks.together(lambda: Ensemble(self.name, run, self.seed))

    def _describe(self, trainer: StageTrainer, recorded: Recipe | None) -> tuple[dict[str, Any], str | None]:
        assert isinstance(trainer.members, Ensemble)
        member = trainer.describe()
        if recorded is None or "public" not in recorded.member:  # only stages of format 1 lack their own record of it
            del member["public"]
        return member, trainer.members.first_start()
