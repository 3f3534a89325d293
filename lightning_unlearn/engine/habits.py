"""Which parameters the fits left frozen and which buffers they left alone, so that a request can train as they did."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from lightning_unlearn.engine.run import Run
from lightning_unlearn.store.state import Digests, digest_each, named_tensors

# The flags that hooks changed during the latest fit, as they were before. A model in a new process still has those.
_FIRST_FLAGS: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


class Habits:
    """Watches one fit, from the moment at which the model is as training will find it."""

    def __init__(self, run: Run, first: bool) -> None:
        self.model, facts, tensors = run.model, run.history.facts, named_tensors(run.model)
        self._flags = _flags(run.model)
        frozen = {name for name, trainable in self._flags.items() if not trainable}
        if first or facts.frozen is not None:
            facts.frozen = sorted(frozen if first else frozen.intersection(facts.frozen or ()))
        # A buffer of zeros is a sum that has yet to start, or has been cleared at the end of an epoch.
        buffers = [n for n in tensors if n not in self._flags and run.before.each[n] != "lazy"] if first else []
        names = [name for name in buffers if tensors[name].to_dense().any()] if first else facts.constants
        self._constants = {name: run.before.each.get(name) for name in names}
        facts.constants = []  # until the fit has ended well

    def note_flags(self) -> None:
        """On every rank, at the end."""
        now = _flags(self.model)
        _FIRST_FLAGS[self.model] = {name: was for name, was in self._flags.items() if now.get(name, was) != was}

    def constants(self, now: Digests) -> list[str]:
        """The buffers that no fit has written to."""
        return [name for name, text in self._constants.items() if now.each.get(name) == text]


def note_written_constants(run: Run) -> None:
    """A buffer that a request has written to is no constant."""
    facts, tensors = run.history.facts, named_tensors(run.model)
    now = digest_each({name: tensors[name] for name in facts.constants if name in tensors})
    kept = run.ranks.broadcast([name for name, text in now.items() if text == run.before.each.get(name)])
    if kept != facts.constants:
        facts.constants = kept
        run.ranks.on_zero(lambda: run.lineage.ledger.update(constants=kept))


@contextmanager
def trainable_as_in_fit(run: Run, covered: Collection[str]) -> Iterator[None]:
    """Undo what hooks froze or unfroze on the way, and unfreeze for a while what only a later fit had frozen."""
    facts, tensors, first = run.history.facts, named_tensors(run.model), _FIRST_FLAGS.get(run.model, {})
    for name in first.keys() & set(covered):
        tensors[name].requires_grad_(first[name])
    trained = set() if facts.frozen is None else facts.start_digests.keys() - {*facts.frozen, *first}
    thawed = [tensors[name] for name in covered if name in trained and not tensors[name].requires_grad]
    for tensor in thawed:
        tensor.requires_grad_(True)
    try:
        yield
    finally:
        for tensor in thawed:
            tensor.requires_grad_(False)


def _flags(model: nn.Module) -> dict[str, bool]:
    return {name: t.requires_grad for name, t in named_tensors(model).items() if isinstance(t, nn.Parameter)}
