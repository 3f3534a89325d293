"""The driver of every method that fits a `LinearProbe` from cached features."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from tempfile import TemporaryFile

import numpy as np
from lightning.pytorch import LightningModule
from torch import nn

from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.admission import admit_ids
from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.classes import Labels, samples, warn_of_classes
from lightning_unlearn.engine.needs import Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.clipping import working_device
from lightning_unlearn.mechanisms.fixed_point import DIGIT_SCALES, memory_problem
from lightning_unlearn.mechanisms.seeding import seeded
from lightning_unlearn.methods.heads.caching import Caching
from lightning_unlearn.methods.heads.encoder import Encoder
from lightning_unlearn.methods.heads.features import FeatureRows, Records
from lightning_unlearn.methods.heads.format_1 import upgraded
from lightning_unlearn.methods.heads.health import Health
from lightning_unlearn.methods.heads.store import Change, HeadState, HeadStore
from lightning_unlearn.methods.heads.stream_pass import encode_stream, why_unread
from lightning_unlearn.methods.heads.task import Head, Release
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.records.idsets import Ids, contains, without
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.backbones import BACKBONE_FILE
from lightning_unlearn.store.state import Digests, combine, named_tensors, plain_name

_PUBLIC = "The backbone never saw the forgotten rows."
_ALONE = "Each row's features and target were computed from that row alone, with no statistics of other rows."
_UNREAD = (
    "The rows that a `fit` found in the cache, and did not read again or found within rounding of their records, had "
    "not changed since they were cached."
)
_UNCONFIRMED = "The features that release 0.1 cached were undamaged when they got their checksums."


class CachedHead(Algorithm, Head):
    """Caches the features, keeps the files and erases forgotten rows. `head` computes the weights.

    Attributes:
        regresses: It takes floating-point targets as well as labels.
        multilabel: It takes a flag for each output as well.
        square_bytes: The least memory that it needs for each entry of a square matrix as wide as the features.
        epsilon: With `delta`, the most that a release may claim.
        noise_seed: Makes `Task.noise` repeatable, for tests.
    """

    needs = Needs(
        rows=Ability.COUNT | Ability.POSITION | Ability.REBATCH,
        streams=True,
        prepared=True,
        loop=Loop.OWN,
        fits_from_state=True,
        reads_retained=False,
        reads_weights=False,
    )
    regresses = False
    multilabel = False
    square_bytes = 0
    epsilon = 0.0
    delta = 0.0
    noise_seed: int | None = None

    @property
    def head(self) -> Head:
        """The algorithm itself, unless it has a variant."""
        return self

    def caches_raw(self, probe: LinearProbe) -> bool:
        """Whether it needs the backbone's features as they are, and not as rows of norm 1."""
        return False

    def check_store(self, state: HeadState) -> None:
        """Refuse a cache whose targets it cannot take. A first fit asks again once it has read some."""
        if state.regression and not self.regresses:
            raise UnlearningError(f"{self.name} needs integer labels, but got floating-point targets. Use `.long()`.")
        if state.multilabel and not self.multilabel:
            raise UnlearningError(
                f"{self.name} needs one integer label for each row, but got a flag for each class. Use `Ridge` for "
                "several labels a row, or `.argmax(1)` for one."
            )

    def untouched(self, model: LightningModule) -> Collection[str]:
        return model.public_names() if isinstance(model, LinearProbe) else ()

    def prepare(self, run: Run) -> Training:
        probe = self._probe(run)
        for name, module in probe.backbone.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                raise UnlearningError(
                    f"The backbone's {name!r} is a BatchNorm without running statistics, so each row's features would "
                    "carry those of its batch. Use one that tracks them."
                )
        run.ranks.on_zero(lambda: self._check_memory(self._store(run).state.width))
        if run.stream is None:
            self._check_rows(run, run.counted.ids)
        elif problem := why_unread(run.stream.source):
            raise UnlearningError(f"{self.name} cannot take this stream's samples one by one: {problem}.")
        return _Fit(self, run)

    def _check_rows(self, run: Run, ids: Ids) -> None:
        def count() -> int:
            unseen = (store := self._store(run)).unseen(ids)
            return store.state.rows + int(contains(unseen, ids).sum() - store.index().counts(unseen).sum())

        self.head.check_head(self._probe(run).num_classes, run.ranks.on_zero(count))

    def fit(self, run: Run) -> None:
        """Cache the rows that are new or have changed, and fit the head on all."""
        probe, ranks = self._probe(run), run.ranks
        if not run.history.facts.state:  # as DDP would: a backbone may have been drawn at random on each rank
            ranks.broadcast_(named_tensors(probe).values())
        run.before = Digests.of(probe)  # it may have been cast since the fit began
        old = self._own_store(run)
        key = run.noise_key(self.noise_seed, "fit", old.state.generation)
        with _undone_on_failure(run, old), seeded(probe.seed, run.device):
            if run.stream is None:
                release, state = self._fit_rows(Encoder(run, probe, run.counted, old.state.raw), old, key)
            else:
                release, state = self._fit_stream(run, old, key)
        run.save_state(state.as_json())
        probe.head.assign(release.weight, release.form, release.spread, release.log_prior)
        ranks.on_zero(HeadStore(old.folder, state).tidy)

    def _fit_rows(self, encoder: Encoder, old: HeadStore, key: bytes) -> tuple[Release, HeadState]:
        run, ranks, forgotten = encoder.run, encoder.run.ranks, encoder.run.history.forgotten
        health, caching, waiting = Health(old, forgotten), Caching(encoder, old), without(run.forgotten, forgotten)
        due = caching.due(ranks.on_zero(health.damaged_ids))
        change = ranks.on_zero(lambda: health.change(self.head, due, fitting=True))
        caching.store = ranks.on_zero(lambda: upgraded(caching.store, change))
        new = caching.append(due, self.check_store)
        ranks.together(lambda: self._check_frozen(run))

        def fit() -> tuple[Release, HeadState]:
            store = caching.store.with_rows(new.ids, due, forgotten) if len(new) else caching.store
            task, queued = store.task(change, len(new), working_device(run.device), key), health.index.find(waiting)
            withheld = replace(task.removed, count=len(queued), only=queued) if len(queued) else None
            task = replace(task, fitting=True, withheld=withheld)
            return self._keep(encoder.probe, store, change, lambda: self.head.fit_head(task))

        return ranks.on_zero(fit)

    def _fit_stream(self, run: Run, old: HeadStore, key: bytes) -> tuple[Release, HeadState]:
        def check(records: Records) -> None:
            rows = FeatureRows(records, len(records))
            self.check_store(replace(old.state, regression=rows.regression, multilabel=rows.multilabel))

        def fit() -> tuple[Release, HeadState]:
            assert stored is not None
            admit_ids(self, stored.run, stored.rows.ids)
            self._check_rows(stored.run, stored.rows.ids)
            return self._fit_rows(stored, old, key)

        with TemporaryFile(dir=run.lineage.folder) if run.ranks.rank == 0 else nullcontext() as file:
            stored = encode_stream(run, self._probe(run), old.state.raw, file, check)
            run.ranks.together(lambda: self._check_frozen(run))
            return run.ranks.on_zero(fit)

    def check(self, run: Run) -> Change:
        if not run.history.facts.state:
            raise UnlearningError(f"No `fit` with {self.name} has finished in {run.lineage.folder}. Run one first.")
        store = self._own_store(run)
        change = run.ranks.on_zero(lambda: Health(store, run.history.forgotten).change(self.head, run.removed))
        retained = store.state.rows - len(change.removed)
        self.head.check_request(store.state.notes, store.state.probe["num_classes"], retained)
        run.ranks.on_zero(lambda: _check_classes(store, change))
        return change

    def forget(self, run: Run, plan: Change) -> Outcome:
        probe, store = self._probe(run), self._store(run)
        key = run.noise_key(self.noise_seed)

        def unlearn() -> tuple[Release, HeadState]:
            current = upgraded(store, plan)
            task = current.task(plan, 0, working_device(run.device), key)
            release, state = self._keep(probe, current, plan, lambda: self.head.unlearn_head(task))
            return replace(release, cost={"passes": task.rows.passes} | release.cost), state

        with _undone_on_failure(run, store):
            release, state = run.ranks.on_zero(unlearn)
        probe.head.assign(release.weight, release.form, release.spread, release.log_prior)
        public = probe.public_names(run.before.each)
        run.assumptions += [_PUBLIC, _ALONE] if public else [_ALONE]
        if probe.feature_norm is not None:
            run.assumptions.append("`feature_norm` was not measured on the forgotten rows.")
        if state.seeded and self.noise_seed is None:
            run.assumptions.append("Earlier noise came from a fixed `noise_seed`, which nobody can know or guess.")
        run.assumptions += [_UNREAD] * state.unread + [_UNCONFIRMED] * state.unconfirmed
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
        state = HeadState.of(run.history.facts.state) or HeadState({}, 0, "")  # a first fit may have been killed
        run.ranks.on_zero(HeadStore(run.lineage.state, state).tidy)

    def _probe(self, run: Run) -> LinearProbe:
        if not isinstance(run.model, LinearProbe):
            raise UnlearningError(
                f"{self.name} fits the head of a LinearProbe, but the model is a {type(run.model).__name__}. Wrap a "
                "frozen backbone as `LinearProbe(backbone, num_features, num_classes)`."
            )
        return run.model

    def _store(self, run: Run) -> HeadStore:
        probe, state = self._probe(run), HeadState.of(run.history.facts.state)
        raw = self.caches_raw(probe)
        width = len(DIGIT_SCALES) * probe.num_features + 1 if raw else probe.width
        return HeadStore(run.lineage.state, state or HeadState(probe.settings, width, self._backbone(run), raw=raw))

    def _own_store(self, run: Run) -> HeadStore:
        """The lineage's files, if they were made by the probe that each rank holds."""
        settings, store = self._probe(run).settings, self._store(run)

        def compare() -> None:
            if changed := [f"{name}={value}" for name, value in store.state.probe.items() if settings[name] != value]:
                raise UnlearningError(f"The features were cached by a probe with {', '.join(changed)}. Use the same.")
            if store.state.raw != self.caches_raw(self._probe(run)):
                raise UnlearningError(
                    f"The features were cached for `standardize={store.state.raw}`. Use the same, or a new `dirpath`."
                )
            self.check_store(store.state)
            if store.state.backbone != self._backbone(run):
                raise UnlearningError(
                    "The backbone has changed since `fit`, or was cast to another precision, so the cached features "
                    "are not its own. Load a checkpoint of this lineage, or fit the new backbone with a new `dirpath`."
                )

        run.ranks.together(compare)
        return store

    def _backbone(self, run: Run) -> str:
        return combine({name: run.before.each[name] for name in self._probe(run).public_names(run.before.each)})

    def _check_memory(self, width: int) -> None:
        if problem := memory_problem(width, self.square_bytes):
            raise UnlearningError(f"{problem} Or use `NearestCentroid` or `NaiveBayes`, which take any width.")

    def _check_frozen(self, run: Run) -> None:
        probe = self._probe(run)
        now = Digests.of(probe).each
        if moved := [name for name in probe.public_names(now) if run.before.each.get(name) != now[name]]:
            raise UnlearningError(
                f"The backbone changed its {first_few(moved)} while it read the rows, so it would keep a trace of "
                "them. Freeze whatever it updates in eval mode, and initialise lazy modules before `fit`."
            )

    def _keep(
        self, probe: LinearProbe, store: HeadStore, change: Change, solve: Callable[[], Release]
    ) -> tuple[Release, HeadState]:
        """Make a release, write its files, and strip it to what the other ranks need."""
        with ThreadPoolExecutor(1) as reader:
            has_backbone = reader.submit(lambda: BACKBONE_FILE in store.state.checksums and store.intact(BACKBONE_FILE))
            release = solve()
        dtype = probe.head.weight.dtype
        if not all(part.to(dtype).isfinite().all() for part in (release.weight, release.spread) if part is not None):
            raise UnlearningError(
                f"The head's weights are not finite in {dtype}, so nothing is certified. Use a larger `weight_decay`, "
                "smaller targets, or more precision."
            )
        if not has_backbone.result():  # the one in hand has been checked
            saved = {plain_name(name): value for name, value in probe.state_dict().items()}
            public = checkpoints.plain({name: saved[name] for name in probe.public_names(saved)}, [])
            checksum = checkpoints.save(store.folder / BACKBONE_FILE, {"tensors": public})
            store = store.but(checksums=store.state.checksums | {BACKBONE_FILE: checksum})
        state = replace(store.write(release, change), seeded=store.state.seeded or self.noise_seed is not None)
        return replace(release, weight=release.weight.cpu(), keep={}), state


def _check_classes(store: HeadStore, change: Change) -> None:
    if not (store.state.regression or store.state.multilabel):
        records, erased = store.cache.records(), change.erased

        def retained(sample: slice) -> Labels:
            places = np.setdiff1d(np.arange(*sample.indices(len(records))), erased, assume_unique=True)
            return np.asarray(records["target"][places[records["present"][places]]])

        warn_of_classes(records["target"][change.removed], map(retained, samples(len(records))))


@contextmanager
def _undone_on_failure(run: Run, store: HeadStore) -> Iterator[None]:
    """Delete what failed work wrote. An interrupt is like a kill, and leaves the pass for the next fit to resume."""
    try:
        yield
    except Exception:
        if run.ranks.rank == 0:
            with suppress(OSError, UnlearningError):  # the next call tidies too
                store.tidy()
        raise


class HeadMethod(UnlearningCallback, CachedHead):
    """The base of the callbacks that are a head's algorithm."""


@dataclass
class _Fit(Training):
    algorithm: CachedHead
    run: Run

    def train(self) -> None:
        self.algorithm.fit(self.run)
