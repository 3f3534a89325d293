"""The user's real training, on the retained rows, from the clean weights in hand."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning import host, inner, tuners
from lightning_unlearn._lightning.callbacks import is_lightnings, training_copies
from lightning_unlearn._lightning.checkpoint_io import watch_checkpoints
from lightning_unlearn._lightning.resuming import CannotResume
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.modes import training_mode
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.anchored.guard import Guard
from lightning_unlearn.methods.anchored.kept_training import KeptTraining
from lightning_unlearn.methods.anchored.progress import Progress
from lightning_unlearn.store.state import Snapshot, digest_each, named_state, named_tensors, scrub_model


def train(run: Run, public: Collection[str], epochs: int | None = None, progress: Progress | None = None) -> int:
    """Train with the module's own optimizer and reset copies of the callbacks. Return the number of steps.

    With `progress`, each epoch is kept, and the training goes on after the last one that an earlier attempt kept.
    """
    if progress is not None and (earlier := progress.read("training")) is not None:
        beginning = Snapshot(run.model, public)
        try:
            with progress.generators.forked():
                return _train(run, public, epochs, progress, earlier)
        except CannotResume as cause:
            rank_zero_warn(f"The interrupted request's training begins again, since {cause}.")
            beginning.restore()
            progress.drop("training")
    return _train(run, public, epochs, progress, None)


def _train(
    run: Run, public: Collection[str], epochs: int | None, progress: Progress | None, earlier: dict[str, Any] | None
) -> int:
    outer, model, root = run.trainer, run.model, progress.root if progress else run.lineage.scratch
    flags = inner.training_flags(outer)
    if epochs is not None:
        flags |= {"max_epochs": epochs, "min_epochs": None, "max_steps": -1, "min_steps": None}
    if earlier is None:
        _tune_again(run, public, flags)
    kept = progress and KeptTraining(progress, earlier)
    scrub_model(model)
    guard = Guard(run)
    callbacks = training_copies(Memory.of(outer).pristine, root, outer)
    if own := sorted({type(callback).__name__ for callback in callbacks if not is_lightnings(callback)}):
        run.assumptions.append(f"The callbacks {', '.join(own)} bring nothing of the old model into the training.")
    loader = run.loader()
    sized = run.rows is not None or (run.stream is not None and run.stream.length is not None)
    if sized and isinstance(flags["val_check_interval"], int) and flags["check_val_every_n_epoch"]:
        sharing = run.ranks.size if flags["use_distributed_sampler"] and run.rows is not None else 1
        batches = max(run.ranks.gather(host.epoch_length(loader) // sharing))  # the epoch has shrunk
        flags["val_check_interval"] = min(flags["val_check_interval"], max(batches, 1))
    if run.rows is not None and isinstance(share := flags["limit_train_batches"], float) and 0 < share < 1:
        each = host.epoch_length(loader) // (run.ranks.size if flags["use_distributed_sampler"] else 1)
        if share * min(run.ranks.gather(each)) < 1:  # Lightning refuses a share that has shrunk to no batch
            flags["limit_train_batches"] = 1
    trainer = inner.inner_trainer(outer, root, [*callbacks, guard], run.step, logger=outer.loggers or False, **flags)
    watch_checkpoints(trainer, guard)
    validation = run.validation()
    with training_mode(run, public), kept.following(trainer, guard) if kept else nullcontext():
        inner.fit_inner(trainer, outer, model, run.in_step(loader), validation)
    outer.callback_metrics.update(trainer.callback_metrics)
    run.step = host.logged_steps(trainer)
    try:
        run.ranks.on_zero(guard.check_end)
        run.ranks.broadcast_(named_tensors(model).values())  # each rank's BatchNorm has seen its own last batch
        run.ranks.together(lambda: check_public(run, public))
    except UnlearningError:  # the fault may have been at work in any epoch
        if progress is not None:
            progress.drop("training")
        raise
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
