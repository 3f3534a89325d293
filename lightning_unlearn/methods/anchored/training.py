"""The user's real training, on the retained rows, from the clean weights in hand."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_unlearn._lightning import host, inner, tuners
from lightning_unlearn._lightning.callbacks import is_lightnings, training_copies
from lightning_unlearn._lightning.checkpoint_io import Watcher, watch_checkpoints
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.modes import training_mode
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.scrub import held_optimizers
from lightning_unlearn.engine.stamping import record_checkpoint
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.store.state import Digests, digest_each, named_state, named_tensors, scrub_model

OLD_OPTIMIZER = (
    "`configure_optimizers` returned the optimizer that trained the old model, whose state carries the forgotten rows. "
    "Have it build a new one on each call."
)


def train(run: Run, public: Collection[str], epochs: int | None = None) -> int:
    """Train with the module's own optimizer and reset copies of the callbacks. Return the number of steps."""
    outer, model, root = run.trainer, run.model, run.lineage.scratch
    flags = inner.training_flags(outer)
    if epochs is not None:
        flags |= {"max_epochs": epochs, "min_epochs": None, "max_steps": -1, "min_steps": None}
    _tune_again(run, public, flags)
    scrub_model(model)
    guard = _Guard(run)
    callbacks = training_copies(Memory.of(outer).pristine, root, outer)
    if own := sorted({type(callback).__name__ for callback in callbacks if not is_lightnings(callback)}):
        run.assumptions.append(f"The callbacks {', '.join(own)} bring nothing of the old model into the training.")
    loader = run.loader()
    if run.rows is not None and isinstance(flags["val_check_interval"], int) and flags["check_val_every_n_epoch"]:
        sharing = run.ranks.size if flags["use_distributed_sampler"] else 1
        batches = max(run.ranks.gather(host.epoch_length(loader) // sharing))  # the epoch has shrunk
        flags["val_check_interval"] = min(flags["val_check_interval"], max(batches, 1))
    trainer = inner.inner_trainer(outer, root, [*callbacks, guard], run.step, logger=outer.loggers or False, **flags)
    watch_checkpoints(trainer, guard)
    validation = run.validation()
    with training_mode(run, public):
        inner.fit_inner(trainer, outer, model, run.in_step(loader), validation)
    outer.callback_metrics.update(trainer.callback_metrics)
    run.step = host.logged_steps(trainer)
    run.ranks.on_zero(guard.check_end)
    run.ranks.broadcast_(named_tensors(model).values())  # each rank's BatchNorm has seen its own last batch
    run.ranks.together(lambda: check_public(run, public))
    return trainer.global_step


def _tune_again(run: Run, public: Collection[str], flags: dict[str, Any]) -> None:
    """A rate that Lightning's finder set was reset with the other attributes. Find it on the retained rows."""
    finders = run.history.facts.finders | tuners.finders_of(run.trainer, run.model)
    if finders.get(tuners.RATE, {}).get("update_attr"):
        finder = tuners.rate_finder(finders[tuners.RATE])
        trainer = inner.inner_trainer(run.trainer, run.lineage.scratch, [finder], logger=False, **flags)
        with training_mode(run, public):
            inner.fit_inner(trainer, run.trainer, run.model, run.in_step(run.loader()), run.validation())
    if any(not settings.get("update_attr") for settings in finders.values()):
        run.assumptions.append(
            "What was chosen after one of Lightning's tuners ran does not depend on the forgotten rows."
        )


def check_public(run: Run, public: Collection[str]) -> None:
    """The next request's check of these tensors would fail, so this one does."""
    state = named_state(run.model)
    digests = digest_each({name: state[name] for name in public})
    if changed := [name for name, text in digests.items() if text != run.before.each[name]]:
        raise UnlearningError(f"Training changed {first_few(changed)}, which are declared public. Narrow `public`.")


class _Guard(Callback, Watcher):
    """Fails the run if a hook swaps in other weights before or after training, or an old optimizer comes back."""

    def __init__(self, run: Run) -> None:
        self.model, self.lineage = run.model, run.lineage
        self.used = [o for o in (*run.trainer.optimizers, *held_optimizers(run.model)) if o.state]
        self.start = self._parameters()
        self.ends: list[dict[str, str]] = []  # the weights that this training itself produced
        self.stepped: dict[str, str] = {}  # those that the latest epoch's last step left

    def _parameters(self) -> dict[str, str]:
        return digest_each(dict(self.model.named_parameters(remove_duplicate=False)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(optimizer in self.used or _has_stepped(optimizer) for optimizer in trainer.optimizers):
            raise UnlearningError(OLD_OPTIMIZER)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.start and self._parameters() != self.start:
            raise _swapped("before its first step", "`on_fit_start` or `on_train_start`")
        self.start = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps:
            self.stepped = self._parameters()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ends.append(self._parameters())

    def saving(self, checkpoint: dict[str, Any], path: str) -> None:
        self.ends.append(digest_each(checkpoint["state_dict"]))
        record_checkpoint(self.lineage, path, {})  # one that a hook saves elsewhere is a leftover of the next request

    def check_end(self) -> None:
        if self.start:
            raise UnlearningError("The training took no step. Check the Trainer's limits, and that batches are left.")
        final = self._parameters()
        # A callback may put in other weights, as averaging does, but none that the ledger knows from before.
        old = final != self.stepped and self.lineage.ledger.requests_behind(Digests.of(self.model).weights) is not None
        if old or not any(final.items() <= end.items() for end in self.ends):
            raise _swapped("after its last step", "`on_train_end` or `on_fit_end`")


def _has_stepped(optimizer: Optimizer) -> bool:
    return any(state.get("step", 0) > 0 or "momentum_buffer" in state for state in optimizer.state.values())


def _swapped(when: str, hooks: str) -> UnlearningError:
    return UnlearningError(
        f"The weights were replaced {when}, perhaps by the old model's, so no certificate is issued. Look for a "
        f"checkpoint being loaded in {hooks}, and skip that while unlearning."
    )
