"""Sharded, isolated, sliced and aggregated training (Bourtoule et al., 2021)."""

import warnings
from dataclasses import asdict, dataclass, replace
from typing import Unpack

import numpy as np
import torch

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.admission import admit_rows
from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.needs import Liberty, Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, check_count, first_few
from lightning_unlearn.methods.sharded.placement import Layout, Likelihood, check_likelihood
from lightning_unlearn.methods.sharded.recipe import Budget, Recipe, changes
from lightning_unlearn.methods.sharded.replay import Replay, sharded, usable_threads
from lightning_unlearn.methods.sharded.trainer import StageTrainer
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import Ids, name_some, without
from lightning_unlearn.store.state import digest


class SISA(UnlearningCallback):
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

    needs = Needs(
        rows=Ability.COUNT | Ability.POSITION | Ability.EVEN,
        forbids=Liberty.ACTING_CALLBACKS,
        prepared=True,
        loop=Loop.OWN,
        shared_folder=True,
        reads_weights=False,
    )

    def __init__(
        self,
        *,
        slices: int = 1,
        seed: int = 0,
        likelihood: Likelihood = None,
        threads: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**common)
        check_likelihood(likelihood)
        self.slices = check_count("slices", slices)
        self.seed = check_count("seed", seed, least=0)
        self.likelihood = likelihood
        self.threads = None if threads is None else check_count("threads", threads)
        self._undivided_threads = torch.get_num_threads()  # a launcher is yet to divide the cores among the ranks

    def algorithm(self, model: object) -> Algorithm:
        sharded(model)
        return self

    def prepare(self, run: Run) -> Training:
        return _Stages(run, run.ranks.together(lambda: self._plan_fit(run)))

    def untouched(self, model: object) -> list[str]:
        return sharded(model).fixed_names()

    def check(self, run: Run) -> Replay:
        admit_rows(self, run)
        return run.ranks.together(lambda: self._plan_request(run))

    def forget(self, run: Run, plan: Replay) -> Outcome:
        cost = plan.run_missing_stages(prefix="unlearn/", read_all=False)
        caveats = plan.caveats()
        run.assumptions += [
            "The factory makes members that have never seen the data, and a member learns from its batches alone.",
            "A member draws its random numbers from the global generators, or from ones that it holds.",
            "The members' code is as it was in `fit`.",
            *caveats,
        ]
        if unread := plan.unread():
            run.assumptions.append(
                f"The retained rows of {_shards(unread)}, which this request could not compare with their stages or "
                "had no need to read, are as they were in `fit`."
            )
        if unrecorded := plan.unrecorded():
            run.assumptions.append(
                f"The members of {_shards(unrecorded)}, whose stages an earlier release stored, have the plain "
                "attributes that they had in `fit`."
            )
        model = sharded(run.model)
        if model.public_names():
            run.assumptions.append("The frozen network that the members share has never seen the data.")
        if outside := [n for n in run.before.each if n.partition(".")[0] not in ("members", "backbone", "active")]:
            run.assumptions.append(f"No stage trains {first_few(outside)}, which were not fitted on the data either.")
        if self.likelihood is not None:
            run.assumptions.append("No id's `likelihood` was worked out from other ids' rows.")
        settings = plan.recipe.layout | asdict(plan.recipe.budget) | {"threads": plan.threads_used()}
        return Outcome(
            parameters={"bound": "exact", **settings, "bit_identical": not caveats},
            reference="A fresh SISA fit on the retained rows, with the same seed and settings.",
            state=(plan.recipe if unrecorded else replace(plan.recipe, start=None)).state(),
            obsolete=run.ranks.on_zero(plan.unused),
            cost=cost,
        )

    def _plan_fit(self, run: Run) -> Replay:
        rows, recorded = run.counted, Recipe.read(run.history.facts.state)
        trainer = StageTrainer(run, sharded(run.model), Budget.of(run.trainer, rows), self.seed)
        recipe, start = self._recipe(trainer, recorded)
        if recorded is not None:
            before, now = (asdict(r.budget) | r.member for r in (recorded, recipe))
            if changed := changes(before, now):
                warnings.warn(f"SISA trains every shard again from its start, because {changed}.", stacklevel=1)
            else:
                recipe = recorded
        if len(absent := _absent(run.history, rows)):
            raise UnlearningError(
                f"This fit lacks rows that an earlier one trained on: {name_some(absent)}. SISA replays old and new "
                "rows together, so give it both, or `unlearn` the missing ids first."
            )
        return self._replay(trainer, recipe, start)

    def _plan_request(self, run: Run) -> Replay:
        recorded = Recipe.read(run.history.facts.state)
        if recorded is None:
            raise UnlearningError("This lineage's `fit` ended before SISA began to train. Run `fit` again.")
        trainer = StageTrainer(run, sharded(run.model), recorded.budget, self.seed)
        recipe, start = self._recipe(trainer, recorded)
        if changed := changes(recorded.member, recipe.member):
            raise UnlearningError(
                f"A replay must train as `fit` did, but {changed}. Restore that, or `fit` again with the new settings, "
                "which trains every shard."
            )
        return self._replay(trainer, recorded, start)

    def _recipe(self, trainer: StageTrainer, recorded: Recipe | None) -> tuple[Recipe, str]:
        """The recipe of the model and the callback in hand, and the digest of the first member's start."""
        run, model, budget = trainer.run, trainer.model, trainer.budget
        layout = {
            "shards": model.shards,
            "slices": self.slices,
            "seed": self.seed,
            "likelihood": self.likelihood is not None,
        }
        if recorded is not None and (changed := changes(recorded.layout, layout)):
            raise UnlearningError(
                f"Rows must keep their shards and slices, but {changed}. Give the arguments of the first `fit`, or "
                "train a new model in another `dirpath`."
            )
        member, start = trainer.describe()
        if recorded is None or "public" not in recorded.member:  # only stages of format 1 lack their own record of it
            del member["public"]
        threads = self.threads or (self._undivided_threads if run.ranks.size > 1 else torch.get_num_threads())
        key = digest([layout, asdict(budget), member])
        return Recipe(key, layout, budget, member, None, usable_threads(threads)), start

    def _replay(self, trainer: StageTrainer, recipe: Recipe, start: str) -> Replay:
        layout = Layout(trainer.run.counted, recipe.layout["shards"], self.slices, self.seed, self.likelihood)
        return Replay(trainer, recipe, layout, start, self.threads)


@dataclass
class _Stages(Training):
    run: Run
    replay: Replay

    def train(self) -> None:
        self.run.save_state(self.replay.recipe.state())  # with the rows, before the first stage
        self.replay.run_missing_stages(prefix="", read_all=True)
        self.run.ranks.on_zero(self.replay.delete_unused)
        for sentence in self.replay.caveats():
            warnings.warn(sentence, stacklevel=1)


def _shards(numbers: list[int]) -> str:
    return f"shard{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)))}"


def _absent(history: History, rows: Rows) -> Ids:
    """The retained ids of which `rows` holds fewer rows than were trained on."""
    ids = np.sort(rows.ids)
    counts = np.searchsorted(ids, history.trained, "right") - np.searchsorted(ids, history.trained)
    return without(history.trained[counts < history.counts], history.forgotten)
