"""The hooks and flags of release 0.1, for methods that were written against them. No shipped method uses them."""

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from inspect import getattr_static, signature
from itertools import chain
from typing import Any

from lightning.pytorch import LightningModule

from lightning_unlearn.engine.algorithm import Algorithm, Training
from lightning_unlearn.engine.needs import Additions, Loop, Needs
from lightning_unlearn.engine.run import Outcome, Run

_ARGUMENTS = {"prepare": "run", "algorithm": "model"}  # by which a hook is told from a helper of the same name


@dataclass(frozen=True)
class _Flag:
    """Reads as `needs` says, unless a subclass or an instance has set its own value."""

    read: Callable[[Needs], bool]

    def __get__(self, method: "OldHooks | None", owner: Any) -> bool:
        return self.read(owner.needs if method is None else member(method._chosen or method, "needs"))


class OldHooks(Algorithm):
    """Each hook does what the algorithm would, so that an override may call `super()`."""

    prepared = _Flag(lambda needs: needs.prepared)
    own_loop = atomic_fit = _Flag(lambda needs: needs.loop is Loop.OWN)
    syncs_gradients = _Flag(lambda needs: needs.loop is Loop.UNSYNCED)
    reads_retained = _Flag(lambda needs: needs.reads_retained)
    reads_weights = _Flag(lambda needs: needs.reads_weights)
    accepts_new_rows = _Flag(lambda needs: needs.additions is Additions.ANY)
    forgets_rows = _Flag(lambda needs: needs.forgets_rows)
    _chosen: Any = None

    def bind(self, model: LightningModule) -> None:
        """Sees the model first, and may set the flags."""

    def check_fit(self, run: Run) -> None:
        """As `prepare`."""
        if "_training" not in vars(run):
            vars(run)["_training"] = member(self._chosen or self, "prepare")(run)

    def train_loader(self, run: Run) -> Iterable[Any] | None:
        """As `Training.batches`."""
        return _training(run).batches()

    def begin_fit(self, run: Run) -> None:
        """As `Training.begin`."""
        _training(run).begin()

    def train(self, run: Run) -> None:
        """As `Training.train`."""
        _training(run).train()

    def end_fit(self, run: Run) -> None:
        """As `Training.end`."""
        _training(run).end()


class OldRequestHooks(OldHooks):
    """For a callback that picks another algorithm than itself. The engine calls these only if one is overridden."""

    def check(self, run: Run) -> Any:
        return self._chosen.check(run)

    def forget(self, run: Run, plan: Any) -> Outcome:
        return self._chosen.forget(run, plan)  # type: ignore[no-any-return]

    def tidy(self, run: Run) -> None:
        self._chosen.tidy(run)

    def untouched(self, model: LightningModule) -> Collection[str]:
        return self._chosen.untouched(model)  # type: ignore[no-any-return]


def member(method: Algorithm, name: str) -> Any:
    """The hook or value that the engine means. In release 0.1 these names were free for a method's own use."""
    own = getattr(method, name)
    if name != "needs" and callable(own) and _takes_one(own) and _declares_needs(method):
        return own  # no method of that release could declare `Needs`
    inherited = (getattr(super(owner, method), name, None) for owner in type(method).__mro__)
    return next(value for value in chain([own], inherited) if _is_meant(name, value))


def _is_meant(name: str, value: Any) -> bool:
    if name == "needs":
        return isinstance(value, Needs)
    if not callable(value):
        return False
    first = next(iter(signature(value).parameters.values()), None)
    if first is None:
        return False
    annotated = name == "prepare" and first.annotation in (Run, "Run")
    return annotated or first.kind is first.VAR_POSITIONAL or first.name.lstrip("_") == _ARGUMENTS[name]


def _takes_one(hook: Callable[..., Any]) -> bool:
    try:
        signature(hook).bind(None)
    except TypeError:
        return False
    return True


def _declares_needs(method: Algorithm) -> bool:
    own = [kind for kind in type(method).__mro__ if not kind.__module__.startswith("lightning_unlearn.")]
    return any(isinstance(vars(kind).get("needs"), Needs) for kind in own)


def _warn_of_skipped(method: Algorithm) -> None:
    for name, argument in _ARGUMENTS.items():
        if callable(own := getattr(method, name)) and member(method, name) != own:
            warnings.warn(
                f"{type(method).__name__}.{name} IS NOT CALLED: it is taken for a helper of your own, as it was in "
                f"release 0.1. To override the hook, write `def {name}(self, {argument})`. Otherwise rename it.",
                stacklevel=1,
            )


def adapted(method: OldHooks, algorithm: Algorithm, model: LightningModule) -> Algorithm:
    """The algorithm itself, unless the method's class or instance overrides one of the old hooks or flags."""
    method._chosen = None if algorithm is method else algorithm
    method.bind(model)
    _warn_of_skipped(method)
    bases = [base for base in (OldHooks, OldRequestHooks) if isinstance(method, base)]
    old = {name: value for base in bases for name, value in vars(base).items() if name[0] != "_"}
    overridden = any(getattr_static(method, name) is not value for name, value in old.items())
    overridden |= any(member(method, name) != getattr(method, name) for name in ("needs", "prepare"))
    return _Adapter(method, algorithm) if overridden else algorithm


class _Adapter(Algorithm):
    def __init__(self, method: OldHooks, algorithm: Algorithm) -> None:
        self.method, needs = method, member(algorithm, "needs")
        kept = Additions.NONE if needs.additions is Additions.NONE else Additions.UNDER_KNOWN_IDS
        self.needs = replace(
            needs,
            loop=Loop.OWN if method.own_loop else Loop.UNSYNCED if method.syncs_gradients else Loop.LIGHTNING,
            additions=Additions.ANY if method.accepts_new_rows else kept,
            prepared=method.prepared,
            reads_retained=method.reads_retained,
            reads_weights=method.reads_weights and not method.own_loop,
            forgets_rows=method.forgets_rows,
        )
        vars(self).update({name: getattr(method, name) for name in ("check", "tidy", "untouched", "copy_first_values")})

    @property
    def name(self) -> str:
        return self.method.name

    def prepare(self, run: Run) -> Training:
        return _Hooked(self.method, run)

    def forget(self, run: Run, plan: Any) -> Outcome:
        return self.method.forget(run, plan)


@dataclass
class _Hooked(Training):
    method: OldHooks
    run: Run

    def batches(self) -> Iterable[Any] | None:
        self.method.check_fit(self.run)
        OldHooks.check_fit(self.method, self.run)  # an override that skips `super()` skipped only checks
        return self.method.train_loader(self.run)

    def begin(self) -> None:
        if self.run.record_fit and not self.method.atomic_fit:
            self.run.record_fit()
        self.method.begin_fit(self.run)

    def request_checks(self, run: Run) -> Iterable[Callable[[], object]]:
        return _training(self.run).request_checks(run)

    def train(self) -> None:
        self.method.train(self.run)

    def end(self) -> None:
        self.method.end_fit(self.run)


def _training(run: Run) -> Training:
    return vars(run).get("_training") or Training()
