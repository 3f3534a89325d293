"""One request on one rank: resolve the ids, check, record, run the method, certify and commit."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning import host
from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.signals import stopping_at_once
from lightning_unlearn.data.rows import Rows, dataset_of
from lightning_unlearn.data.wrappers import split_of
from lightning_unlearn.engine import locate
from lightning_unlearn.engine.agreement import apart
from lightning_unlearn.engine.attributes import reset_attributes, watched_request
from lightning_unlearn.engine.checks import check_callbacks, ranks_of
from lightning_unlearn.engine.classes import check_classes
from lightning_unlearn.engine.commit import commit, finish, load_clean
from lightning_unlearn.engine.comparison import Comparison, Metrics
from lightning_unlearn.engine.forget_ids import listed_ids
from lightning_unlearn.engine.habits import note_written_constants
from lightning_unlearn.engine.loading import load_model
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.method import Method, algorithm_of
from lightning_unlearn.engine.naming import namings_of
from lightning_unlearn.engine.needs import Loop
from lightning_unlearn.engine.queued import close_tickets
from lightning_unlearn.engine.randomness import drawing_anew
from lightning_unlearn.engine.rowless import GivenData
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.engine.scope import Arguments, Scope
from lightning_unlearn.engine.stamping import record_checkpoint
from lightning_unlearn.engine.training_data import pooled, takes_several, training_rows
from lightning_unlearn.engine.withdrawal import Withdrawal
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import Counts, Ids, contains, merge, tally, union
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import Stamp
from lightning_unlearn.store.state import Digests, scrub_model


@dataclass
class Result:
    """What the caller needs of a finished request."""

    certificate: Certificate
    stamp: Stamp
    cost: dict[str, Any]
    reset: list[str]
    metrics: Metrics


class Request:
    """The way from the arguments to a certificate. Until `_record`, nothing is stored."""

    def __init__(self, method: Method, trainer: Trainer, model: LightningModule, arguments: Arguments) -> None:
        self.method, self.trainer, self.model, self.arguments = method, trainer, model, arguments
        self.algorithm = algorithm_of(method, model)
        self.checkpoint: str | None = None
        self.stack = ExitStack()

    def serve(self) -> Result:
        """Run on every rank, once the processes are up."""
        method, needs, trainer, sources = self.method, self.algorithm.needs, self.trainer, self.arguments.sources
        trainer.strategy.setup_environment()
        self.ranks = ranks = ranks_of(trainer)
        self.started = time.perf_counter()  # as for a fit, starting the processes is not counted
        with stopping_at_once(trainer), self.stack:
            self.stack.enter_context(host.staged(trainer, self.model, sources, with_data=needs.reads_retained))
            Memory.of(trainer)
            stamp, digests = ranks.together(self._load)
            folder, history, self.behind = ranks.on_zero(lambda: self._open(stamp))
            self.adopting = history is None
            loader = sources.train_loader() if needs.reads_retained else sources.built
            if not needs.forgets_rows and dataset_of(sources.train) is not None:
                loader = sources.train  # for its ids alone
            listed = needs.reads_retained or (self.adopting and not needs.forgets_rows)
            several = takes_several(needs, history)
            rows = ranks.together(lambda: training_rows(loader, method.ids, several=several) if listed else None)
            if history is None:
                served = pooled(ranks, rows)
                history = ranks.on_zero(lambda: self._adopt(rows, served, digests))
            self.run = run = Run(trainer, self.model, ranks, Lineage(folder), history, digests, stack=self.stack)
            run.step = max(history.facts.logged_steps, host.logged_steps(trainer))
            if unswept := not history.facts.swept:
                finish(method, self.algorithm, run)

            kind = Withdrawal if needs.forgets_rows else GivenData
            scope = kind(method, needs, run, self.arguments, loader, rows, self.adopting, self.behind, unswept)
            if not scope.resolve():
                self._record(scope)
                if scope.new and history.facts.method == method.name:  # a killed fit may have stored those rows
                    self.algorithm.tidy(run)
                return self._result(self._latest_certificate(), {}, {})
            self.comparison = Comparison(scope, self.algorithm.untouched(self.model))
            self.comparison.measure("before")
            if needs.forgets_rows:
                reset_attributes(run, trains=needs.reads_retained)
            with drawing_anew(run, sources, reads_rows=needs.reads_retained):
                plan = self.algorithm.check(run)
                if needs.forgets_rows and (needs.reads_retained or needs.loop is not Loop.OWN):  # or it has the labels
                    ranks.on_zero(lambda: check_classes(run, loader, method.ids))
                self._record(scope)
                outcome = self._forget(plan)
            return self._commit(scope.claim(outcome))

    def _load(self) -> tuple[Stamp | None, Digests]:
        loaded = load_model(self.trainer, self.model, self.arguments.ckpt_path, self.arguments.weights_only)
        check_callbacks(callbacks_of(self.trainer), self.model)
        self.checkpoint, self.weights = loaded.checkpoint, loaded.weights
        return loaded.stamp, loaded.digests

    def _open(self, stamp: Stamp | None) -> tuple[Path, History | None, int | None]:
        method, needs = self.method, self.algorithm.needs
        lineage = locate.find_lineage(method, self.trainer, stamp, self.weights, self.checkpoint)
        if lineage is None:
            locate.check_owner(method.name, needs, None)
            raise UnlearningError(
                f"No ledger under {locate.default_root(self.trainer)} knows this model. If it was trained with an "
                "unlearning callback, give its folder as `dirpath`, or a checkpoint as `ckpt_path`. To adopt a model "
                "trained without one, give a new folder as `dirpath`, and use that folder for all its requests."
            )
        if lineage.ledger.exists():
            self.stack.enter_context(lineage.locked())
        history, behind = locate.read_lineage(lineage, stamp, self.weights)
        locate.check_owner(method.name, needs, history)
        if history is not None and behind is None and needs.reads_weights:
            raise UnlearningError(
                f"The ledger in {lineage.folder} does not know this model's weights. Pass one of its checkpoints as "
                "`ckpt_path`, or check `dirpath`. Retrain needs no weights."
            )
        return lineage.folder, history, behind

    def _adopt(self, rows: Rows | None, served: tuple[Ids, Counts], digests: Digests) -> History:
        scheme = None if rows is None else rows.scheme
        facts = Facts(self.method.name, digests.each, scheme=scheme, adopted=True)
        facts.namings = namings_of(rows, self.method.ids)
        facts.split_of = split_of(rows.roots) if rows is not None and rows.scheme.positions else None
        facts.assumptions.append("The model was trained without this library, and no earlier request is outstanding.")
        facts.assumptions += [] if rows is None else apart(rows)
        history = History(facts)
        if self.arguments.trained_ids is not None:
            history.trained, history.counts = tally(listed_ids("trained_ids", self.arguments.trained_ids, scheme))
            facts.assumptions.append("`trained_ids` lists the rows that the model was trained on.")
            if rows is not None:  # a manifest may name each participant once
                listed = contains(history.trained, served[0])
                given = served[0][listed], served[1][listed]
                history.trained, history.counts = merge([(history.trained, history.counts), given])
        elif rows is not None:
            history.trained, history.counts = served
            facts.assumptions.append("The training data given at adoption is what the model was trained on.")
        else:
            facts.tracked = False
        return history

    def _record(self, scope: Scope) -> None:
        history, lineage = self.run.history, self.run.lineage

        def write() -> None:
            if self.adopting:
                self.stack.enter_context(lineage.locked())
                if lineage.ledger.exists():
                    raise UnlearningError(f"Another process has just started a ledger in {lineage.folder}. Try again.")
                lineage.ledger.create(history, self.weights)
            elif scope.untracks:
                lineage.ledger.update(tracked=False, scheme=None)
            if self.checkpoint is not None:
                record_checkpoint(lineage, self.checkpoint, {})
            if scope.new:
                lineage.ledger.record_requests(scope.new)

        self.ranks.on_zero(write)
        history.pending = union([history.pending, *(part.ids for part in scope.new if part.status == "pending")])
        history.pending_request_id = scope.request_id

    def _latest_certificate(self) -> Certificate:
        """The answer to a request that removes no row from the model."""
        run, history = self.run, self.run.history
        certificate = history.certificate
        if certificate is None:
            raise UnlearningError(
                "None of these ids is recorded as trained on, so there is nothing to certify. They are noted, and will "
                "be kept out of later training."
            )
        if not certificate.forgets_rows:
            raise UnlearningError(
                f"No row of this request is left to forget, but {certificate.method} has changed the model since, and "
                "its record says nothing about rows. `lightning-unlearn history --id` gives each row's certificate."
            )
        clean = history.facts.checkpoint_weights in self.ranks.broadcast(self.weights)
        if not clean and self.behind == history.requests:
            raise UnlearningError(
                "No row of this request is still in the model, but the model has changed since the latest certificate, "
                f"which is for {run.lineage.checkpoint(history.requests)}. The request is recorded. For a "
                "certificate of the weights in hand, call `trainer.certify()`."
            )
        if not all(self.ranks.gather(run.before.model == certificate.model_digest)):
            reset_attributes(run)
            load_clean(run)
            self.ranks.together(lambda: certificate.verify(run.model))
        scrub_model(run.model)
        return certificate

    def _forget(self, plan: Any) -> Outcome:
        run = self.run
        self.ranks.on_zero(run.lineage.clear_scratch)
        self.trainer.callback_metrics.clear()  # the old run's, which a hook might put into the clean checkpoint
        if not self.algorithm.needs.reads_retained:
            return self.algorithm.forget(run, plan)
        with watched_request(run, model_has_run=self.arguments.model_has_run):
            return self.algorithm.forget(run, plan)

    def _commit(self, outcome: Outcome) -> Result:
        run = self.run
        scrub_model(run.model)
        note_written_constants(run)
        cost = outcome.cost | {"seconds": time.perf_counter() - self.started - self.comparison.seconds}
        cost["seconds"] += outcome.cost.get("seconds", 0.0)
        if run.history.facts.training_seconds:
            cost["training_seconds"] = run.history.facts.training_seconds
            cost["share_of_training"] = cost["seconds"] / cost["training_seconds"]
        cost = self.ranks.broadcast(cost)
        certificate = commit(self.method, self.algorithm, run, outcome, cost)
        self.ranks.on_zero(lambda: close_tickets(run))
        figures = {**certificate.parameters, "epsilon": certificate.epsilon, "delta": certificate.delta, **cost}
        figures["num_forgotten"] = certificate.num_forgotten
        run.log({name: value for name, value in figures.items() if isinstance(value, int | float)})
        self.comparison.measure("after")
        if compared := self.comparison.figures():
            run.log(compared)
        for logger in self.trainer.loggers:
            logger.finalize("success")
        return self._result(certificate, cost, self.comparison.metrics)

    def _result(self, certificate: Certificate, cost: dict[str, Any], metrics: Metrics) -> Result:
        history = self.run.history
        return Result(
            certificate,
            Stamp(history.facts.lineage, history.requests, str(self.run.lineage.folder)),
            cost,
            self.run.reset,
            metrics,
        )
