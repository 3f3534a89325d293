"""`trainer.unlearn` and `trainer.certify`."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import lightning.pytorch as pl

from lightning_unlearn._lightning import host
from lightning_unlearn._lightning.checkpoint_io import watch_checkpoints
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.certify import certify
from lightning_unlearn.engine.checks import check_strategy, method_of, refuse_mixed
from lightning_unlearn.engine.comparison import table
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.method import algorithm_of
from lightning_unlearn.engine.request import Request
from lightning_unlearn.engine.scope import Arguments
from lightning_unlearn.engine.scrub import scrub_trainer
from lightning_unlearn.engine.stamping import Stamper
from lightning_unlearn.engine.workers import serve_in_workers
from lightning_unlearn.errors import UnlearningError, explained
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import set_stamp
from lightning_unlearn.store.state import Snapshot, named_tensors


class Trainer(pl.Trainer):
    """Lightning's Trainer with these calls declared, for type checkers and LightningCLI. The stock one works too."""

    def unlearn(
        self: pl.Trainer,
        forget: Any,
        *,
        model: pl.LightningModule | None = None,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        ckpt_path: str | os.PathLike[str] | None = None,
        weights_only: bool | None = None,
        retain: Any = None,
        trained_ids: Any = None,
        missing: Literal["error", "ignore"] = "error",
        request_id: str | None = None,
        compare: bool | None = None,
    ) -> Certificate:
        """Make the model forget some rows, in place, by the method of this Trainer's unlearning callback.

        Args:
            forget: A DataLoader, a `Subset`, a sequence of ids, or the path of a request file. No row of it is read.
                Open tickets and an interrupted request are served with it, and alone if it is an empty sequence.
                For a method that forgets no rows, the data to work on.
            model: By default the one that this Trainer last ran.
            train_dataloaders: The training data, as `fit` got it. By default that of this Trainer's last fit.
            val_dataloaders: The validation data, for `compare` and for any retraining.
            datamodule: In place of the loaders.
            ckpt_path: A checkpoint to load into the model first: a path, "best" or "last".
            weights_only: As for `fit`, when `ckpt_path` is loaded.
            retain: A loader of the retained rows, where they cannot be derived, as for a stream without ids.
            trained_ids: The manifest of a model that was trained without this library.
            missing: What to do about ids that were never trained on. "ignore" keeps them out of later training.
            request_id: Your own ticket reference, for the certificate and the ledger.
            compare: Print and log the module's validation metrics before and after, if there is validation data.
                By default, only if this call is given that data, or if the method reads the retained rows anyway.

        Returns:
            The certificate, the same on every rank. `certificate.verify(model)` passes.

        Raises:
            UnlearningError: On any refusal or failure. The model is then as it was.
        """
        refuse_mixed(self, model, datamodule, train_dataloaders)
        module = _module(self, model)
        earlier, has_run = host.last_trainer(module), host.has_run(module)
        host.attach_callbacks(self, module)
        method = method_of(self)
        check_strategy(self)
        if missing not in ("error", "ignore"):
            raise UnlearningError(f"`missing` must be 'error' or 'ignore', but got {missing!r}.")
        if not (request_id is None or isinstance(request_id, str)):
            raise UnlearningError(f"`request_id` must be text, but got {request_id!r}.")
        algorithm = algorithm_of(method, module)
        watch_checkpoints(self, Stamper(self))
        memory = Memory.of(self)
        sources = _sources(
            memory.sources or host.Sources.of(self), module, train_dataloaders, val_dataloaders, datamodule
        )
        if compare is None:
            given = val_dataloaders is not None or datamodule is not None
            compare = (
                given or isinstance(train_dataloaders, either(pl.LightningDataModule)) or algorithm.needs.reads_retained
            )
        arguments = Arguments(
            forget,
            sources,
            ckpt_path,
            weights_only,
            retain,
            trained_ids,
            missing,
            request_id,
            val_dataloaders,
            has_run,
            compare,
        )

        snapshot = Snapshot(module, algorithm.untouched(module) if ckpt_path is None and not host.spawns(self) else ())
        try:
            with explained():
                if host.spawns(self):
                    result = serve_in_workers(method, self, module, arguments)
                else:
                    result = host.launch(self, Request(method, self, module, arguments).serve)
        except BaseException:
            snapshot.restore()
            raise
        lineage = Lineage(Path(result.stamp.folder))
        method.dirpath, method.cost, method.metrics = lineage.folder, result.cost, result.metrics
        method.checkpoint_path = lineage.checkpoint(result.stamp.requests)
        set_stamp(module, result.stamp, reset=bool(result.cost or result.reset))
        host.share_hyperparameters(module)
        for trainer in {self, earlier or self}:  # the one that ran `fit` still holds its optimizer
            scrub_trainer(trainer, module, method.checkpoint_path)
        memory.sources = sources
        if result.metrics and self.is_global_zero:
            print(table(result.metrics))
        return result.certificate

    def certify(
        self: pl.Trainer,
        model: pl.LightningModule | None = None,
        *,
        ckpt_path: str | os.PathLike[str] | None = None,
        weights_only: bool | None = None,
    ) -> Certificate:
        """After a later `fit`, certify that the earlier deletions still hold for its weights. No data is read.

        The ledger must know them to descend from the latest clean model, by training without the forgotten rows.
        Weights that have a certificate get that one again. It warns if a ticket is open.

        Args:
            model: By default the one that this Trainer last ran.
            ckpt_path: A checkpoint to load into the model first: a path, "best" or "last".
            weights_only: As for `fit`, when `ckpt_path` is loaded.

        Returns:
            The next certificate of the chain, the same on every rank. `certificate.verify(model)` passes.

        Raises:
            UnlearningError: For any other weights. The model is then as it was.
        """
        refuse_mixed(self, model)
        module = _module(self, model)
        host.attach_callbacks(self, module)
        method = method_of(self)
        check_strategy(self)
        watch_checkpoints(self, Stamper(self))
        memory = Memory.of(self)
        sources = memory.sources or host.Sources.of(self)
        snapshot = Snapshot(module, named_tensors(module) if ckpt_path is None else ())
        try:
            with ExitStack() as stack:
                if ckpt_path is not None:  # its layers may be built in `setup`
                    stack.enter_context(host.staged(self, module, sources, with_data=False))
                certificate, stamp = certify(method, self, module, ckpt_path, weights_only)
        except BaseException as error:
            snapshot.restore()
            if isinstance(error, Exception) and not isinstance(error, UnlearningError):
                raise UnlearningError(f"Nothing was certified. {type(error).__name__}: {error}") from error
            raise
        method.dirpath, memory.sources = Path(stamp.folder), sources
        set_stamp(module, stamp)
        return certificate


