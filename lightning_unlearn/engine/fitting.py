"""What the callback does during `fit`: it records the rows, leaves out the forgotten ones, and stamps the model."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning import fit_loop, host, tuners
from lightning_unlearn._lightning.descent import own_optimizer
from lightning_unlearn._lightning.inner import noting_changed_flags
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn._lightning.signals import handling_alone, stopping_at_once
from lightning_unlearn.data.ids import check_scheme
from lightning_unlearn.data.several import is_several, why_unlisted
from lightning_unlearn.data.stream import StreamSource, refuse_unfollowed
from lightning_unlearn.data.wrappers import split_of
from lightning_unlearn.engine import locate, positions
from lightning_unlearn.engine.admission import admit, admit_trainer
from lightning_unlearn.engine.agreement import agree_on_rows, apart
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.attributes import Watch, record_attributes
from lightning_unlearn.engine.checks import ranks_of
from lightning_unlearn.engine.clean_checkpoint import keep_frozen
from lightning_unlearn.engine.commit import finish
from lightning_unlearn.engine.descent import Descent
from lightning_unlearn.engine.habits import Habits
from lightning_unlearn.engine.leftovers import steers_by_metrics
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.method import Method, algorithm_of
from lightning_unlearn.engine.naming import SAME_NAMES, UNNAMED, check_names, namings_of
from lightning_unlearn.engine.needs import Loop
from lightning_unlearn.engine.queued import barred_ids
from lightning_unlearn.engine.rehearsal import Rehearsal
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.streaming import SCHEME, Streaming
from lightning_unlearn.engine.training_data import pooled, screen, takes_several, training_rows, validation_without
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import Counts, Ids, merge
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.attributes import Attributes, figures_in
from lightning_unlearn.store.checkpoints import Stamp, set_stamp
from lightning_unlearn.store.state import Digests, named_modules


class Fitting:
    """One `fit`, from the callback's `setup` to its `teardown`."""

    def __init__(self, method: Method, trainer: Trainer, model: LightningModule) -> None:
        self.method, self.trainer, self.model = method, trainer, model
        self.algorithm = algorithm_of(method, model)
        self.needs, self.ranks = self.algorithm.needs, ranks_of(trainer)
        self.training: Training | None = None
        self.sources = Memory.of(trainer).sources = host.Sources.of(trainer)
        self.sources.model = model
        self.started: float | None = None
        self.descent: Descent | None = None
        self.watch = Watch(model)
        self.computed: list[str] = []  # figures from the set-up hooks, which may have read the data
        self._opened = self._stepping = False
        self.served: tuple[Ids, Counts] | None = None
        self.habits: Habits | None = None
        self.stack = ExitStack()
        self.stack.enter_context((stopping_at_once if self.needs.loop is Loop.OWN else handling_alone)(trainer))
        self.stack.enter_context(fit_loop.before_strategy_setup(trainer, self._open))
        if self.needs.loop is Loop.OWN:
            self.stack.enter_context(fit_loop.own_loop(trainer, self._train))
        elif self.needs.loop is Loop.UNSYNCED:
            self.stack.enter_context(fit_loop.without_ddp_wrapper(trainer))
        if optimizer := self.needs.optimizer:
            self.stack.enter_context(own_optimizer(model, lambda: optimizer(model.parameters())))

    def _prepared(self) -> Training:
        self.training = self.training or self.algorithm.prepare(self.run)
        return self.training

    def _train(self) -> None:
        self.before_batch()
        self._prepared().train()
        if self.descent:
            self.descent.after_steps()

    def before_batch(self) -> None:
        """What the hooks have set up by now stays, unless requests run them all again as a new training."""
        if self.descent:
            self.descent.before_step()
        if self._stepping:
            return
        self._stepping = True
        if self.needs.prepared or self.needs.reads_weights:
            self.computed += self.watch.excuse_setup()
        if self.started is not None:
            first = self.run.before if self.needs.prepared else None  # only the others compare weights across hooks
            self.ranks.on_zero(lambda: self._rehearse(first or Digests.of(self.model)))

    def _rehearse(self, digests: Digests) -> None:
        learnt = sorted({*self.run.history.facts.attributes, *self.watch.changes()})
        self.rehearsal.hold(self._prepared(), digests, learnt)

    def _open(self) -> None:
        trainer, model = self.trainer, self.model
        admit_trainer(self.algorithm, trainer, model)  # before a tuner can take a step
        tuners.note_finders(trainer, model)
        self.stack.enter_context(noting_changed_flags(trainer))
        digests = Digests.of(model)
        folder, history, self.is_new = self.ranks.on_zero(lambda: self._read(digests))
        self.run = Run(trainer, model, self.ranks, Lineage(folder), history, digests)
        self.run.stack, self.method.dirpath = self.stack, folder
        self.run.forgotten, self.descent = barred_ids(self.run, self.algorithm), Descent(self.run, self.needs)
        now = Attributes(model).values
        self.computed = [] if self.trainer.ckpt_path else [n for n in self.watch.changes() if figures_in(now.get(n))]
        self.watch = Watch(model, self.run.supplied)
        self.rehearsal = Rehearsal(self.run, self.needs)
        self._opened = True
        if not history.facts.swept:
            finish(self.method, self.algorithm, self.run)
        self.stack.enter_context(fit_loop.filtered_loaders(trainer, self._train_loader, self._val_loaders))
        if self.needs.loop is Loop.OWN:
            self._train_loader(self.sources.train_loader())

    def _read(self, digests: Digests) -> tuple[Path, History, bool]:
        method, trainer = self.method, self.trainer
        resumed = host.resumed_checkpoint(trainer)
        stamp = Stamp.of(resumed or self.model)
        path = str(trainer.ckpt_path) if resumed else None
        lineage = locate.find_lineage(method, trainer, stamp, [digests.weights], path)
        lineage = lineage or Lineage.numbered(locate.default_root(trainer))
        self.stack.enter_context(lineage.locked())
        history, behind = locate.read_lineage(lineage, stamp, [digests.weights])
        if history is None:
            return lineage.folder, History(Facts(method.name, {}, watched=not resumed, steered=bool(resumed))), True
        locate.check_owner(method.name, self.needs, history)
        if len(history.pending):
            raise UnlearningError(
                f"A request in {lineage.folder} was recorded but not finished. Call `trainer.unlearn([])` to finish it "
                "before any more training."
            )
        if history.requests and behind is None and not resumed:
            if self.needs.loop is not Loop.OWN:
                rank_zero_warn(
                    f"The ledger in {lineage.folder} does not know this model's weights. Forgotten rows are left out "
                    "of this fit, but if the weights come from an older model, their influence is still there."
                )
        # A request may leave the weights as they were. The rest of an older checkpoint is still not covered.
        elif (behind or 0) < history.requests or (resumed and stamp and stamp.requests < history.requests):
            raise UnlearningError(
                "This model is from before a recorded request, so it still carries the forgotten rows. Go on from "
                f"the clean checkpoint {lineage.checkpoint(history.requests)}, or a later one."
            )
        return lineage.folder, history, False

    def _train_loader(self, loader: Any) -> Any:
        run = self.run
        self.sources.built = loader
        changed = self.ranks.together(lambda: self._take_rows(loader))
        facts = run.history.facts
        assumed = agree_on_rows(run, self.needs, self.method.ids) + ([] if run.rows is None else apart(run.rows))
        facts.assumptions = [*dict.fromkeys(facts.assumptions + assumed)]
        if run.rows is not None:
            self.served = pooled(self.ranks, run.rows)
        admit(self.algorithm, run)
        batches = self._prepared().batches()
        if self.started is not None:  # the loaders are being reloaded
            self._record()
        if batches is not None:
            return batches
        if changed or run.rows is None:
            loader = run.loader()
        elif self.ranks.size > 1 and is_several(loader):  # Lightning would put its samplers into the user's own
            loader = host.map_loaders(lambda part: part, loader)
        return run.in_step(loader) if len(run.forgotten) or run.stream else loader

    def _take_rows(self, loader: Any) -> bool:
        run, facts = self.run, self.run.history.facts
        if loader is None:
            raise UnlearningError("`fit` got no training data. Pass `train_dataloaders=` or `datamodule=`.")
        if source := StreamSource.of(loader):
            run.stream = run.stream or Streaming(run, fitting=True)
            run.rows, run.opaque, self.served = None, run.stream.open(source, "the training data"), None
            return False
        refuse_unfollowed(host.loaders_in(loader), "the training data")
        if run.stream is not None:  # the loaders are being reloaded
            run.stream.record()
            run.stream = None
        rows = training_rows(loader, self.method.ids, several=takes_several(self.needs, run.history))
        run.rows, run.opaque, self.served = None, loader, None
        if rows is None:
            if len(run.forgotten):
                cause = why_unlisted(loader) or "the rows of its loaders have no ids"
                problem = f"Forgotten rows cannot be left out of this training data, because {cause}."
                if facts.tracked:
                    raise UnlearningError(f"{problem} Use one DataLoader over a map-style data set.")
                rank_zero_warn(f"{problem} Make sure that it holds none.")
                run.opaque = screen(loader, run, self.method.ids, None, "the training data")
            return False
        check_scheme(rows.scheme, facts.scheme, "the training data")
        if check_names(run.history, rows, self.method.ids, "the training data"):
            facts.assumptions += [] if SAME_NAMES in facts.assumptions else [SAME_NAMES]
        memory = Memory.of(self.trainer)
        if facts.scheme is None:
            memory.roots = rows.roots
            if apart(rows) and not len(run.forgotten) and positions.repeats_rows(rows.roots, rows.source):
                rank_zero_warn(
                    "Two of the loaders have the same rows in different data sets, so A POSITION WOULD FORGET ONLY "
                    "ONE COPY of a row. Give the callback `ids=`, with one id for all the copies."
                )
        elif positions.swapped(run.history, memory.roots, rows.roots):
            if len(run.forgotten) or self.needs.prepared:
                raise positions.other_rows()
            memory.roots = rows.roots
        elif not positions.in_known_order(run.history, memory.roots, rows.roots):
            counts_on_order = len(run.forgotten) or self.needs.prepared
            if counts_on_order and positions.reordered(run.history, rows.roots, run.forgotten, like=loader):
                raise positions.other_rows()
            facts.assumptions += [] if positions.SAME_ORDER in facts.assumptions else [positions.SAME_ORDER]
        run.rows, run.opaque = rows.without(run.forgotten) if len(run.forgotten) else rows, None
        if len(rows) and not len(run.rows):
            raise UnlearningError("Every row of this training data has been forgotten. Nothing is left to train on.")
        if rows.scheme.positions and self.started is None:
            facts.marks, facts.split_of = positions.mark(rows.roots, run.rows.ids, loader), split_of(rows.roots)
        if len(run.rows) < len(rows) and not self.needs.prepared:
            run.assumptions += run.rows.sampler_assumptions()
        return len(run.rows) < len(rows)

    def _val_loaders(self, loaders: Any) -> Any:
        self.sources.built_val, rows = loaders, self.run.rows
        known = rows.roots if rows is not None else None
        return validation_without(self.run, lambda: loaders, self.method.ids, known)()

    def note_start(self) -> None:
        """The model is now as training will find it: cast, and the same on every rank."""
        model, facts = self.model, self.run.history.facts
        facts.eval_modules = [name for name, module in named_modules(model).items() if not module.training]
        if self.habits is not None:  # a tuner's steps came first
            return
        if self.descent:
            self.descent.note_cast()
        if self.is_new:
            unchanged = self.ranks.size == 1 and not host.casts(self.trainer)
            self.run.before = self.run.before if unchanged else Digests.of(model)
            facts.start_digests = self.run.before.each
        self.habits = Habits(self.run, self.is_new)
        self.run.first_values = self.algorithm.copy_first_values(self.run) if self.ranks.rank == 0 else None

    def begin(self) -> None:
        """Record the fit. One that stops short of this point leaves the ledger and its certificate as they were."""
        run = self.run
        if self.habits is None:  # a tuner that comes before this callback
            self.note_start()
        if self.needs.loop is not Loop.OWN:
            self._record()
        else:
            run.record_fit = self._record
            if self.is_new:
                self.ranks.on_zero(lambda: run.lineage.ledger.create(run.history))
                self.is_new = False
        set_stamp(self.model, Stamp(run.history.facts.lineage, run.history.requests, str(run.lineage.folder)))
        self.started = time.perf_counter()
        hooks = {"before_checkpoint": self.note_attributes, "on_checkpoint": self.descent and self.descent.note}
        self.stack.enter_context(shadowed(Memory.of(self.trainer), **hooks))
        self._prepared().begin()

    def _record(self) -> None:
        history, ledger, rows = self.run.history, self.run.lineage.ledger, self.run.rows
        facts, stream = history.facts, self.run.stream
        if facts.method != self.method.name:  # the other method's state no longer fits the weights
            facts.method, facts.state = self.method.name, {}
        facts.tracked &= rows is not None or stream is not None
        facts.callback = self.method.token
        facts.finders |= tuners.finders_of(self.trainer, self.model)
        facts.steered |= steers_by_metrics(self.trainer)
        trained = None
        if rows is not None and self.served is not None:
            facts.scheme = rows.scheme.after(facts.scheme)
            facts.namings = [*dict.fromkeys(facts.namings + namings_of(rows, self.method.ids))]
            merged = merge([(history.trained, history.counts), self.served])
            if not (np.array_equal(merged[0], history.trained) and np.array_equal(merged[1], history.counts)):
                trained = history.trained, history.counts = merged
        elif stream is not None:
            facts.scheme, facts.stream_key = facts.scheme or SCHEME, facts.stream_key or stream.source.key
            facts.namings = [*dict.fromkeys(facts.namings + [UNNAMED] * (stream.source.key is None))]
            trained = stream.news() if self.needs.loop is Loop.OWN else None
        names: tuple[str, ...] = ("method", "state", "tracked", "callback", "scheme", "eval_modules", "assumptions")
        names += ("marks", "split_of", "finders", "steered", "frozen", "constants", "namings", "stream_key")
        changes = {name: getattr(facts, name) for name in names}
        self.ranks.on_zero(lambda: ledger.create(history) if self.is_new else ledger.record_fit(trained, **changes))
        self.is_new = False

    def note_attributes(self) -> None:
        """Before a checkpoint or after a failure, from which a later fit may go on. It needs no other rank."""
        learnt = self.watch.note() if self._opened else {}
        if self.started is not None and self.ranks.rank == 0:
            self._record_stream()
            record_attributes(self.run, learnt)

    def _record_stream(self) -> None:
        if self.run.stream is not None and self.needs.loop is not Loop.OWN:  # there, the ids go with the state
            self.run.stream.record()

    def end(self) -> None:
        """Note the final weights, by which a model without a stamp is known again."""
        learnt = self.ranks.gather(self.watch.note() if self._opened else {})
        habits = self.habits
        if self.started is None or habits is None:
            return
        habits.note_flags()
        run, seconds = self.run, time.perf_counter() - self.started
        self._prepared().end()
        if run.stream is not None:
            run.stream.share()

        def record() -> None:
            facts = run.history.facts
            self._record_stream()
            digests = Digests.of(self.model)
            if self.descent:
                self.descent.note(digests)
            keep_frozen(run, digests)
            # Untrained weights would make every equally seeded new model look like one of this lineage.
            weights = {} if digests.each == facts.start_digests else {digests.weights: run.history.requests}
            steps = max(facts.logged_steps, host.logged_steps(self.trainer), run.step)
            record_attributes(run, {name: kept for changes in reversed(learnt) for name, kept in changes.items()})
            run.lineage.ledger.update(
                weights=weights,
                training_seconds=facts.training_seconds + seconds,
                logged_steps=steps,
                stream_varies=facts.stream_varies or bool(run.stream and not run.stream.whole),
                learnt_attributes=sorted({*facts.learnt_attributes, *self.computed}),
                steered=facts.steered or steers_by_metrics(self.trainer),
                constants=habits.constants(digests),
            )
            self._rehearse(digests)

        self.ranks.on_zero(record)
