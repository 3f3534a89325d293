"""The driver of private chains whose optimizer is the library's own, so that a request can take further steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch.nn.parameter import is_lazy

from lightning_unlearn._lightning.descent import own_optimizer, run_steps
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.accounting.sampled import epoch_steps
from lightning_unlearn.engine.admission import admit
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.attributes import check_attributes
from lightning_unlearn.engine.modes import training_mode
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.constants import constant_entries
from lightning_unlearn.methods.private.base import PrivateChain
from lightning_unlearn.methods.private.batch_norm import batch_norms
from lightning_unlearn.methods.private.chain import Chain
from lightning_unlearn.methods.private.private_gradient import ProjectedDescent
from lightning_unlearn.methods.private.row_checks import check_layers
from lightning_unlearn.store.state import Digests, named_tensors


class DescentChain(PrivateChain):
    """Steps with `ProjectedDescent`, at the `lr`, `weight_decay` and `radius` in its chain's settings.

    Attributes:
        full_batch: A step accumulates all the rows, so an epoch is one step.
    """

    full_batch = False
    needs = replace(PrivateChain.needs, optimizer=ProjectedDescent)

    def prepare(self, run: Run) -> Training:
        if self.full_batch:
            limit = run.trainer.limit_train_batches
            if isinstance(limit, int) or limit < 1:
                raise UnlearningError("With declared constants each step reads all rows. Remove `limit_train_batches`.")
            run.stack.enter_context(shadowed(run.trainer, accumulate_grad_batches=self._groups(run, 1.0)))
        return super().prepare(run)

    def foresee(self, run: Run, chain: Chain, end: int) -> None:
        (optimizer,) = run.trainer.optimizers
        if not isinstance(optimizer, ProjectedDescent):
            raise UnlearningError(f"{self.name} steps by itself, but a callback has put in {type(optimizer).__name__}.")
        _configure(optimizer, run, chain)

    def request_checks(self, run: Run) -> list[Callable[[], object]]:
        return [partial(_check_no_copy, run)]

    def check_replay(self, run: Run) -> None:
        """Refuse a request whose steps could not be taken, or that would leave a copy of the old weights behind."""
        admit(self, run)
        run.ranks.together(partial(_check_no_copy, run))
        check_layers(run.model)

    def replay(self, run: Run, chain: Chain, retained: int, steps: int) -> None:
        """Take exactly that many steps on the retained rows, with fresh batches and noise."""
        if not steps:
            return
        model, groups = run.model, self._groups(run, chain.sampling.sample_rate)
        walk = self.walk(run, chain, retained, Digests.of(model).weights, durable=False)
        walk.planned = steps
        with (
            training_mode(run, ()),
            own_optimizer(model, lambda: _configure(ProjectedDescent(model.parameters()), run, chain)),
        ):
            for layer in batch_norms(model).values():  # as they were in `fit`, where a callback may have seen to it
                layer.eval()
            try:
                run_steps(run.trainer, model, run.lineage.scratch, walk.new_loader(steps, groups), walk, groups)
            finally:
                walk.release_model()
        if not all(run.ranks.gather(walk.steps == steps)):
            raise UnlearningError(f"Only {walk.steps:,} of {steps:,} steps ran, so no certificate is issued.")
        run.ranks.broadcast_(named_tensors(model).values())
        run.ranks.together(lambda: walk.record(snapshot=False))

    def _groups(self, run: Run, rate: float) -> int:
        """Into how many batches a step is cut, so that each is about as large as the loader's."""
        rows = run.counted
        return epoch_steps(max(round(rate * len(rows)), 1), run.ranks.broadcast(rows.batch_size or 1) * run.ranks.size)


def _check_no_copy(run: Run) -> None:
    trained = [tensor for tensor in run.model.parameters() if tensor.requires_grad and not is_lazy(tensor)]
    check_attributes(run, {tensor.shape for tensor in trained if tensor.ndim > 1})


def _configure(optimizer: ProjectedDescent, run: Run, chain: Chain) -> ProjectedDescent:
    settings = {name: chain.settings[name] for name in ("lr", "weight_decay", "radius")}
    optimizer.configure(**settings, constants=constant_entries(run.model))
    return optimizer
