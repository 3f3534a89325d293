"""A request's training between two epochs: all that the next epoch is computed from, on every rank."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning import host
from lightning_unlearn._lightning.resuming import Resumable, unless_unfit
from lightning_unlearn.methods.anchored.guard import Guard
from lightning_unlearn.methods.anchored.progress import Progress
from lightning_unlearn.store.state import named_modules, named_tensors, write_state


class KeptTraining:
    """Keeps one inner Trainer's training, and takes up an `earlier` one."""

    def __init__(self, progress: Progress, earlier: dict[str, Any] | None) -> None:
        """The model gets the kept weights now, since hooks and callbacks may copy them as the training is set up."""
        self.progress, self.run, self._earlier = progress, progress.run, earlier
        if earlier is None:
            self.run.ranks.on_zero(lambda: shutil.rmtree(progress.root, ignore_errors=True))
            self._first = progress.attributes()  # such as a tuned rate, which the optimizer is built from
        else:
            self._first = earlier["ranks"][self.run.ranks.rank]["first"]
            unless_unfit(partial(self._restore, earlier, "first"))

    @contextmanager
    def following(self, trainer: Trainer, guard: Guard) -> Iterator[None]:
        """Around the Trainer's `fit`."""
        resumable, earlier, ranks = Resumable(trainer), self._earlier, self.run.ranks
        lengths = [length for length in ranks.gather(self.progress.epoch_batches) if length]
        with ExitStack() as stack:
            stack.enter_context(resumable.pausing(partial(self._keep, resumable, guard), max(lengths, default=None)))
            if earlier is not None:
                guard.resume(earlier["ends"])
                stack.enter_context(resumable.resuming(earlier["trainer"], partial(self._go_on, earlier, guard)))
            yield

    def _keep(self, resumable: Resumable, guard: Guard) -> None:
        progress, model, state = self.progress, self.run.model, resumable.state()
        own = {
            "first": self._first,
            "attributes": progress.attributes(),
            "trainable": {name: tensor.requires_grad for name, tensor in model.named_parameters()},
            "modes": {name: module.training for name, module in named_modules(model).items()},
            "random": progress.generators.state(),
        }
        record: dict[str, Any] = {"ranks": self.run.ranks.gather(own), "trainer": state, "ends": guard.ends}
        record["logged_steps"] = host.logged_steps(resumable.trainer)
        progress.keep("training", lambda: record | {"weights": progress.weights()})
        guard.remove_checkpoints(resumable.trainer)

    def _restore(self, earlier: dict[str, Any], attributes: str) -> None:
        own = earlier["ranks"][self.run.ranks.rank]
        write_state(self.run.model, earlier["weights"])
        self.progress.restore_attributes(own[attributes])
        self.progress.generators.restore(own["random"])

    def _go_on(self, earlier: dict[str, Any], guard: Guard) -> None:
        """Undo what the hooks that begin a training have done again, and redo what later ones did."""
        guard.check_start()
        self._restore(earlier, "attributes")
        own, model = earlier["ranks"][self.run.ranks.rank], self.run.model
        for name, tensor in named_tensors(model).items():
            if name in own["trainable"]:
                tensor.requires_grad_(own["trainable"][name])
        for name, module in named_modules(model).items():
            module.training = own["modes"].get(name, module.training)
