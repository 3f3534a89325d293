"""Runs the stages that a SISA folder lacks, with whole shards dealt out to the ranks."""

import multiprocessing
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.sharded.batches import reads_repeatably
from lightning_unlearn.methods.sharded.placement import Layout
from lightning_unlearn.methods.sharded.recipe import Recipe, Schedule
from lightning_unlearn.methods.sharded.stages import Snapshot, Stage, Stages
from lightning_unlearn.methods.sharded.trainer import StageTrainer, kernels_repeat, repeatable_kernels
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.store.state import digest, write_state


def sharded(model: object) -> ShardedModule:
    """The model, if SISA can train it."""
    if not isinstance(model, ShardedModule):
        raise UnlearningError(
            f"SISA trains a ShardedModule, but got a {type(model).__name__}. Pass `ShardedModule(factory, shards)`, "
            "where `factory()` makes one such model."
        )
    return model


class Replay:
    """The stages that some rows lead to under a recipe.

    Attributes:
        chains: Each shard's stages in order, from the first that has a row.
    """

    def __init__(self, run: Run, recipe: Recipe, layout: Layout, start: str, threads: int | None) -> None:
        self.recipe = recipe
        self._run, self._model, self._layout, self._start = run, sharded(run.model), layout, start
        self._threads = usable_threads(threads or recipe.threads)
        self._files = Stages(run.lineage.state)
        self._trainer = StageTrainer(run, self._model, recipe.budget, recipe.layout["seed"])
        self._platforms: list[dict[str, Any]] = []
        self._platform: dict[str, Any] | None = None
        self._done: list[Stage] = []
        self._logs: list[tuple[dict[str, float], int]] = []
        self._schedules: dict[Stage, Schedule] = {}
        self.chains = [self._chain(shard) for shard in range(self._model.shards)]

    def run_missing_stages(self, prefix: str) -> dict[str, Any]:
        """Bring every member to the end of its chain, on every rank. Returns the cost."""
        ranks, model = self._run.ranks, self._model
        owners = ranks.on_zero(self._deal)
        turns = self._turns()

        def own_shards(turn: int) -> None:
            with repeatable_kernels(self._run.device, self._threads):
                for shard, owner in enumerate(owners):
                    if owner == ranks.rank and owner % turns == turn:
                        self._finish(shard, prefix)

        home = model.active.device
        try:
            if model.backbone is not None:
                model.backbone.to(self._run.device)
            for turn in range(turns):
                ranks.together(partial(own_shards, turn))
        finally:
            model.to(home)  # a stage's teardown takes shared layers to the CPU
        for shard, owner in enumerate(owners if ranks.size > 1 else ()):
            state = _on_host(model.own_state(model.members[shard])) if owner == ranks.rank else {}
            write_state(model.members[shard], ranks.broadcast(state, owner))
        model.active.copy_(torch.tensor([bool(chain) for chain in self.chains]))

        reports = ranks.gather((self._done, self._platforms, self._logs))
        self._platforms = [platform for _, platforms, _ in reports for platform in platforms]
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
        sentences = []
        if not all(platform["kernels repeat"] for platform in self._platforms):
            sentences.append(
                "Some stages ran on kernels that are not deterministic, so a fresh fit matches this model in "
                "distribution, not bit for bit. `Trainer(deterministic=True)` selects deterministic ones."
            )
        if not all(platform["batches repeat"] for platform in self._platforms):
            sentences.append(
                "The data set gives different batches under the same seed, so a fresh fit does not match this model "
                "bit for bit. Its randomness is taken to be independent of the forgotten rows."
            )
        names = (
            "device",
            "number of threads",
            "use of loader workers",
            "matmul precision",
            "release of torch",
            "seeded start",
        )
        if mixed := [name for name in names if len({p[name] for p in self._platforms if name in p}) > 1]:
            sentences.append(
                f"The stages did not all run with the same {' and '.join(mixed)}, so a fresh fit does not match this "
                "model bit for bit. None of them saw a forgotten row."
            )
        return sentences

    def threads_used(self) -> int | None:
        """The number of threads that a fresh fit needs for the same bits, if all stages ran on the CPU with one."""
        counts = {platform["number of threads"] for platform in self._platforms}
        return counts.pop() if len(counts) == 1 else None

    def unused(self) -> list[Path]:
        """The files outside the chains, among them all that saw a forgotten row."""
        return self._files.others(list(self._schedules))

    def delete_unused(self) -> None:
        """Delete them."""
        for path in self.unused():
            path.unlink()

    def _chain(self, shard: int) -> list[Stage]:
        shards, slices = self.recipe.layout["shards"], self.recipe.layout["slices"]
        chain, key = [], digest([self.recipe.key, shard])
        for number in range(slices):
            key = digest([key, self._layout.digest(shard, number)])
            if rows := self._layout.count_through(shard, number):
                chain.append(Stage(shard, number, key))
                self._schedules[chain[-1]] = self.recipe.budget.schedule(rows, number, shards, slices)
        return chain

    def _finish(self, shard: int, prefix: str) -> None:
        """Go back to a shard's last sound stage, and run the rest."""
        chain = self.chains[shard]
        finished, snapshot = len(chain), None
        while finished and (snapshot := self._files.load(chain[finished - 1])) is None:
            finished -= 1
        for place in range(finished, len(chain)):
            log = partial(self._log, f"{prefix}shard_{shard}/", self._steps(chain[:place]))
            self._train(chain[place], snapshot, log, last=place == len(chain) - 1)
            # Reading it back makes an unbroken run and a resumed one the same computation.
            if (snapshot := self._files.load(chain[place])) is None:
                raise UnlearningError(
                    f"{self._files.path(chain[place])} does not hold what was written. Check the disk."
                )
        write_state(self._model.members[shard], snapshot.weights if snapshot else self._trainer.start(shard))
        self._platforms += snapshot.platforms if snapshot else []

    def _train(self, stage: Stage, before: Snapshot | None, log: Any, last: bool) -> None:
        rows, schedule = self._layout.through(stage.shard, stage.number), self._schedules[stage]
        if self._platform is None:
            self._platform = _platform(self._run.device) | {
                "seeded start": self._start,
                # A worker has one thread, so a transform may round differently there.
                "use of loader workers": rows.source.num_workers > 0 and torch.get_num_threads() > 1,
                "batches repeat": reads_repeatably(rows),
            }
        earlier = before.platforms if before else []
        platforms = earlier if self._platform in earlier else [*earlier, self._platform]
        began = time.perf_counter()
        weights, carried = self._trainer.train(stage, rows, schedule, before, log)
        self._files.save(stage, Snapshot(weights, {} if last else carried, platforms))
        self._done.append(stage)
        if self._run.trainer.progress_bar_callback:
            rank_zero_info(
                f"SISA: shard {stage.shard}, stage {stage.number}: {schedule.steps:,} steps on {len(rows):,} rows in "
                f"{time.perf_counter() - began:.1f} s"
            )

    def _turns(self) -> int:
        """In how many groups CPU ranks must work, one after another. More threads than cores are ruinously slow."""
        ranks, share = self._run.ranks, torch.get_num_threads()
        needed = -(-self._threads // share) if self._run.device.type == "cpu" else 1
        turns: int = min(max(ranks.gather(needed)), self._run.trainer.num_devices)
        if turns > 1:
            rank_zero_warn(
                f"SISA's stages run on {self._threads} threads, so that the number of ranks does not change the "
                f"result, and the ranks take turns. With `SISA(threads={share})` from the first `fit` on, they would "
                "all work at once."
            )
        return turns

    def _deal(self) -> list[int]:
        """Each shard's rank: the longest work first, to the rank with the least."""
        work = []
        for chain in self.chains:
            stored = [place + 1 for place, stage in enumerate(chain) if self._files.path(stage).exists()]
            work.append(self._steps(chain[max(stored, default=0) :]))
        loads, owners = [0] * self._run.ranks.size, [0] * len(work)
        for shard in sorted(range(len(work)), key=lambda shard: -work[shard]):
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


def _platform(device: torch.device) -> dict[str, Any]:
    on_host = device.type == "cpu"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {
        "device": torch.backends.cpu.get_cpu_capability() if on_host else name,
        "number of threads": torch.get_num_threads() if on_host else None,
        "matmul precision": torch.get_float32_matmul_precision(),
        "release of torch": str(torch.__version__),
        "kernels repeat": kernels_repeat(device),
    }


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.cpu() if torch.is_tensor(value) else value for name, value in state.items()}
