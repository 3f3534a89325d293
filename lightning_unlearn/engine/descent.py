"""Which weights descend from the latest clean model, by training without the forgotten rows.

Such training is post-processing, so the request's claim holds for its result against the reference run followed by the
same training. A method whose needs have `fits_from_state` starts from that instead, which the claim covers too.
"""

from collections.abc import Iterable

from lightning.pytorch.callbacks import StochasticWeightAveraging

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.host import casts
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.needs import Loop, Needs
from lightning_unlearn.engine.run import Run
from lightning_unlearn.records.history import History
from lightning_unlearn.store.checkpoints import missed_a_request
from lightning_unlearn.store.state import Digests, combine


def descends(run: Run, digests: Digests) -> bool:
    """Whether the ledger knows a model as the clean one, or as trained on from it. Rank 0 asks."""
    history, certificate = run.history, run.history.certificate
    if certificate is None or not certificate.forgets_rows:
        return False
    identity = _identity(history, digests)
    if digests.model == certificate.model_digest or identity == history.facts.checkpoint_weights:
        return True
    return run.lineage.ledger.requests_behind(_mark(history, identity)) is not None


class Descent:
    """Follows one `fit`, and marks in the ledger the weights that it can vouch for. Rank 0 alone does anything."""

    def __init__(self, run: Run, needs: Needs) -> None:
        history = run.history
        self.run, self.own_loop = run, needs.loop is Loop.OWN
        self.sound = run.ranks.rank == 0 and history.certificate is not None and history.certificate.forgets_rows
        # Clean weights in an old model object would meet the plain attributes that only a request resets.
        self.sound &= not (history.facts.attributes and missed_a_request(run.model, history.requests))
        self.from_state = self.own_loop and needs.fits_from_state
        self.start: Digests | None = run.before if self.sound and descends(run, run.before) else None
        self.epoch: int | None = None  # that of the latest step

    def note_cast(self) -> None:
        """The Trainer's precision may have given the clean weights another type."""
        if self.start and casts(self.run.trainer):
            self.start = Digests.of(self.run.model)

    def before_step(self) -> None:
        """A hook may have loaded other weights by the first step, or an old checkpoint between two epochs."""
        run = self.run
        self.sound &= run.history.facts.tracked  # or nothing shows that the forgotten rows were left out
        if not self.sound or self.epoch == run.trainer.current_epoch:
            return
        if not self.from_state:
            now = Digests.of(run.model)
            self.sound = (now == self.start or descends(run, now)) if self.epoch is None else not self._is_old(now)
        self.epoch = run.trainer.current_epoch

    def note(self, digests: Digests | None = None, saved: Iterable[str] = ()) -> None:
        """Mark the model in hand, or that of a checkpoint with the state dicts that are `saved` in it."""
        if not self.own_loop:  # in which the model is not whole before the end
            self._vouch(digests, saved)

    def after_steps(self) -> None:
        """From here on, only Lightning's averaging has a reason to change the weights."""
        self._vouch(None, ())
        averages = either(StochasticWeightAveraging, "WeightAveraging")
        self.sound &= not self.own_loop and any(isinstance(c, averages) for c in callbacks_of(self.run.trainer))

    def _vouch(self, digests: Digests | None, saved: Iterable[str]) -> None:
        run, history, facts = self.run, self.run.history, self.run.history.facts
        if not self.sound or self.epoch is None:
            return
        digests = digests or Digests.of(run.model)
        self.sound = self.from_state or not self._is_old(digests)
        if self.sound:
            facts.later_assumptions = [*dict.fromkeys([*facts.later_assumptions, *run.assumptions])]
            marks = [_mark(history, name) for name in (_identity(history, digests), *saved)]
            weights = dict.fromkeys(marks, history.requests)
            run.lineage.ledger.update(weights=weights, later_assumptions=facts.later_assumptions)

    def _is_old(self, digests: Digests) -> bool:
        behind = self.run.lineage.ledger.requests_behind(digests.weights)
        return behind is not None and behind < self.run.history.requests


def _identity(history: History, digests: Digests) -> str:
    """A digest that survives a checkpoint: of the state dict, and of those other buffers that training has changed."""
    start = history.facts.start_digests if history.facts.watched else {}
    return combine({n: text for n, text in digests.each.items() if n in digests.saved or text != start.get(n)})


def _mark(history: History, identity: str) -> str:
    return f"{identity} descends from {history.requests}"
