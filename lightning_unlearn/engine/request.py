"""One request on one rank: resolve the ids, check, record, run the method, certify and commit."""

import os
import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import Dataset

from lightning_unlearn._lightning import host
from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn.data.ids import Roots
from lightning_unlearn.data.rows import Rows, dataset_of
from lightning_unlearn.engine import locate, positions, rowless, training_data
from lightning_unlearn.engine.checks import check_callbacks, ranks_of
from lightning_unlearn.engine.commit import commit, finish, load_clean
from lightning_unlearn.engine.forget_ids import forget_ids, listed_ids
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.stamping import record_checkpoint
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import NO_IDS, Ids, contains, merge, name_some, tally, union, without
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import Stamp
from lightning_unlearn.store.state import Digests, named_tensors, scrub_model


@dataclass
class Arguments:
    """What `trainer.unlearn` was given, beside the model."""

    forget: Any
    sources: host.Sources
    ckpt_path: str | os.PathLike[str] | None
    weights_only: bool | None
    retain: Any
    trained_ids: Any
    missing: str
    request_id: str | None
    validation: Any  # as given to this very call


@dataclass
class Result:
    """What the caller needs of a finished request."""

    certificate: Certificate
    stamp: Stamp
    cost: dict[str, Any]


class Request:
    """The way from the arguments to a certificate. Until `_record`, nothing is stored."""

    def __init__(self, method: Method, trainer: Trainer, model: LightningModule, arguments: Arguments) -> None:
        self.method, self.trainer, self.model, self.arguments = method, trainer, model, arguments
        self.checkpoint: str | None = None
        self.stack = ExitStack()

    def serve(self) -> Result:
        """Run on every rank, once the processes are up."""
        method, trainer, sources = self.method, self.trainer, self.arguments.sources
        trainer.strategy.setup_environment()
        self.ranks = ranks = ranks_of(trainer)
        self.started = time.perf_counter()  # as for a fit, starting the processes is not counted
        with self.stack:
            self.stack.enter_context(host.staged(trainer, self.model, sources, with_data=method.reads_retained))
            Memory.of(trainer)
            stamp, digests = ranks.together(self._load)
            folder, history, self.behind = ranks.on_zero(lambda: self._open(stamp))
            self.adopting = history is None
            loader = sources.train_loader() if method.reads_retained else sources.built
            if not method.forgets_rows and dataset_of(sources.train) is not None:
                loader = sources.train  # for its ids alone
            listed = method.reads_retained or (self.adopting and not method.forgets_rows)
            rows = ranks.together(lambda: training_data.rows_of(loader, method.ids) if listed else None)
            history = history or ranks.on_zero(lambda: self._adopt(rows, digests))
            self.run = run = Run(trainer, self.model, ranks, Lineage(folder), history, digests)
            run.step = max(history.facts.logged_steps, host.logged_steps(trainer))
            if not history.facts.swept:
                finish(method, run)

            dataset = dataset_of(loader)
            known = None if dataset is None else Roots.of(dataset)
            if not method.forgets_rows:
                return self._serve_rowless(known)
            new, ignored = ranks.together(lambda: self._resolve(known))
            ranks.agree(
                (training_data.fingerprint(new), self.arguments.request_id),
                "The ranks got different requests. Pass the same `forget` on every rank: seed any random choice.",
            )
            if not len(run.removed):
                self._record(new, ignored)
                return self._result(self._latest_certificate(), {})
            ranks.together(lambda: self._check_order(known))
            if method.reads_retained:
                ranks.together(lambda: self._retain(loader, rows, known))
            if run.rows is not None:
                served = training_data.fingerprint(union([run.rows.ids])) if ranks.size > 1 else None
                ranks.agree(served, "The ranks hold different retained rows. Seed the split, or build it once.")
            plan = method.check(run)
            self._record(new, ignored)
            return self._forget(plan)

    def _serve_rowless(self, known: Roots | None) -> Result:
        method, run, arguments = self.method, self.run, self.arguments
        if arguments.retain is not None:
            raise UnlearningError(f"{method.name} forgets no rows, and reads no retained ones. Leave out `retain`.")
        rowless.check_lineage(method, run, self.behind)
        self.ranks.together(lambda: rowless.take_data(method, run, arguments.forget, known))
        self.ranks.agree(
            (None if run.rows is None else training_data.fingerprint(union([run.rows.ids])), arguments.request_id),
            "The ranks got different requests. Pass the same data on every rank: seed any random choice.",
        )
        run.validation = training_data.validation_without(run, lambda: arguments.validation, method.ids, known)
        plan = method.check(run)
        self._record(NO_IDS, 0)
        return self._forget(plan)

    def _load(self) -> tuple[Stamp | None, Digests]:
        trainer, model, arguments = self.trainer, self.model, self.arguments
        stamp = Stamp.of(model)
        if arguments.ckpt_path is not None:
            self.checkpoint = host.resolve_checkpoint(trainer, arguments.ckpt_path)
            if self.checkpoint is None:
                raise UnlearningError(f"There is no checkpoint for `ckpt_path={arguments.ckpt_path!r}`. Give its path.")
            stamp = Stamp.of(host.restore_checkpoint(trainer, self.checkpoint, arguments.weights_only))
        check_callbacks(callbacks_of(trainer), model)
        digests = Digests.of(model)
        self.weights = [digests.weights]
        if trainer.precision.endswith(("16-true", "64-true")):  # the ledger may know the weights in either type
            types = [tensor.dtype for tensor in named_tensors(model).values()]
            trainer.precision_plugin.convert_module(model)
            if types != [tensor.dtype for tensor in named_tensors(model).values()]:
                digests = Digests.of(model)
                self.weights.append(digests.weights)
        return stamp, digests

    def _open(self, stamp: Stamp | None) -> tuple[Path, History | None, int | None]:
        method = self.method
        lineage = locate.find_lineage(method, self.trainer, stamp, self.weights, self.checkpoint)
        if lineage is None:
            locate.check_owner(method, None)
            raise UnlearningError(
                f"No ledger under {locate.default_root(self.trainer)} knows this model. If it was trained with an "
                "unlearning callback, give its folder as `dirpath`, or a checkpoint as `ckpt_path`. To adopt a model "
                "trained without one, give a new folder as `dirpath`, and use that folder for all its requests."
            )
        if lineage.ledger.exists():
            self.stack.enter_context(lineage.locked())
        history, behind = locate.read_lineage(lineage, stamp, self.weights)
        locate.check_owner(method, history)
        if history is not None and behind is None and method.reads_weights and not method.own_loop:
            raise UnlearningError(
                f"The ledger in {lineage.folder} does not know this model's weights. Pass one of its checkpoints as "
                "`ckpt_path`, or check `dirpath`. Retrain needs no weights."
            )
        return lineage.folder, history, behind

    def _adopt(self, rows: Rows | None, digests: Digests) -> History:
        scheme = None if rows is None else rows.scheme
        facts = Facts(self.method.name, digests.each, scheme=scheme, adopted=True)
        facts.assumptions.append("The model was trained without this library, and no earlier request is outstanding.")
        history = History(facts)
        if self.arguments.trained_ids is not None:
            history.trained, history.counts = tally(listed_ids("trained_ids", self.arguments.trained_ids, scheme))
            facts.assumptions.append("`trained_ids` lists the rows that the model was trained on.")
            if rows is not None:  # a manifest may name each participant once
                given = tally(rows.ids[contains(history.trained, rows.ids)])
                history.trained, history.counts = merge([(history.trained, history.counts), given])
        elif rows is not None:
            history.trained, history.counts = tally(rows.ids)
            facts.assumptions.append("The training data given at adoption is what the model was trained on.")
        else:
            facts.tracked = False
        return history

    def _resolve(self, known: Roots | None) -> tuple[Ids, int]:
        """Set what the run removes, and return the ids that are new to the ledger, with how many match no row."""
        run, history, arguments = self.run, self.run.history, self.arguments
        tracked = history.facts.tracked
        if arguments.trained_ids is not None and not self.adopting:
            manifest = listed_ids("trained_ids", arguments.trained_ids, history.facts.scheme)
            if len(extra := without(manifest, history.trained)):
                raise UnlearningError(
                    f"This model has a ledger already, which lacks {name_some(extra)} of `trained_ids`. That argument "
                    "is for adopting a model: leave it out, or check `dirpath`."
                )
        ids = forget_ids(arguments.forget, self.method.ids, history, known)
        if not len(ids) and not len(history.pending):
            raise UnlearningError("The request is empty, and none is unfinished. Pass at least one row to forget.")
        unknown = without(ids, history.trained) if tracked else ids[:0]
        if len(unknown) and arguments.missing == "error":
            erased = " If they were erased already, pass the old manifest as `trained_ids`." * self.adopting
            raise UnlearningError(
                f"By its ledger, the model was never trained on {len(unknown):,} of these {len(ids):,} ids: "
                f"{name_some(unknown)}.{erased} Check the request, or pass `missing='ignore'` (on the command line, "
                "`--missing ignore`) to go on and keep them out of later training."
            )
        new = without(without(ids, history.forgotten), history.pending)
        due = union([history.pending, new])
        run.forgotten = union([history.forgotten, due])
        run.removed = due[contains(history.trained, due)] if tracked else due
        if tracked and len(run.removed) and history.count_rows(run.forgotten) == history.counts.sum():
            raise UnlearningError("This request would leave no rows, and so no model. Delete the model instead.")
        if not tracked:
            run.assumptions.append("The model was trained on rows without ids, so the request's ids were not checked.")
        return new, int(contains(unknown, new).sum())

    def _check_order(self, known: Roots | None) -> None:
        run, memory, forget = self.run, Memory.of(self.trainer), self.arguments.forget
        if self.adopting:
            memory.roots = known
        if known is not None and not positions.in_known_order(run.history, memory.roots, known):
            if memory.roots is not None:
                positions.refuse_reordered(run.history, memory.roots, known, run.forgotten)
            run.assumptions.append(positions.SAME_ORDER)
        dataset = forget if isinstance(forget, Dataset) else dataset_of(forget)
        if dataset is not None and not positions.in_known_order(run.history, memory.roots, Roots.of(dataset)):
            run.assumptions.append(positions.SAME_ORDER)

    def _retain(self, loader: Any, rows: Rows | None, known: Roots | None) -> None:
        run, ids = self.run, self.method.ids
        if self.arguments.retain is None:
            training_data.retain_from_fit(run, loader, rows)
        else:
            training_data.retain_as_given(run, self.arguments.retain, ids, known)
        run.validation = training_data.validation_without(run, self.arguments.sources.val_loaders, ids, known)

    def _record(self, new: Ids, ignored: int) -> None:
        history, lineage, request_id = self.run.history, self.run.lineage, self.arguments.request_id

        def write() -> None:
            if self.adopting:
                self.stack.enter_context(lineage.locked())
                if lineage.ledger.exists():
                    raise UnlearningError(f"Another process has just started a ledger in {lineage.folder}. Try again.")
                lineage.ledger.create(history, self.weights)
            if self.checkpoint is not None:
                record_checkpoint(lineage, self.checkpoint, {})
            if len(new):
                lineage.ledger.record_request(new, request_id, ignored)

        self.ranks.on_zero(write)
        if ignored < len(new):
            history.pending = union([history.pending, new])
        history.pending_request_id = request_id or history.pending_request_id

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
                f"which is for {run.lineage.checkpoint(history.requests)}. Pass that as `ckpt_path`, or read the "
                "certificate with `lightning-unlearn history`."
            )
        if not all(self.ranks.gather(run.before.model == certificate.model_digest)):
            load_clean(run)
            self.ranks.together(lambda: certificate.verify(run.model))
        scrub_model(run.model)
        return certificate

    def _forget(self, plan: Any) -> Result:
        run = self.run
        self.ranks.on_zero(lambda: shutil.rmtree(run.lineage.scratch, ignore_errors=True))
        self.trainer.callback_metrics.clear()  # the old run's, which a hook might put into the clean checkpoint
        outcome = self.method.forget(run, plan)
        if not self.method.forgets_rows:
            outcome = rowless.disclaim(run, outcome)
        scrub_model(run.model)
        cost = outcome.cost | {"seconds": time.perf_counter() - self.started}
        if run.history.facts.training_seconds:
            cost["training_seconds"] = run.history.facts.training_seconds
            cost["share_of_training"] = cost["seconds"] / cost["training_seconds"]
        cost = self.ranks.broadcast(cost)
        certificate = commit(self.method, run, outcome, cost)
        figures = {**certificate.parameters, "epsilon": certificate.epsilon, "delta": certificate.delta, **cost}
        figures["num_forgotten"] = certificate.num_forgotten
        run.log({name: value for name, value in figures.items() if isinstance(value, int | float)})
        for logger in self.trainer.loggers:
            logger.finalize("success")
        return self._result(certificate, cost)

    def _result(self, certificate: Certificate, cost: dict[str, Any]) -> Result:
        history = self.run.history
        return Result(certificate, Stamp(history.facts.lineage, history.requests, str(self.run.lineage.folder)), cost)
