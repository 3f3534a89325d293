"""One run of private steps at the end of a chain: a fit, or a request's replay."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.private.chain import Chain
from lightning_unlearn.methods.private.checks import check_untouched, untrained_digests
from lightning_unlearn.methods.private.poisson import PoissonLoader, PoissonSampler
from lightning_unlearn.methods.private.steps import PrivateSteps
from lightning_unlearn.store.state import Digests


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
        self._begun, self._stack = False, ExitStack()
        self._loaders, self._batch_key = 0, run.noise_key(seed, "batches", self.origin)
        super().__init__(chain.sampling, run.ranks, run.noise_key(seed, "noise", self.origin))

    def new_loader(self, steps: int, groups: int) -> PoissonLoader:
        """Batches for `steps` steps an epoch. No two loaders repeat a draw."""
        rows, ranks, rate = self.run.counted, self.run.ranks, self.chain.sampling.sample_rate
        self._loaders += 1
        key = self._batch_key + self._loaders.to_bytes(8)
        self.loader = PoissonLoader(rows, PoissonSampler(len(rows), rate, steps, key, groups, ranks.rank, ranks.size))
        return self.loader

    def join(self, trainer: Trainer) -> None:
        """Drive a fit, and note each of its checkpoints. A callback's own hook would miss the weights-only ones."""
        save = trainer.save_checkpoint

        def save_checkpoint(*args: Any, **kwargs: Any) -> None:
            if self._begun and self.run.ranks.rank == 0 and self.in_step(trainer):
                with suppress(UnlearningError):  # such a checkpoint stays unknown, and so is never certified
                    self.record(snapshot=False)
            save(*args, **kwargs)

        self._stack.enter_context(shadowed(trainer, save_checkpoint=save_checkpoint))
        trainer.callbacks = [self, *trainer.callbacks]  # type: ignore[attr-defined]

    def close(self, trainer: Trainer) -> None:
        self._stack.close()
        super().close(trainer)

    def before_steps(self) -> None:
        chain, digests = self.chain, Digests.of(self.run.model)
        self._untrained = untrained_digests(self.run.model, digests)
        if self._durable and not self.origin:  # a new chain starts from whatever the module's hooks have loaded
            self.record(snapshot=True)
        elif digests.weights != self._weights:
            raise UnlearningError(
                f"The weights were replaced just before step {chain.steps + 1:,}, so their noise is unknown. Look for "
                "a checkpoint being loaded in `on_fit_start` or `on_train_start`, and load it before `fit` instead."
            )
        self._begun = True

    def after_step(self) -> None:
        marked = self._marked(self.origin + self.steps)
        if marked or self.steps == 1:  # a buffer that takes in the rows is found at once
            self.run.ranks.together(lambda: self.record(snapshot=marked))

    def record(self, *, snapshot: bool) -> None:
        """Note that the model stands at the end of the chain, and perhaps keep it. This talks to no other rank."""
        run, chain = self.run, self.chain
        chain.move_to(max(chain.steps, self.origin + self.steps), self._eligible)
        try:
            digests = Digests.of(run.model)
            check_untouched(self._untrained, digests)
            if chain.known.get(digests.weights) != 0:  # a warm-up's first step may leave the weights untrained
                chain.known[digests.weights] = chain.steps
            if snapshot:
                chain.keep(run.lineage.state, run.model, digests, write=run.ranks.rank == 0)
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
            if not accounted:  # its weights stay unknown, and must not pass for a fresh start either
                self.chain.move_to(max(self.chain.steps, self.origin + 1), self._eligible)
                self.save()
            elif self._durable and self.steps:
                self.record(snapshot=True)
