"""What `SISA` and `MergedShards` have in common: `fit` and a request both run the stages that the folder lacks."""

import warnings
from abc import abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, Unpack

import numpy as np
import torch

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.admission import admit_rows
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.needs import Liberty, Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, check_count
from lightning_unlearn.methods.sharded.members import Members
from lightning_unlearn.methods.sharded.placement import Layout, Likelihood
from lightning_unlearn.methods.sharded.recipe import Budget, Recipe, changes
from lightning_unlearn.methods.sharded.replay import Pacing, Replay, usable_threads
from lightning_unlearn.methods.sharded.trainer import StageTrainer
from lightning_unlearn.records.idsets import Ids, name_some, without
from lightning_unlearn.store.state import digest


class Staged(UnlearningCallback):
    """A method that trains shards apart. A subclass says where its members come from, and how long their stages are."""

    needs = Needs(
        rows=Ability.COUNT | Ability.POSITION | Ability.EVEN,
        forbids=Liberty.ACTING_CALLBACKS,
        prepared=True,
        loop=Loop.OWN,
        fits_from_state=True,
        withholds=True,
        shared_folder=True,
        reads_weights=False,
    )
    likelihood: Likelihood = None
    _pacing: Pacing

    def __init__(self, *, slices: int, seed: int, threads: int | None, **common: Unpack[Common]) -> None:
        super().__init__(**common)
        self.slices = check_count("slices", slices)
        self.seed = check_count("seed", seed, least=0)
        self.threads = None if threads is None else check_count("threads", threads)
        self._undivided_threads = torch.get_num_threads()  # a launcher is yet to divide the cores among the ranks

    def prepare(self, run: Run) -> Training:
        replay = self._fit_plan(run)
        return StagedFit(run, replay, replay.recipe.state())

    def check(self, run: Run) -> Replay:
        admit_rows(self, run)
        recorded = Recipe.read(run.history.facts.state)
        if recorded is None:
            raise UnlearningError(f"This lineage's `fit` ended before {self.name} began to train. Run `fit` again.")
        trainer = StageTrainer(self._members(run, recorded, fitting=False), recorded.budget)

        def plan() -> Replay:
            recipe, start = self._recipe(trainer, recorded)
            self._refuse_changes(recorded.member, recipe.member)
            return self._replay(trainer, recorded, start)

        return run.ranks.together(plan)

    @abstractmethod
    def _members(self, run: Run, recorded: Recipe | None, fitting: bool) -> Members:
        """Those of this run. Every rank makes this call."""

    def _describe(self, trainer: StageTrainer, recorded: Recipe | None) -> tuple[dict[str, Any], str | None]:
        """What the recipe holds of the members' code, and what format 1 held of their start."""
        return trainer.describe(), None

    def _fit_plan(self, run: Run) -> Replay:
        rows, recorded = run.counted, Recipe.read(run.history.facts.state)
        budget = Budget.of(self.name, run.trainer, rows)
        trainer = StageTrainer(self._members(run, recorded, fitting=True), budget)

        def plan() -> Replay:
            recipe, start = self._recipe(trainer, recorded)
            if recorded is not None:
                before, now = (asdict(r.budget) | r.member for r in (recorded, recipe))
                if changed := changes(before, now):
                    message = f"{self.name} trains every shard again from its start, because {changed}."
                    warnings.warn(message, stacklevel=1)
                else:
                    recipe = recorded
            if len(absent := _absent(run, rows)):
                raise UnlearningError(
                    f"This fit lacks rows that an earlier one trained on: {name_some(absent)}. {self.name} replays old "
                    "and new rows together, so give it both, or `unlearn` the missing ids first."
                )
            return self._replay(trainer, recipe, start)

        return run.ranks.together(plan)

    def _replayed(self, run: Run, plan: Replay, reference: str, **parameters: Any) -> Outcome:
        """Serve a request, and state what holds for either method."""
        cost = plan.run_missing_stages(prefix="unlearn/", read_all=False)
        caveats = plan.caveats()
        run.assumptions += [
            "A member draws its random numbers from the global generators, or from ones that it holds.",
            "The members' code is as it was in `fit`.",
            *caveats,
        ]
        if unread := plan.unread():
            run.assumptions.append(
                f"The retained rows of {name_shards(unread)}, which this request could not compare with their stages "
                "or had no need to read, are as they were in `fit`."
            )
        settings = plan.recipe.layout | parameters | asdict(plan.recipe.budget) | {"threads": plan.threads_used()}
        return Outcome(
            parameters={"bound": "exact", **settings, "bit_identical": not caveats},
            reference=reference,
            obsolete=run.ranks.on_zero(plan.unused),
            cost=cost,
        )

    def _refuse_changes(self, then: dict[str, Any], now: dict[str, Any]) -> None:
        if changed := changes(then, now):
            raise UnlearningError(
                f"A replay must train as `fit` did, but {changed}. Restore that, or `fit` again with the new settings."
            )

    def _recipe(self, trainer: StageTrainer, recorded: Recipe | None) -> tuple[Recipe, str | None]:
        """The recipe of the model and the callback in hand, and what format 1 held of the members' start."""
        run, budget = trainer.run, trainer.budget
        layout = {
            "shards": trainer.members.shards,
            "slices": self.slices,
            "seed": self.seed,
            "likelihood": self.likelihood is not None,
        }
        if recorded is not None and (changed := changes(recorded.layout, layout)):
            raise UnlearningError(
                f"Rows must keep their shards and slices, but {changed}. Give the arguments of the first `fit`, or "
                "train a new model in another `dirpath`."
            )
        member, start = self._describe(trainer, recorded)
        threads = self.threads or (self._undivided_threads if run.ranks.size > 1 else torch.get_num_threads())
        key = digest([layout, asdict(budget), member])
        return Recipe(key, layout, budget, member, None, usable_threads(threads)), start

    def _replay(self, trainer: StageTrainer, recipe: Recipe, start: str | None) -> Replay:
        layout = Layout(trainer.run.counted, recipe.layout["shards"], self.slices, self.seed, self.likelihood)
        return Replay(trainer, recipe, layout, type(self)._pacing, start, self.threads)


@dataclass
class StagedFit(Training):
    """Runs the stages, once the method's `state` is in the ledger."""

    run: Run
    replay: Replay
    state: dict[str, Any]

    def train(self) -> None:
        self.run.save_state(self.state)  # with the rows, before the first stage
        self.replay.run_missing_stages(prefix="", read_all=True)
        self.run.ranks.on_zero(self.replay.delete_unused)
        for sentence in self.replay.caveats():
            warnings.warn(sentence, stacklevel=1)


def name_shards(numbers: list[int]) -> str:
    """Some shards, for a sentence."""
    return f"shard{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)))}"


def _absent(run: Run, rows: Rows) -> Ids:
    """The retained ids of which `rows` holds fewer rows than were trained on."""
    history, ids = run.history, np.sort(rows.ids)
    counts = np.searchsorted(ids, history.trained, "right") - np.searchsorted(ids, history.trained)
    return without(history.trained[counts < history.counts], run.forgotten)
