"""Makes the steps of a Lightning loop those of DP-SGD, and stops a loop that strays from them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.constants import held_still
from lightning_unlearn.methods.private.batch_norm import batch_statistics_refused
from lightning_unlearn.methods.private.hooks import optimizer_guarded
from lightning_unlearn.methods.private.lazy import initialise_lazy
from lightning_unlearn.methods.private.means import is_uneven
from lightning_unlearn.methods.private.poisson import PoissonLoader
from lightning_unlearn.methods.private.private_gradient import PrivateGradient
from lightning_unlearn.methods.private.rehearsal import batch_loss, rehearsal
from lightning_unlearn.methods.private.row_probe import Probe
from lightning_unlearn.store.state import named_tensors

_PROBED_STEPS = {4**power for power in range(2, 16)}  # the probe runs again before these, and the last


@dataclass(frozen=True)
class Sampling:
    """One step: rows are drawn with chance q, and the optimizer gets (Σ clip(gᵢ, C) + σC·Z) / `normaliser`."""

    sample_rate: float
    normaliser: float
    grad_clip: float
    noise_multiplier: float


class PrivateSteps(Callback):
    """It belongs first among the callbacks, so that the others see only the noised gradient when the optimizer steps.

    Attributes:
        loader: The one that the loop reads.
        steps: How many gradients were released.
        planned: How many are to be.
        void: Why no bound covers the steps taken, if that came to light only after them.
    """

    loader: PoissonLoader
    probe: Probe

    def __init__(self, sampling: Sampling, ranks: Ranks, key: bytes) -> None:
        self.steps = self.planned = 0
        self.void = ""
        self._sampling, self._ranks, self._key = sampling, ranks, key
        self._gradient: PrivateGradient | None = None
        self._covered: set[torch.Tensor] = set()
        self._batches = 0  # since the last step
        self._reported = self._index = 0
        self._collected = self._probed = self._own_passes = False
        self._batch, self._guards = ExitStack(), ExitStack()
        self._first_step: int | None = None
        self._seed = torch.initial_seed()  # the user's: during a batch it is a secret one

    def before_steps(self) -> None:
        """The first batch is about to be read."""

    def after_probe(self) -> None:
        """The probe has seen what `training_step` logs, and no step has been taken."""

    def after_step(self) -> None:
        """The weights have moved."""

    def in_step(self, trainer: Trainer) -> bool:
        """Whether every step that the Trainer has taken was one of these."""
        return self._first_step is None or trainer.global_step - self._first_step <= self.steps

    def check_late(self, check: Callable[[], None]) -> None:
        """Make a check on all ranks, whose failure also voids the steps so far."""
        try:
            self._ranks.together(check)
        except UnlearningError as error:
            self.void = str(error) if self.steps else ""
            raise

    def release_model(self) -> None:
        """Take the hooks off the model."""
        self._end_batch()
        self._guards.close()
        if self._gradient is not None:
            self._gradient.rows.remove()
        self._gradient = None

    def close(self, trainer: Trainer) -> None:
        """Release the model, and take this callback off the Trainer."""
        self.release_model()
        trainer.callbacks = [other for other in trainer.callbacks if other is not self]  # type: ignore[attr-defined]

    def _end_batch(self) -> None:
        self._batch.close()
        self.loader.rest()

    @property
    def _open(self) -> PrivateGradient:
        if self._gradient is None:
            raise UnlearningError("A backward pass or an optimizer step came from outside Lightning's training loop.")
        return self._gradient

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:  # an epoch was left in mid-step, and its rows could be drawn again for the same step
            self._open.clear()
            self._batches = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # A graph that was compiled before the layers had their hooks would skip them, and no row would have a gradient.
        self._batch.enter_context(torch.compiler.set_stance("force_eager"))
        if self._gradient is None:  # as late as this, the module has set up what its `training_step` needs
            self._attach(trainer, pl_module)
        self._batch.enter_context(held_still(self._open.constants))  # against weight decay, and the module's own writes
        # Lightning calls the strategy's hook after the callbacks' and the module's, which may set the layers' modes.
        ready = partial(self._ready, pl_module, trainer.strategy.on_train_batch_start)
        self._batch.enter_context(shadowed(trainer.strategy, on_train_batch_start=ready))
        self._index = batch_idx
        self._batches += 1
        self._collected = False
        if not self.loader.claim():
            raise UnlearningError(
                "Training is not reading its Poisson batches one at a time, so the accounting would not hold. Remove "
                "whatever replaces or prefetches the Trainer's training data."
            )
        if not trainer.accumulate_grad_batches == self.loader.sampler.groups >= self._batches:
            raise UnlearningError(
                "The number of batches in a step has changed, and with it each row's chance to be drawn. Keep "
                "`accumulate_grad_batches` constant, and let the optimizer step when Lightning asks."
            )

    def _ready(self, model: LightningModule, hook: Callable[..., None], *args: Any) -> None:
        hook(*args)
        if not self._probed:
            self._guards.enter_context(batch_statistics_refused(model))
            self._ranks.together(lambda: self.probe.check_gradients(self._open.constants))
            self._probed = True
        elif self._batches == 1 and self._probe_is_due(model.current_epoch):
            self.check_late(lambda: self.probe.check_again(self._open.constants))
        elif self._batches == 1 and self.steps == 1 and self.probe.hooks:
            self.check_late(self.probe.check_memory)
        self._open.rows.expect(self.loader.size)

    def _probe_is_due(self, epoch: int) -> bool:
        """Also as epochs 1, 2, 4 and so on begin, since schedules switch mixup on and off by the epoch."""
        begins = not self._index and not epoch & (epoch - 1)
        return begins or self.steps + 1 == self.planned or self.steps + 1 in _PROBED_STEPS

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._own_passes = self.probe.own_passes or is_uneven(loss, max(self.loader.size, 1))
        self._open.rows.expect(self.loader.size)  # drops any backward pass that `training_step` took by itself

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._own_passes:  # the batch's pass has served the user's logs, metrics and hooks
            self._open.rows.expect(0)
            with rehearsal(trainer, pl_module, set()) as undo:
                for row in self.loader.one_by_one():
                    self._open.collect_row(batch_loss(trainer, pl_module, row, self._index))
                    undo()  # or the next row's gradient could depend on this one
        else:
            self._open.collect(scale=self.loader.size * trainer.accumulate_grad_batches)
        self._collected = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if not self._batches:
            raise UnlearningError(
                f"{type(optimizer).__name__} takes more than one gradient of a batch, and only one is accounted for. "
                "Use an optimizer such as SGD or Adam."
            )
        for group in optimizer.param_groups:
            if any(tensor.grad is not None and tensor not in self._covered for tensor in group["params"]):
                raise UnlearningError(
                    "The optimizer holds a parameter that was frozen, or not part of the module, when training began. "
                    "Its gradient has no clip and no noise. Decide what is trainable before `fit`."
                )
        self._open.release(self._ranks.sum_)
        if isinstance(optimizer, torch.optim.SparseAdam):  # the noise is in all rows of a table, so it steps them all
            for tensor in self._covered:
                tensor.grad = None if tensor.grad is None else tensor.grad.to_sparse(1)
        self._batches = 0
        self.steps += 1

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._open.rows.expect(0)
        self._end_batch()
        if not self.in_step(trainer):
            raise UnlearningError(
                "The module's `optimizer_step` went around Lightning's optimizer, so the gradient had no noise. Call "
                "`optimizer.step(closure=optimizer_closure)` there, and start again from fresh weights."
            )
        if not self._collected:
            self.void = (
                "`training_step` returned no loss for a batch, so one row could take the others out of a step. Always "
                "return the loss: a row whose gradient is not finite is dropped by itself."
            )
            raise UnlearningError(self.void)
        if self._reported < self.steps:
            self._reported = self.steps
            self.after_step()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_batch()  # `on_train_batch_start` may have ended the epoch

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.release_model()

    def _attach(self, trainer: Trainer, model: LightningModule) -> None:
        if self._ranks.together(lambda: initialise_lazy(trainer, model, self.loader.rows, self._seed)):
            self._ranks.broadcast_(named_tensors(model).values())
        sampling, self._probed = self._sampling, False
        self._gradient = gradient = PrivateGradient(
            model,
            clip=sampling.grad_clip,
            noise_multiplier=sampling.noise_multiplier,
            normaliser=sampling.normaliser,
            key=self._key,
        )
        self._covered = set(gradient.rows.parameters.values())
        self._first_step = trainer.global_step
        self._ranks.together(self.before_steps)

        def probe() -> None:
            self.probe = Probe(trainer, model, self.loader.rows, gradient.rows)
            self.probe.check_state()
            self.after_probe()

        self._ranks.together(probe)
        self._guards.enter_context(optimizer_guarded(trainer, self.probe.hooks, partial(setattr, self, "void")))
