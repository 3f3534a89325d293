"""What training writes to a model's plain attributes is noted as it happens, and undone by a request."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_unlearn.data.ids import Roots
from lightning_unlearn.engine.checks import stray_tensors
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.attributes import ABSENT, Attributes, Kept, figures_in, plain_attributes, write_attributes
from lightning_unlearn.store.state import named_modules

# What `validate`, `test`, `predict` or a tuner changed, none of which opens the ledger.
_UNRECORDED: WeakKeyDictionary[nn.Module, dict[str, Kept]] = WeakKeyDictionary()


class Watch:
    """The attributes that change from now on, with the values that they have now."""

    def __init__(self, model: nn.Module, ignored: Container[str] = ()) -> None:
        self.model, self.start, self._ignored = model, Attributes(model), ignored

    def changes(self) -> dict[str, Kept]:
        """So far."""
        changes = Attributes(self.model).changed_since(self.start)
        return {name: kept for name, kept in changes.items() if name not in self._ignored}

    def excuse_setup(self) -> list[str]:
        """Take what hooks have put into unset attributes so far for first values. Name those that hold figures."""
        now = Attributes(self.model)
        unset = [name for name, kept in now.changed_since(self.start).items() if kept in (ABSENT, ("constant", None))]
        self.start.values |= {name: now.values[name] for name in unset}
        return [name for name in unset if figures_in(now.values[name])]

    def note(self) -> dict[str, Kept]:
        """The changes, and those of the earlier runs in this process, with the earliest values."""
        _UNRECORDED[self.model] = self.changes() | _UNRECORDED.get(self.model, {})
        return _UNRECORDED[self.model]

    def undo(self) -> list[str]:
        """Put the values back, and name those that cannot be rebuilt."""
        return write_attributes(self.model, self.changes())

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """A request that fails leaves the model as it was."""
        try:
            yield
        except BaseException:
            self.undo()
            raise


def record_attributes(run: Run, learnt: Mapping[str, Kept]) -> None:
    """Store the first values of attributes that have changed. Rank 0 runs this, once the ledger exists."""
    facts = run.history.facts
    # After a training that nobody watched, only zeros and empty containers are known to be first values.
    new = {
        n: kept for n, kept in learnt.items() if n not in facts.attributes and (facts.watched or not figures_in(kept))
    }
    if new:
        values = new | _stored(run)
        checkpoints.save(run.lineage.attributes, {"attributes": values})
        run.lineage.ledger.update(attributes=sorted(values))
        facts.attributes = sorted(values)


def reset_attributes(run: Run, *, trains: bool = False) -> None:
    """Give every attribute that training changed its value from before. A method that `trains` fills them anew."""
    facts = run.history.facts
    noted = {n: kept for n, kept in _UNRECORDED.get(run.model, {}).items() if facts.watched or not figures_in(kept)}
    values = noted | (run.ranks.on_zero(lambda: _stored(run)) if facts.attributes else {})
    run.reset = sorted(values)

    def write() -> None:
        if values:
            watch = Watch(run.model)
            run.stack.enter_context(watch.undone_on_failure())
            if failed := write_attributes(
                run.model, {n: v for n, v in values.items() if watch.start.values.get(n) != v}
            ):
                raise _refusal(failed, "cannot be put back as they were")
            if not trains and (lost := [name for name in values if figures_in(watch.start.values.get(name)) > 1]):
                rank_zero_warn(
                    f"The plain attributes {first_few(lost)} were computed from the rows, and are reset. If the model "
                    "needs them, compute them again from the retained rows."
                )

    run.ranks.together(write)
    if vouched := [name for name in run.reset if figures_in(values[name])]:
        run.assumptions.append(
            f"The plain attributes that training changed ({', '.join(vouched)}) were reset to their first values, "
            "which do not depend on the training data."
        )


@contextmanager
def watched_request(run: Run, *, model_has_run: bool) -> Iterator[None]:
    """A request's own training shows which attributes an unwatched one wrote. They began with what that left."""
    watch = Watch(run.model, run.supplied)
    yield
    learnt = {name: kept for changes in run.ranks.gather(watch.changes()) for name, kept in changes.items()}
    if not run.history.facts.watched:
        doubtful = {name: figures_in(kept) for name, kept in learnt.items() if name not in run.reset}
        if model_has_run and (arrays := sorted(name for name, size in doubtful.items() if size > 1)):
            raise _refusal(arrays, "have no known first values")
        if names := sorted(name for name, size in doubtful.items() if size):
            run.assumptions.append(_vouched(names))
    run.ranks.on_zero(lambda: record_attributes(run, learnt))
    run.reset = sorted({*run.reset, *learnt})


def check_attributes(run: Run, shapes: set[object]) -> None:
    """Refuse a copy of the weights. Any other tensor that no training was seen to write is vouched for."""
    vouched = set()
    for prefix, module in named_modules(run.model).items():
        plain = {} if isinstance(module, Metric) else plain_attributes(module)
        plain.pop("_hparams", None)
        roots = () if run.rows is None else run.rows.roots.datasets
        for name, value in plain.items():  # such as a replay buffer
            if isinstance(value, Dataset) and not any(
                root is own for root in Roots.of(value).datasets for own in roots
            ):
                vouched.add(f"{prefix}.{name}".lstrip("."))
        for name, tensor in stray_tensors(plain, run.model):
            if (name := f"{prefix}.{name}".lstrip(".")) in run.reset:
                continue
            if tensor.shape in shapes and tensor.is_floating_point():
                raise UnlearningError(
                    f"The module's attribute `{name}` looks like a copy of its weights, through which the old model "
                    "could come back. Set it to None first, or register it as a buffer or a submodule."
                )
            vouched.add(name)
    if vouched:
        run.assumptions.append(_vouched(sorted(vouched)))


def unreset(run: Run) -> list[str]:
    """The assumption for the figures that set-up hooks computed, or that release 0.1 saw training change."""
    names = sorted(set(run.history.facts.learnt_attributes) - set(run.reset))
    return [_vouched(names)] if names else []


def _stored(run: Run) -> dict[str, Kept]:
    names, path = run.history.facts.attributes, run.lineage.attributes
    values: dict[str, Kept] = checkpoints.load(path)["attributes"] if names else {}
    if not values.keys() >= set(names):
        raise UnlearningError(f"{path} is older than the ledger. Restore the lineage's folder as a whole.")
    return values


def _vouched(names: list[str]) -> str:
    return f"The module's plain attributes ({', '.join(names)}) carry nothing of the forgotten rows."


def _refusal(names: list[str], cause: str) -> UnlearningError:
    return UnlearningError(
        f"Training writes to the module's plain attributes {first_few(names)}, which {cause}, so they could carry the "
        "forgotten rows. Pass a newly built model that has only the weights loaded, or register them as buffers."
    )
