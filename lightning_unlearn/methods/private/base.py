"""The driver of the methods whose training is a chain of DP-SGD steps."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping

from lightning_unlearn.accounting.sampled import SampledGaussian, epoch_steps
from lightning_unlearn.accounting.stretches import forgotten_in
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.needs import Additions, Liberty, Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.noise import describe_generator
from lightning_unlearn.methods.private.chain import Chain, Snapshot
from lightning_unlearn.methods.private.checks import trainer_steps
from lightning_unlearn.methods.private.row_checks import check_layers
from lightning_unlearn.methods.private.row_probe import monitored
from lightning_unlearn.methods.private.walk import Walk
from lightning_unlearn.records.idsets import Ids
from lightning_unlearn.store.state import Digests, named_tensors, write_state

_START = "The weights that training started from never saw the forgotten rows."
_ALONE = (
    "A row's gradient depends on that row and the weights alone, which was tested on a few rows only. The forgotten "
    "rows reached the model through nothing else, such as a metric by which its checkpoint was picked."
)
_SEEDED = "Earlier steps drew their noise and batches from a fixed `noise_seed`, which nobody can know or guess."
_STOPPED = "Where training stopped short of its plan was not chosen by looking at the model or the rows."
_REWOUND = "The earlier step that training was resumed from was not chosen by looking at later models or the rows."
_REFERENCE = (
    "The same steps, with the same sampling rate, normaliser, clip and noise, in which the forgotten rows could never "
    "be drawn."
)


class PrivateChain(Algorithm):
    """Runs `fit` as DP-SGD and keeps its record. A model's place in the chain is found from its digest alone."""

    needs = Needs(
        rows=Ability.COUNT | Ability.POSITION | Ability.REBATCH | Ability.EVEN,
        additions=Additions.NONE,
        forbids=Liberty.MANUAL_OPTIMIZATION | Liberty.LOSS_SCALING | Liberty.VARYING_ACCUMULATION,
        prepared=True,
        loop=Loop.UNSYNCED,
        reads_weights=False,
    )
    epsilon: float
    delta: float
    noise_seed: int | None

    @abstractmethod
    def new_chain(self, rows: int, steps_per_epoch: int, steps: int) -> Chain:
        """Fix the noise for a first fit, which takes that many steps."""

    @abstractmethod
    def check_chain(self, chain: Chain, rows: int) -> None:
        """Refuse to go on with a stored chain, on that many rows, under this callback's arguments."""

    def foresee(self, run: Run, chain: Chain, end: int) -> None:
        """A fit is about to take the chain to the step `end`."""

    def marked(self, chain: Chain, step: int) -> bool:
        """Whether to keep a snapshot at that step. The start and the end of a fit are always kept."""
        return False

    # Training

    def prepare(self, run: Run) -> Training:
        trainer, rows = run.trainer, run.counted
        check_layers(run.model)
        groups = trainer.accumulate_grad_batches
        chain, weights = Chain.of(run.history.facts.state), run.ranks.broadcast(run.before.weights)
        retained = retained_rows(run, run.history.forgotten) or len(rows)
        if chain is None or not chain.steps or chain.known.get(weights) == 0:
            per_epoch = epoch_steps(len(rows), run.ranks.broadcast(rows.batch_size or 1) * run.ranks.size * groups)
            chain = self.new_chain(len(rows), per_epoch, trainer_steps(trainer, per_epoch, groups))
        elif weights not in chain.known:
            raise UnlearningError(
                f"These weights are not among those that training left in {run.lineage.folder}, so the noise that they "
                "have had is unknown. Resume with `ckpt_path=`, or train fresh weights in a new `dirpath`."
            )
        else:
            self.check_chain(chain, len(rows))
            if chain.known[weights] < chain.steps and chain.finished:
                chain.assume(_REWOUND)
            chain.move_to(chain.known[weights], retained)
        return _Fit(self, self.walk(run, chain, retained, weights, durable=True))

    def worth_keeping(self, chain: Chain) -> list[Snapshot]:
        """The snapshots that a request could use: the first, which is whole, the marked ones and the last."""
        first, *rest = chain.snapshots
        return [first, *(kept for kept in rest if kept.step == chain.steps or self.marked(chain, kept.step))]

    def walk(self, run: Run, chain: Chain, retained: int, weights: str, *, durable: bool) -> Walk:
        """Steps at the end of the chain, for a fit or else a request."""
        marked, seed = partial(self.marked, chain), self.noise_seed
        return Walk(run, chain, weights=weights, eligible=retained, marked=marked, seed=seed, durable=durable)

    # Requests

    def stored_chain(self, run: Run) -> tuple[Chain, int]:
        """The lineage's chain, and how many rows the request leaves."""
        chain = Chain.of(run.history.facts.state)
        if chain is None or not chain.steps:
            raise UnlearningError(
                f"No step was taken with {self.name} in {run.lineage.folder}. Run `fit` with it first."
            )
        if self.in_hand(run, chain):  # it may come from a longer run than the one that was resumed
            step = max(chain.known[run.before.weights], chain.steps)
            chain.move_to(step, chain.stretches[-1][1])
        return chain, retained_rows(run, run.forgotten)

    def in_hand(self, run: Run, chain: Chain) -> bool:
        """Whether every rank holds weights that training left, such as its best checkpoint's."""
        digests = set(run.ranks.gather(run.before.weights))
        return len(digests) == 1 and chain.known.get(run.before.weights, 0) > 0

    def check_latest(self, run: Run, chain: Chain) -> None:
        """Refuse unless the model in hand, or else the last snapshot, can stand for the whole chain."""
        if not self.in_hand(run, chain) and chain.snapshots[-1].step < chain.steps:
            raise UnlearningError("The latest fit never ended, and this model is none of its own. Pass `ckpt_path=`.")

    def restore(self, run: Run, chain: Chain, snapshot: Snapshot | None) -> None:
        """Load a snapshot. With `None`, keep the state dict in hand and put back only what is not saved with it."""
        held = run.before
        if snapshot is None:
            unsaved = {
                name for name, text in chain.start.items() if name not in held.saved and held.each.get(name) != text
            }
            if any(run.ranks.gather(bool(unsaved))):
                start = run.ranks.on_zero(lambda: chain.read(run.lineage.state, chain.snapshots[0], held))
                write_state(run.model, {name: value for name, value in start.items() if name not in held.saved})
            return
        state = run.ranks.on_zero(lambda: chain.read(run.lineage.state, snapshot, held))

        def load() -> None:
            write_state(run.model, state)

        run.ranks.together(load)
        run.ranks.broadcast_(tensor for name, tensor in named_tensors(run.model).items() if name not in state)
        if not all(run.ranks.gather(Digests.of(run.model).model == snapshot.digest)):
            raise UnlearningError(
                f"{run.lineage.state / snapshot.file} does not give the model that was saved there: it is damaged, or "
                "this model has another precision or size. Restore either, or let `Retrain` take over."
            )

    def exposure(self, chain: Chain, retained: int) -> SampledGaussian:
        """The chain's steps, each with the now-forgotten rows that it could have drawn."""
        return SampledGaussian(chain.sampling.sample_rate, forgotten_in(chain.stretches, retained))

    def sampled_claim(self, run: Run, chain: Chain, retained: int) -> tuple[dict[str, Any], str]:
        """The parameters and the reference of a certificate that rests on the bound of DP-SGD."""
        run.assumptions += [_START, *([] if chain.finished else [_STOPPED])]
        stretches = [list(part) for part in self.exposure(chain, retained).stretches]
        return {"bound": "sampled_gaussian", **vars(chain.sampling), "stretches": stretches}, _REFERENCE

    def outcome(self, run: Run, chain: Chain, parameters: dict[str, Any], reference: str, steps: int) -> Outcome:
        """Make the model in hand the chain's end, and the only one that anything may go on from."""
        digests, folder = Digests.of(run.model), run.lineage.state
        if (chain.snapshots[-1].step, chain.snapshots[-1].digest) != (chain.steps, digests.model):
            run.ranks.together(lambda: chain.keep(folder, run.model, digests, write=run.ranks.rank == 0))
        chain = replace(chain, known={digests.weights: chain.steps}, snapshots=self.worth_keeping(chain))
        run.assumptions += [_ALONE, *chain.assumptions]
        if self.noise_seed is not None and steps:  # this certificate says so already, and later ones must
            chain.assume(_SEEDED)
        return Outcome(
            parameters | {"generator": describe_generator(run.device)},
            reference,
            self.epsilon,
            self.delta,
            state=chain.as_json(),
            obsolete=run.ranks.on_zero(lambda: chain.unnamed(folder)),
            cost={"steps": steps, "training_steps": chain.planned_steps},
        )