def _module(trainer: pl.Trainer, model: object) -> pl.LightningModule:
    model = trainer.lightning_module if model is None else model
    if model is None:
        raise UnlearningError(
            "This Trainer has not run a model yet. Pass `model=`, with `ckpt_path=` if its weights are not loaded."
        )
    try:
        return host.unwrap(model)
    except TypeError as error:
        raise UnlearningError(
            f"`model` must be a LightningModule, but got a {type(model).__name__}. Wrap it in `UnlearnableModule`."
        ) from error


def _sources(last: host.Sources, model: pl.LightningModule, train: Any, val: Any, datamodule: Any) -> host.Sources:
    """The data that was given, and for the rest that of the last fit, or the model's own."""
    if isinstance(train, either(pl.LightningDataModule)) and datamodule is None:
        train, datamodule = None, train
    if datamodule is not None:
        if train is not None or val is not None:
            raise UnlearningError("Pass either `datamodule` or loaders, not both.")
        return host.Sources(datamodule, datamodule, datamodule, model=last.model)
    sources = replace(last)
    for name, given in (("train", train), ("val", val)):
        old = getattr(last, name)
        stale = old is None or (isinstance(old, either(pl.LightningModule)) and old is not model)
        setattr(sources, name, given if given is not None else model if stale else old)
    sources.built = last.built if train is None and sources.train is last.train else None
    sources.built_val = last.built_val if val is None and sources.val is last.val else None
    return sources
