"""The driver of every method that fits a `LinearProbe` from cached features."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.needs import Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.heads.feature_pass import encode_rows
from lightning_unlearn.methods.heads.features import Positions, append_records
from lightning_unlearn.methods.heads.store import HeadState, HeadStore
from lightning_unlearn.methods.heads.task import Head, Release
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.records.idsets import contains
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.backbones import BACKBONE_FILE
from lightning_unlearn.store.state import Digests, combine, named_tensors, plain_name

_PUBLIC = "The backbone never saw the forgotten rows."
_ALONE = "Each row's features and target were computed from that row alone, with no statistics of other rows."


class CachedHead(Algorithm, Head):
    """Caches the features, keeps the files and erases forgotten rows. `head` computes the weights.

    Attributes:
        regresses: It takes floating-point targets as well as labels.
        epsilon: With `delta`, the most that a release may claim.
        noise_seed: Makes `Task.noise` repeatable, for tests.
    """

    needs = Needs(
        rows=Ability.COUNT | Ability.POSITION | Ability.REBATCH | Ability.EVEN,
        prepared=True,
        loop=Loop.OWN,
        reads_retained=False,
        reads_weights=False,
    )
    regresses = False
    epsilon = 0.0
    delta = 0.0
    noise_seed: int | None = None

    @property
    def head(self) -> Head:
        """The algorithm itself, unless it has a variant."""
        return self

    def untouched(self, model: LightningModule) -> Collection[str]:
        return model.public_names() if isinstance(model, LinearProbe) else ()

    def prepare(self, run: Run) -> Training:
        probe, rows = self._probe(run), run.counted
        for name, module in probe.backbone.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                raise UnlearningError(
                    f"The backbone's {name!r} is a BatchNorm without running statistics, so each row's features would "
                    "carry those of its batch. Use one that tracks them."
                )
        store = self._store(run)

        def count() -> int:
            unseen = store.unseen(rows.ids)
            return store.state.rows + int(contains(unseen, rows.ids).sum() - store.index().counts(unseen).sum())

        self.head.check_head(probe.num_classes, run.ranks.on_zero(count))
        return _Fit(self, run)

    def fit(self, run: Run) -> None:
        """Cache the rows that are new, and fit the head on all."""
        probe, rows, ranks = self._probe(run), run.counted, run.ranks
        if not run.history.facts.state:  # as DDP would: a backbone may have been drawn at random on each rank
            ranks.broadcast_(named_tensors(probe).values())
        run.before = Digests.of(probe)  # it may have been cast since the fit began
        old = store = self._own_store(run)
        key = run.noise_key(self.noise_seed, "fit", old.state.generation)
        ranks.on_zero(old.tidy)
        unseen = ranks.on_zero(lambda: old.unseen(rows.ids))
        new = rows.select(contains(unseen, rows.ids))
        if len(new) < len(rows):
            rank_zero_info(f"{len(rows) - len(new):,} rows have ids that are cached already, and are not read again.")
        try:
            if len(new):
                regression = self._cache(run, probe, new, old)
                store = ranks.on_zero(lambda: old.with_rows(new.ids, unseen, run.history.forgotten, regression))

            def fit() -> tuple[Release, HeadState]:
                removed = old.index().find(unseen)
                release = self.head.fit_head(store.task(removed, len(new), run.device, key))
                if not old.state.generation:
                    saved = {plain_name(name): value for name, value in probe.state_dict().items()}
                    public = {name: saved[name] for name in probe.public_names(saved)}
                    checkpoints.save(old.folder / BACKBONE_FILE, {"tensors": checkpoints.plain(public, [])})
                return self._keep(store, release, removed)

            release, state = ranks.on_zero(fit)
        except BaseException:
            if ranks.rank == 0:
                with suppress(OSError, UnlearningError):  # the next call tidies too
                    old.tidy()
            raise
        run.save_state(state.as_json())
        probe.head.assign(release.weight, release.form, release.spread, release.log_prior)
        ranks.on_zero(HeadStore(old.folder, state).tidy)

    def check(self, run: Run) -> Positions:
        if not run.history.facts.state:
            raise UnlearningError(f"No `fit` with {self.name} has finished in {run.lineage.folder}. Run one first.")
        store = self._own_store(run)

        def find() -> Positions:
            index = store.index()
            if store.cache.holds(np.setdiff1d(index.find(run.history.forgotten), store.state.erase).tolist()):
                raise UnlearningError(
                    f"The feature cache {store.cache.path} still holds forgotten rows, so it is an older copy. Restore "
                    "the lineage's folder as a whole, or let `Retrain` take over."
                )
            return index.find(run.removed)

        removed = run.ranks.on_zero(find)
        self.head.check_request(store.state.notes, store.state.probe["num_classes"], store.state.rows - len(removed))
        return removed

    def forget(self, run: Run, plan: Positions) -> Outcome:
        probe, store = self._probe(run), self._store(run)
        key = run.noise_key(self.noise_seed)

        def unlearn() -> tuple[Release, HeadState]:
            if store.cache.holds(store.state.erase):  # a fit was killed between its commit and its erasures
                store.tidy()
            task = store.task(plan, 0, run.device, key)
            release = self.head.unlearn_head(task)
            return self._keep(store, replace(release, cost={"passes": task.rows.passes} | release.cost), plan)

        release, state = run.ranks.on_zero(unlearn)
        probe.head.assign(release.weight, release.form, release.spread, release.log_prior)
        public = probe.public_names(run.before.each)
        run.assumptions += [_PUBLIC, _ALONE] if public else [_ALONE]
        if probe.feature_norm is not None:
            run.assumptions.append("`feature_norm` was not measured on the forgotten rows.")
        if state.seeded and self.noise_seed is None:
            run.assumptions.append("Earlier noise came from a fixed `noise_seed`, which nobody can know or guess.")
        return Outcome(
            release.parameters,
            release.reference,
            self.epsilon,
            self.delta,
            state=state.as_json(),
            obsolete=[store.folder / file for file in store.state.files.values() if file not in state.files.values()],
            leftovers=[store.folder / state.files[name] for name in release.leftovers],
            absent=public,
            cost=release.cost,
        )

    def tidy(self, run: Run) -> None:
        if state := HeadState.of(run.history.facts.state):
            run.ranks.on_zero(HeadStore(run.lineage.state, state).tidy)

    def _probe(self, run: Run) -> LinearProbe:
        if not isinstance(run.model, LinearProbe):
            raise UnlearningError(
                f"{self.name} fits the head of a LinearProbe, but the model is a {type(run.model).__name__}. Wrap a "
                "frozen backbone as `LinearProbe(backbone, num_features, num_classes)`."
            )
        if run.device.type == "mps":  # Lightning's default on a Mac
            raise UnlearningError(f"{self.name} computes in float64, which MPS lacks. Pass `accelerator='cpu'`.")
        return run.model

    def _store(self, run: Run) -> HeadStore:
        probe, state = self._probe(run), HeadState.of(run.history.facts.state)
        return HeadStore(run.lineage.state, state or HeadState(probe.settings, probe.width, self._backbone(run)))

    def _own_store(self, run: Run) -> HeadStore:
        """The lineage's files, if they were made by the probe that each rank holds."""
        settings, store = self._probe(run).settings, self._store(run)

        def compare() -> None:
            if changed := [f"{name}={value}" for name, value in store.state.probe.items() if settings[name] != value]:
                raise UnlearningError(f"The features were cached by a probe with {', '.join(changed)}. Use the same.")
            if store.state.backbone != self._backbone(run):
                raise UnlearningError(
                    "The backbone has changed since `fit`, or was cast to another precision, so the cached features "
                    "are not its own. Load a checkpoint of this lineage, or fit the new backbone with a new `dirpath`."
                )

        run.ranks.together(compare)
        return store

    def _backbone(self, run: Run) -> str:
        return combine({name: run.before.each[name] for name in self._probe(run).public_names(run.before.each)})

    def _cache(self, run: Run, probe: LinearProbe, rows: Rows, store: HeadStore) -> bool:
        """Append the rows' records to the cache, uncommitted, and say whether their targets are real values."""
        cache, regression = store.cache, store.state.regression if store.state.records else None
        for records in encode_rows(run, probe, rows):
            real = bool(records.dtype["target"].shape)
            if real and not self.regresses:
                raise UnlearningError(
                    f"{self.name} needs integer labels, but got floating-point targets. Use `.long()`."
                )
            if regression not in (None, real):
                raise UnlearningError("Some rows have integer labels and others real targets. Use one kind.")
            regression = real
            run.ranks.on_zero(lambda: append_records(cache.path, records))  # noqa: B023 - called at once

        def finish() -> None:
            now = Digests.of(probe).each
            if moved := [name for name in probe.public_names(now) if run.before.each.get(name) != now[name]]:
                raise UnlearningError(
                    f"The backbone changed its {first_few(moved)} while it read the rows, so it would keep a trace of "
                    "them. Freeze whatever it updates in eval mode, and initialise lazy modules before `fit`."
                )
            if run.ranks.rank == 0:
                cache.sync()

        run.ranks.together(finish)
        return bool(regression)

    def _keep(self, store: HeadStore, release: Release, removed: Positions) -> tuple[Release, HeadState]:
        """Write a release's files, and strip it to what the other ranks need."""
        state = replace(store.write(release, removed), seeded=store.state.seeded or self.noise_seed is not None)
        return replace(release, weight=release.weight.cpu(), keep={}), state


class HeadMethod(UnlearningCallback, CachedHead):
    """The base of the callbacks that are a head's algorithm."""


@dataclass
class _Fit(Training):
    algorithm: CachedHead
    run: Run

    def train(self) -> None:
        self.algorithm.fit(self.run)