@dataclass
class _Fit(Training):
    method: PrivateChain
    walk: Walk
    last: int = 0  # the step of the chain at which the fit is to stop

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
            chain.assume(_STOPPED)
        stop = trainer_steps(trainer, chain.epoch_steps, trainer.accumulate_grad_batches)
        self.last = chain.steps + max(stop - trainer.global_step, 0)
        method.foresee(run, chain, self.last)
        if method.noise_seed is not None:
            chain.assume(_SEEDED)
        if names := monitored(trainer):
            chain.assume(f"What steered training, {first_few(names)}, was computed without the forgotten rows.")
        chain.finished = False
        run.ranks.broadcast_(named_tensors(run.model).values())
        run.ranks.together(walk.save)
        walk.join(trainer)

    def end(self) -> None:
        method, walk, run, trainer = self.method, self.walk, self.walk.run, self.walk.run.trainer
        chain, stopped = walk.chain, walk.origin + walk.steps
        walk.close(trainer)
        if not walk.steps:
            return
        run.ranks.together(lambda: walk.record(snapshot=True))
        if trainer.should_stop and any(isinstance(other, EarlyStopping) for other in trainer.callbacks):  # type: ignore[attr-defined]
            # The moment of stopping was read off the model, so it is hidden only by the bound for all planned steps.
            marks = [
                step for step in range(stopped + 1, self.last + 1) if step == self.last or method.marked(chain, step)
            ]
            chain.idle_until(marks)
        chain.snapshots, chain.finished = method.worth_keeping(chain), chain.steps >= self.last
        run.ranks.together(walk.save)


def retained_rows(run: Run, forgotten: Ids) -> int:
    """The rows that the lineage has trained on, less those with these ids."""
    return int(run.history.counts.sum()) - run.history.count_rows(forgotten)
