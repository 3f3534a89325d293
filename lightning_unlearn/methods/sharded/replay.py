"""Runs the stages that a folder lacks, with whole shards dealt out to the ranks."""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_unlearn._lightning.compiling import is_compiled
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.sharded.batches import Reader, reads_repeatably
from lightning_unlearn.methods.sharded.members import not_finite
from lightning_unlearn.methods.sharded.placement import Layout
from lightning_unlearn.methods.sharded.platforms import Platform, caveats, platform_of
from lightning_unlearn.methods.sharded.recipe import Budget, Recipe, Schedule
from lightning_unlearn.methods.sharded.stages import Snapshot, Stage, Stages, delete
from lightning_unlearn.methods.sharded.survey import Finding, Survey
from lightning_unlearn.methods.sharded.trainer import StageTrainer, kernels_repeat, repeatable_kernels
from lightning_unlearn.store.state import digest

Pacing = Callable[[Budget, list[int], int], dict[int, Schedule]]


class Replay:
    """The stages that some rows lead to under a recipe.

    Attributes:
        chains: Each shard's stages in order, from the first that has a row.
    """

    def __init__(
        self,
        trainer: StageTrainer,
        recipe: Recipe,
        layout: Layout,
        pacing: Pacing,
        start: str | None,
        threads: int | None,
    ) -> None:
        self.recipe, self.members = recipe, trainer.members
        self._trainer, self._run = trainer, trainer.run
        self._layout, self._start = layout, start
        self._threads = usable_threads(threads or recipe.threads)
        self._files = Stages(self._run.lineage.state)
        self._findings: dict[int, Finding] = {}
        self._holders: dict[int, int] = {}  # the rank that has seen the end of each shard's chain
        self._platforms: list[Platform] = []
        self._platform: Platform | None = None
        self._done: list[Stage] = []
        self._logs: list[tuple[dict[str, float], int]] = []
        self._schedules: dict[Stage, Schedule] = {}
        self.chains = [self._chain(shard, pacing) for shard in range(self.members.shards)]
        self._lasts = {shard: chain[-1] for shard, chain in enumerate(self.chains) if chain}

    def run_missing_stages(self, prefix: str, read_all: bool) -> dict[str, Any]:
        """Bring every member to the end of its chain, and make the model from them on every rank. Returns the cost.

        Without `read_all`, the rows of a shard that needs no replay are read only if another shard's have changed.
        """
        ranks = self._run.ranks
        self._turns = self._count_turns()
        self._survey(read_all)
        owners = self._deal()
        with self.members.on_device():
            self._in_turns(owners, partial(self._finish, prefix=prefix))
        self.members.combine(self._lasts, self._holders | owners)

        reports = ranks.gather((self._done, self._platforms, self._logs))
        self._platforms = [platform for _, platforms, _ in reports for platform in platforms]
        self._platforms += [platform for found in self._findings.values() for platform in found.platforms]
        for metrics, step in (entry for _, _, logs in reports for entry in logs) if ranks.rank == 0 else ():
            self._log("", 0, metrics, step)
        done = [stage for stages, _, _ in reports for stage in stages]
        return {
            "shards": len({stage.shard for stage in done}),
            "stages": len(done),
            "steps": self._steps(done),
            "training_steps": self._steps(list(self._schedules)),
        }

    def caveats(self) -> list[str]:
        """Why a fresh fit might not give the very same bits, once the stages have run."""
        return caveats(self._platforms)

    def unread(self) -> list[int]:
        """The shards whose rows this run has not compared, in full, with what their stages were trained on."""
        read = {shard for shard, f in self._findings.items() if f.compared and f.contents and f.contents.whole}
        read -= set(self.unrecorded())
        return [shard for shard, chain in enumerate(self.chains) if chain and shard not in read]

    def unrecorded(self) -> list[int]:
        """The shards that go back to a stage of format 1."""
        return [shard for shard, found in self._findings.items() if any("unrecorded" in p for p in found.platforms)]

    def threads_used(self) -> int | None:
        """The number of threads that a fresh fit needs for the same bits, if all stages ran on the CPU with one."""
        counts = {platform["threads"] for platform in self._platforms}
        return counts.pop() if len(counts) == 1 else None

    def unused(self) -> list[Path]:
        """The files outside the chains, among them all that saw a forgotten row."""
        return self._files.others(list(self._schedules)) + self.members.unused()

    def delete_unused(self) -> None:
        """Delete them."""
        delete(self.unused())

    def _chain(self, shard: int, pacing: Pacing) -> list[Stage]:
        schedules = pacing(self.recipe.budget, self._layout.counts(shard), self.members.shards)
        chain, key = [], digest([self.recipe.key, shard])
        for number in range(self.recipe.layout["slices"]):
            key = digest([key, self._layout.digest(shard, number)])
            if number in schedules:
                chain.append(Stage(shard, number, key))
                self._schedules[chain[-1]] = schedules[number]
        return chain

    def _survey(self, read_all: bool) -> None:
        """Find every shard's last sound stage, and delete those that were computed from another start or other rows."""
        ranks, members = self._run.ranks, self.members
        self._in_turns({rank: rank for rank in range(ranks.size)}, lambda _: members.renew())
        generators = self.recipe.start is not None and ranks.together(
            lambda: members.holds_generators() or bool(Reader(self._run.counted).generators)
        )
        survey = Survey(self._files, self._layout, members, (self.recipe.start, self._start), generators)

        def examine(shards: list[int], distrust: bool) -> list[Finding]:
            own = {}

            def one(shard: int) -> None:
                own[shard], snapshot = survey.examine(self.chains[shard], distrust)
                if own[shard].sound == len(self.chains[shard]):
                    members.take(shard, snapshot.weights if snapshot else {})

            owners = {shard: shard % ranks.size for shard in shards}
            self._in_turns(owners, one)
            findings = {shard: found for part in ranks.gather(own) for shard, found in part.items()}
            self._findings |= findings
            self._holders |= owners
            return list(findings.values())

        settled = {} if read_all else members.settled(self._lasts)
        self._findings = {shard: Finding(len(self.chains[shard]), platforms) for shard, platforms in settled.items()}
        findings = examine([shard for shard in range(members.shards) if shard not in settled], read_all)
        if not read_all and any(found.suspect for found in findings):
            # These files go first, so that a kill never leaves them behind without the ones that gave them away.
            findings = examine(self.unread(), distrust=True) + findings
        if stale := list(dict.fromkeys(path for found in findings for path in found.stale)):
            findings += examine([shard for shard in settled if shard not in self._holders], distrust=False)
            causes = "; and ".join(dict.fromkeys(cause for found in findings for cause in found.causes))
            if ranks.rank == 0:
                warnings.warn(
                    f"{members.name} trains {len(stale)} stored stages again, because {causes}.", stacklevel=1
                )
            members.unsettle()
            ranks.on_zero(lambda: delete(stale))

    def _in_turns(self, owners: dict[int, int], work: Callable[[int], None]) -> None:
        """Have each rank do the work for the shards that it owns."""
        ranks = self._run.ranks

        def own_shards(turn: int) -> None:
            with repeatable_kernels(self._run.device, self._threads):
                for shard, owner in sorted(owners.items()):
                    if owner == ranks.rank and owner % self._turns == turn:
                        work(shard)

        for turn in range(self._turns):
            ranks.together(partial(own_shards, turn))

    def _finish(self, shard: int, prefix: str) -> None:
        """Run a shard's stages from its last sound one on."""
        chain, sound = self.chains[shard], self._findings[shard].sound
        final = self.recipe.layout["slices"] - 1  # a chain that ends before it may go on, when rows are added
        for place in range(sound, len(chain)):
            log = partial(self._log, f"{prefix}shard_{shard}/", self._steps(chain[:place]))
            # Reading it back makes an unbroken run and a resumed one the same computation.
            before = self._files.read_back(chain[place - 1]) if place else None
            self._train(chain[place], before, log, last=chain[place].number == final)
        snapshot = self._files.read_back(chain[-1])
        self.members.take(shard, snapshot.weights)
        self._platforms += snapshot.platforms

    def _train(self, stage: Stage, before: Snapshot | None, log: Any, last: bool) -> None:
        rows, schedule = self._layout.through(stage.shard, stage.number), self._schedules[stage]
        start, contents = self.members.start(stage.shard), self._findings[stage.shard].contents
        assert contents is not None
        if self._platform is None:
            self._platform = platform_of(self._run.device) | {
                "kernels_repeat": kernels_repeat(self._run.device),
                # A worker has one thread, so a transform may round differently there.
                "workers": rows.source.num_workers > 0 and torch.get_num_threads() > 1,
                "batches_repeat": reads_repeatably(rows),
                "compiled": any(map(is_compiled, self._run.model.modules())),
            }
        began = time.perf_counter()
        weights, carried, written = self._trainer.train(stage, rows, schedule, before, log)
        if diverged := [name for name in not_finite(weights) if name not in start.infinite]:
            raise UnlearningError(
                f"Stage {stage.number} of shard {stage.shard} diverged: {first_few(diverged)} are not finite. Look for "
                "rows that are not finite, or `fit` with a lower learning rate."
            )
        unsteady = [name.removesuffix("=") for name in start.unsteady] + [name for name in written if written[name]]
        platform: Platform = self._platform | {"unsteady": unsteady}
        platform["batches_repeat"] &= contents.whole
        earlier = before.platforms if before else []
        platforms = earlier if platform in earlier else [*earlier, platform]
        passed_over = [name for name, text in ((before and before.start) or {}).items() if text is None]
        record = start.digests | dict.fromkeys([*passed_over, *start.unsteady, *(f"{name}=" for name in written)])
        digests = torch.from_numpy(contents.digests[: len(rows)].copy())
        self._files.save(stage, Snapshot(weights, {} if last else carried, platforms, record, digests))
        self._done.append(stage)
        if self._run.trainer.progress_bar_callback:
            rank_zero_info(
                f"{self.members.name}: shard {stage.shard}, stage {stage.number}: {schedule.steps:,} steps on "
                f"{len(rows):,} rows in {time.perf_counter() - began:.1f} s"
            )

    def _count_turns(self) -> int:
        """In how many groups CPU ranks must work, one after another. More threads than cores are ruinously slow."""
        ranks, share = self._run.ranks, torch.get_num_threads()
        needed = -(-self._threads // share) if self._run.device.type == "cpu" else 1
        turns: int = min(max(ranks.gather(needed)), self._run.trainer.num_devices)
        if turns > 1:
            rank_zero_warn(
                f"The stages run on {self._threads} threads, so that the number of ranks does not change the result, "
                f"and the ranks take turns. With `{self.members.name}(threads={share})` from the first `fit` on, they "
                "would all work at once."
            )
        return turns

    def _deal(self) -> dict[int, int]:
        """The rank of each shard with stages to run: the longest work first, to the rank with the least."""
        left = {shard: chain[self._findings[shard].sound :] for shard, chain in enumerate(self.chains)}
        work = {shard: self._steps(stages) for shard, stages in left.items() if stages}
        loads, owners = [0] * self._run.ranks.size, {}
        for shard in sorted(work, key=lambda shard: -work[shard]):
            owners[shard] = loads.index(min(loads))
            loads[owners[shard]] += work[shard]
        return owners

    def _steps(self, stages: list[Stage]) -> int:
        return sum(self._schedules[stage].steps for stage in stages)

    def _log(self, prefix: str, offset: int, metrics: Mapping[str, float], step: int) -> None:
        """Only rank 0 has working loggers, so the others keep their figures until the end."""
        named = {prefix + name: value for name, value in metrics.items() if name != "epoch"}
        if self._run.ranks.rank:
            self._logs += [(named, offset + step)] if self._run.trainer.loggers else []
        elif named:
            for logger in self._run.trainer.loggers:
                logger.log_metrics(named, offset + step)


def usable_threads(threads: int) -> int:
    """As many as are safe: OpenMP hangs if a forked rank starts threads that its parent had running."""
    forked = type(multiprocessing.current_process()).__name__ == "ForkProcess"
    return min(threads, torch.get_num_threads()) if forked else threads
