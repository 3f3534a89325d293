"""A private chain's part in one `fit`: where it starts, and for how many steps it is charged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn.parameter import is_lazy

from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.private.chain import SEEDED, STOPPED, Chain, Snapshot
from lightning_unlearn.methods.private.checks import trainer_steps
from lightning_unlearn.methods.private.walk import Walk
from lightning_unlearn.store.state import named_tensors

_CUT = "What ended a fit before its plan, such as `max_time` or `should_stop`, did not read the forgotten rows."


class Owner(Protocol):
    """What a fit asks of its method."""

    noise_seed: int | None

    @property
    def name(self) -> str: ...
    def foresee(self, run: Run, chain: Chain, end: int) -> None: ...
    def request_checks(self, run: Run) -> list[Callable[[], object]]: ...
    def worth_keeping(self, chain: Chain) -> list[Snapshot]: ...


@dataclass
class Fit(Training):
    """A fit that ends by itself is charged for its whole plan, since the moment may have been read off the model.

    Attributes:
        picked: It starts from a checkpoint that a metric chose, so its Trainer's count of steps depends on the rows.
        last: The step of the chain at which its plan ends.
    """

    method: Owner
    walk: Walk
    picked: bool = False
    last: int = 0

    def batches(self) -> Iterable[Any]:
        return self.walk.new_loader(self.walk.chain.epoch_steps, self.walk.run.trainer.accumulate_grad_batches)

    def begin(self) -> None:
        method, walk, run, trainer = self.method, self.walk, self.walk.run, self.walk.run.trainer
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
            raise UnlearningError("LBFGS reads the loss without noise, many times a step. Use SGD or Adam.")
        chain = walk.chain
        if trainer.ckpt_path and trainer.global_step and not chain.steps:
            raise UnlearningError(
                f"This checkpoint has had {trainer.global_step:,} steps that {method.name} has no record of, so no "
                "bound covers them. Train fresh weights. If it never saw these rows, load its weights before `fit` and "
                "leave out `ckpt_path`."
            )
        if chain.steps and not chain.finished and not trainer.global_step:  # unlike a resumed fit, this adds to a stop
            chain.assume(STOPPED)
        stop = trainer_steps(trainer, chain.epoch_steps, trainer.accumulate_grad_batches)
        self.last = chain.steps + (stop if self.picked else max(stop - trainer.global_step, 0))
        if self.picked:
            chain.owed = self.last
        method.foresee(run, chain, chain.steps - chain.idle + max(stop - trainer.global_step, 0))
        if method.noise_seed is not None:
            chain.assume(SEEDED)
        if names := walk.steering.monitored:
            chain.assume(f"What steered training, {first_few(names)}, was computed without the forgotten rows.")
        chain.finished = False
        chain.cut = self.picked or (chain.cut and trainer.global_step > 0)
        walk.planned = stop - trainer.global_step
        run.ranks.broadcast_(tensor for tensor in named_tensors(run.model).values() if not is_lazy(tensor))
        run.ranks.together(walk.save)
        walk.join(trainer)

    def request_checks(self, run: Run) -> list[Callable[[], object]]:
        return self.method.request_checks(run)

    def end(self) -> None:
        walk, run, chain = self.walk, self.walk.run, self.walk.chain
        walk.close(run.trainer)
        if walk.steps:
            run.ranks.together(walk.record_end)
        if walk.steps < walk.planned and not walk.steering.stopped_by_a_metric():
            chain.assume(_CUT)
        if chain.steps:
            chain.owed, chain.finished = max(chain.owed, self.last), True
            chain.cut = self.picked or chain.steps < chain.owed
            chain.snapshots = self.method.worth_keeping(chain)
            run.ranks.together(walk.save)
