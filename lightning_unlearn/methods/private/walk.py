"""One run of private steps at the end of a chain: a fit, or a request's replay."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.chain import Chain
from lightning_unlearn.methods.private.checks import check_finite, check_untouched, untrained_digests
from lightning_unlearn.methods.private.poisson import PoissonLoader, PoissonSampler
from lightning_unlearn.methods.private.steering import Steering
from lightning_unlearn.methods.private.steps import PrivateSteps
from lightning_unlearn.store.state import Digests, digest


def file_key(path: object) -> str:
    """What a checkpoint's file is known by. Its name may hold a metric."""
    return digest(Path(str(path)).name)


class Walk(PrivateSteps):
    """Adds its steps to `chain`, and keeps snapshots on the way.

    Args:
        weights: The digest of those at the chain's end.
        eligible: How many of the lineage's rows are not forgotten. The run draws from no others.
        marked: Whether to keep a snapshot at a step of the chain.
        durable: Write each change to the ledger at once, as a fit must. A request commits them all at its end.
    """

    def __init__(
        self,
        run: Run,
        chain: Chain,
        *,
        weights: str,
        eligible: int,
        marked: Callable[[int], bool],
        seed: int | None,
        durable: bool,
    ) -> None:
        self.run, self.chain, self.origin = run, chain, chain.steps
        self._weights, self._eligible, self._marked, self._durable = weights, eligible, marked, durable
        self._untrained: dict[str, str] = {}
        self._begun, self._stack, self.steering = False, ExitStack(), Steering(run)
        self._loaders, self._batch_key = 0, run.noise_key(seed, "batches", self.origin)
        super().__init__(chain.sampling, run.ranks, run.noise_key(seed, "noise", self.origin))

    def new_loader(self, steps: int, groups: int) -> PoissonLoader:
        """Batches for `steps` steps an epoch. No two loaders repeat a draw."""
        rows, ranks, rate = self.run.counted, self.run.ranks, self.chain.sampling.sample_rate
        self._loaders += 1
        key = self._batch_key + self._loaders.to_bytes(8)
        sampler = PoissonSampler(len(rows), rate, steps, key, groups, ranks.rank, ranks.size)
        others = [callback for callback in callbacks_of(self.run.trainer) if callback is not self]
        holders = [self.run.model, vars(self.run.trainer)["datamodule"], *others]
        self.loader = PoissonLoader(rows, sampler, holders, self.run.device)
        return self.loader

    def join(self, trainer: Trainer) -> None:
        """Drive a fit, and note each of its checkpoints. A callback's own hook would miss the weights-only ones."""
        save = trainer.save_checkpoint

        def save_checkpoint(filepath: Any, *args: Any, **kwargs: Any) -> None:
            if self._begun and self.in_step(trainer):
                if metrics := self.steering.picked_by(filepath):  # on every rank, for `record_end`
                    weights = Digests.of(self.run.model).weights
                    self.chain.picked[weights] = file_key(filepath)
                    self.chain.tainted += [weights] if any(map(self.steering.reads_rows, metrics)) else []
                if self.run.ranks.rank == 0:
                    with suppress(UnlearningError):  # such a checkpoint stays unknown, and so is never certified
                        self.record(snapshot=False)
            save(filepath, *args, **kwargs)

        self._stack.enter_context(shadowed(trainer, save_checkpoint=save_checkpoint))
        trainer.callbacks = [self, *trainer.callbacks]  # type: ignore[attr-defined]

    def close(self, trainer: Trainer) -> None:
        self._stack.close()
        super().close(trainer)

    def before_steps(self) -> None:
        chain, digests = self.chain, Digests.of(self.run.model)
        self._untrained = untrained_digests(self.run.model, digests)
        if self._durable and not self.origin:  # a new chain starts from whatever the module's hooks have loaded
            if digests.weights in chain.abandoned:
                raise UnlearningError(
                    f"These weights were trained in an earlier run in {self.run.lineage.folder}, whose record a fresh "
                    "start has replaced. They have seen the rows, so no bound covers them. Train fresh weights."
                )
            self.record(snapshot=True)
        elif digests.weights != self._weights:
            raise UnlearningError(
                f"The weights were replaced just before step {chain.steps + 1:,}, so their noise is unknown. Look for "
                "a checkpoint being loaded in `on_fit_start` or `on_train_start`, and load it before `fit` instead."
            )
        elif changed := [
            n for n, text in chain.start.items() if n not in digests.saved and digests.each.get(n) != text
        ]:
            raise UnlearningError(
                f"The buffers {first_few(changed)} are not as they were when training began, and no checkpoint holds "
                "them, so they could carry the rows. Give them their first values, or train fresh weights."
            )
        self._begun = True

    def after_probe(self) -> None:
        self.steering.logged, self.steering.updated = self.probe.logged, self.probe.updated
        if self._durable:
            self.steering.check()

    def _check_steering(self) -> None:
        """What other hooks log shows only once they have run, and by then it may have steered."""
        if self._durable and self._begun and self.steering.monitored:
            self.check_late(self.steering.check)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self._check_steering()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_steering()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._check_steering()
        if self.chain.tainted and self.steps:  # a later hook may load the best of them
            self.run.ranks.together(lambda: self.record(snapshot=True))

    def record_end(self) -> None:
        """Keep the model that the fit leaves, unless the rows picked it. Then that of the last step stays."""
        if not (self.chain.tainted and Digests.of(self.run.model).weights in self.chain.tainted):
            self.record(snapshot=True)

    def after_step(self) -> None:
        self.chain.probed = True
        marked = self._marked(self.origin + self.steps)
        if marked or self.steps == 1:  # a buffer that takes in the rows is found at once
            self.run.ranks.together(lambda: self.record(snapshot=marked))

    def record(self, *, snapshot: bool) -> None:
        """Note that the model stands at the end of the chain, and perhaps keep it. This talks to no other rank."""
        run, chain = self.run, self.chain
        chain.move_to(max(chain.steps, self.origin + self.steps), self._eligible)
        try:
            digests = Digests.of(run.model)
            check_untouched(self._untrained, digests.each)
            check_finite(run.model)
            if chain.known.get(digests.weights) != 0:  # a warm-up's first step may leave the weights untrained
                chain.known[digests.weights] = chain.steps
            if snapshot:
                chain.keep(run.lineage, run.model, digests, write=run.ranks.rank == 0)
        finally:
            self.save()

    def save(self) -> None:
        """In a fit, bring the ledger up to date, and then delete the snapshots that it no longer names."""
        if not self._durable:
            return
        self.run.history.facts.state = state = self.chain.as_json()
        if self.run.ranks.rank == 0:
            self.run.lineage.ledger.update(state=state)
            for path in self.chain.unnamed(self.run.lineage.state):
                path.unlink()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """An interrupted fit is accounted as it ran, and the model in hand can go on from there."""
        accounted = self.in_step(trainer)
        self.close(trainer)
        with suppress(UnlearningError, OSError, RuntimeError):  # the first error is the one to report
            self.chain.void = self.chain.void or self.void
            if self.void or not accounted:  # its weights stay unknown, and must not pass for a fresh start either
                self.chain.move_to(max(self.chain.steps, self.origin + 1), self._eligible)
                self.save()
            elif self._durable and self.steps:
                self.record(snapshot=True)
