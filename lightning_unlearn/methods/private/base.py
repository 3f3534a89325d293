"""The driver of the methods whose training is a chain of DP-SGD steps."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning import host
from lightning_unlearn.accounting.sampled import SampledGaussian, epoch_steps
from lightning_unlearn.accounting.stretches import forgotten_in
from lightning_unlearn.data.sources import Ability
from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.needs import Additions, Liberty, Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.noise import describe_generator
from lightning_unlearn.methods.private.chain import SEEDED, STOPPED, Chain, Snapshot
from lightning_unlearn.methods.private.checks import check_finite, trainer_steps
from lightning_unlearn.methods.private.fit import Fit
from lightning_unlearn.methods.private.lazy import shape_lazy
from lightning_unlearn.methods.private.row_checks import check_layers
from lightning_unlearn.methods.private.steering import check_no_stop
from lightning_unlearn.methods.private.walk import Walk, file_key
from lightning_unlearn.records.idsets import Ids
from lightning_unlearn.store.state import Digests, named_tensors, write_state

_START = "The weights that training started from never saw the forgotten rows."
_ALONE = (
    "A row's gradient depends on that row and the weights alone, which was tested on a few rows only. The forgotten "
    "rows reached the model through nothing else, such as a metric by which its checkpoint was picked."
)
_GUESSABLE = (
    "Steps taken with release 0.1 drew any dropout or augmentation from the user's own generators, whose seed nobody "
    "can know or guess."
)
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
        forbids=Liberty.MANUAL_OPTIMIZATION | Liberty.LOSS_SCALING | Liberty.VARYING_ACCUMULATION | Liberty.TUNING,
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
        """A fit is about to take the chain to `end` steps, without those that were only charged."""

    def request_checks(self, run: Run) -> list[Callable[[], object]]:
        """What a request would check and a fit does not."""
        return []

    def marked(self, chain: Chain, step: int) -> bool:
        """Whether to keep a snapshot at that step. The start and the end of a fit are always kept."""
        return False

    # Training

    def prepare(self, run: Run) -> Training:
        trainer, rows = run.trainer, run.counted
        check_layers(run.model)
        check_no_stop(run.model)
        groups = trainer.accumulate_grad_batches
        chain, weights = Chain.of(run.history.facts.state), run.ranks.broadcast(run.before.weights)
        retained = retained_rows(run, run.history.forgotten) or len(rows)
        picked = False
        if chain is None or not chain.steps or chain.known.get(weights) == 0:
            per_epoch = epoch_steps(len(rows), run.ranks.broadcast(rows.batch_size or 1) * run.ranks.size * groups)
            old, chain = chain, self.new_chain(len(rows), per_epoch, trainer_steps(trainer, per_epoch, groups))
            chain.abandoned = [*old.abandoned, *(digest for digest, step in old.known.items() if step)] if old else []
        elif weights not in chain.known:
            raise UnlearningError(
                f"These weights are not among those that training left in {run.lineage.folder}, so the noise that they "
                "have had is unknown. Resume with `ckpt_path=`, or train fresh weights in a new `dirpath`."
            )
        else:
            self.check_chain(chain, len(rows))
            picked = self._go_on_from(run, chain, weights, retained)
        return Fit(self, self.walk(run, chain, retained, weights, durable=True), picked)

    def _go_on_from(self, run: Run, chain: Chain, weights: str, retained: int) -> bool:
        """End the chain where a later fit starts. Say whether a metric picked that start from among later steps."""
        chain.check_sound()
        trainer = run.trainer  # its loops are not yet restored, if `configure_optimizers` has asked for the data
        counted = (host.resumed_checkpoint(trainer) or {}).get("global_step", trainer.global_step)
        step = chain.stopped[weights] if counted and weights in chain.stopped else chain.known[weights]
        picked = step < chain.steps and weights in chain.picked
        picked = picked and (not trainer.ckpt_path or file_key(trainer.ckpt_path) == chain.picked[weights])
        if picked and weights in chain.tainted:
            raise UnlearningError(
                "This checkpoint was picked as the best by a metric of the training rows, which has no noise. Go on "
                "from the last one (`save_last=True`), and let ModelCheckpoint watch held-out data."
            )
        if counted and chain.cut and not chain.owed:
            raise UnlearningError(
                "This Trainer's count of steps tells where training stopped, which the forgotten rows had a part in, "
                "and it would set the length of this fit. Go on with a new Trainer."
            )
        if not (picked and chain.finished):  # else the choice has read the later steps, which stay charged
            if step < chain.steps and (chain.finished or picked):
                chain.assume(_REWOUND)
            chain.move_to(step, retained)
        if not counted or (picked and chain.finished):
            self._settle(chain)
        return picked and chain.finished

    def _settle(self, chain: Chain) -> None:
        """Charge the steps that fits left untaken. Then neither length nor snapshots tell where they ended."""
        if chain.owed > chain.steps:
            steps = range(chain.steps + 1, chain.owed + 1)
            chain.idle_until(chain.owed, [step for step in steps if step == chain.owed or self.marked(chain, step)])
        chain.owed, chain.snapshots = 0, self.worth_keeping(chain)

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
        chain.check_sound()
        if run.before.weights in chain.tainted and chain.known.get(run.before.weights, 0) < chain.steps:
            rank_zero_warn(
                "This checkpoint was picked as the best by a metric of the training rows, which has no noise. The last "
                "step's weights take its place. Let ModelCheckpoint watch held-out data."
            )
        if self.in_hand(run, chain):  # it may come from a longer run than the one that was resumed
            step = max(chain.known[run.before.weights], chain.steps)
            chain.move_to(step, chain.stretches[-1][1])
        self._settle(chain)
        return chain, retained_rows(run, run.forgotten)

    def in_hand(self, run: Run, chain: Chain) -> bool:
        """Whether every rank holds weights that training left, such as its best checkpoint's."""
        digests = set(run.ranks.gather(run.before.weights))
        return len(digests) == 1 and chain.known.get(run.before.weights, 0) > 0 and not digests & {*chain.tainted}

    def check_latest(self, run: Run, chain: Chain) -> None:
        """Refuse unless the model in hand, or else the last snapshot, can stand for the whole chain."""
        if not self.in_hand(run, chain) and chain.snapshots[-1].step < chain.steps:
            raise UnlearningError("The latest fit never ended, and this model is none of its own. Pass `ckpt_path=`.")

    def restore(self, run: Run, chain: Chain, snapshot: Snapshot | None) -> None:
        """Load a snapshot. With `None`, keep the state dict in hand and put back only what is not saved with it."""
        held = Digests.of(run.model) if snapshot else run.before  # a damaged snapshot may have been written already
        if snapshot is None:
            unsaved = {
                name for name, text in chain.start.items() if name not in held.saved and held.each.get(name) != text
            }
            if any(run.ranks.gather(bool(unsaved))):
                start = run.ranks.on_zero(lambda: chain.read(run.lineage.state, chain.snapshots[0], held))
                write_state(run.model, {name: value for name, value in start.items() if name not in held.saved})
                now = Digests.of(run.model).each
                if not all(run.ranks.gather(all(now[name] == chain.start[name] for name in unsaved))):
                    raise _damaged(run, chain.snapshots[0])
            return
        state = run.ranks.on_zero(lambda: chain.read(run.lineage.state, snapshot, held))

        def load() -> None:
            shape_lazy(run.model, state)
            write_state(run.model, state)

        run.ranks.together(load)
        run.ranks.broadcast_(tensor for name, tensor in named_tensors(run.model).items() if name not in state)
        if not all(run.ranks.gather(Digests.of(run.model).model == snapshot.digest)):
            raise _damaged(run, snapshot)

    def exposure(self, chain: Chain, retained: int) -> SampledGaussian:
        """The chain's steps, each with the now-forgotten rows that it could have drawn."""
        return SampledGaussian(chain.sampling.sample_rate, forgotten_in(chain.stretches, retained))

    def sampled_claim(self, run: Run, chain: Chain, retained: int) -> tuple[dict[str, Any], str]:
        """The parameters and the reference of a certificate that rests on the bound of DP-SGD."""
        run.assumptions += [_START, *([] if chain.finished else [STOPPED]), *([_GUESSABLE] if chain.earlier else [])]
        stretches = [list(part) for part in self.exposure(chain, retained).stretches]
        parameters = {"bound": "sampled_gaussian", **vars(chain.sampling), "stretches": stretches}
        if (total := int(run.history.counts.sum())) != round(chain.sampling.normaliser / chain.sampling.sample_rate):
            parameters["lineage_rows"] = total  # the chain was begun again on some of them
        return parameters, _REFERENCE

    def outcome(self, run: Run, chain: Chain, parameters: dict[str, Any], reference: str, steps: int) -> Outcome:
        """Make the model in hand the chain's end, and the only one that anything may go on from."""
        run.ranks.together(lambda: check_finite(run.model))
        digests, folder = Digests.of(run.model), run.lineage.state
        if (chain.snapshots[-1].step, chain.snapshots[-1].digest) != (chain.steps, digests.model):
            run.ranks.together(lambda: chain.keep(run.lineage, run.model, digests, write=run.ranks.rank == 0))
        chain.snapshots = self.worth_keeping(chain)
        chain.know_only(digests.weights)
        run.assumptions += [_ALONE, *chain.assumptions]
        if self.noise_seed is not None and steps:  # this certificate says so already, and later ones must
            chain.assume(SEEDED)
        return Outcome(
            parameters | {"generator": describe_generator(run.device)},
            reference,
            self.epsilon,
            self.delta,
            state=chain.as_json(),
            obsolete=run.ranks.on_zero(lambda: chain.unnamed(folder)),
            cost={"steps": steps, "training_steps": chain.planned_steps},
        )


def _damaged(run: Run, snapshot: Snapshot) -> UnlearningError:
    return UnlearningError(
        f"{run.lineage.state / snapshot.file} does not give the model that was saved there: it is damaged, or this "
        "model has another precision or size. Restore either, or let `Retrain` take over."
    )


def retained_rows(run: Run, forgotten: Ids) -> int:
    """The rows that the lineage has trained on, less those with these ids."""
    return int(run.history.counts.sum()) - run.history.count_rows(forgotten)
