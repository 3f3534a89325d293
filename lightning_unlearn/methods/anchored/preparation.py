"""The anchored methods' part in `fit`: they keep its start, and try out what a request will need."""

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.utils.data import Subset

from lightning_unlearn._lightning.bases import overrides
from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.host import casts
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.scrub import held_optimizers
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.anchored import initial
from lightning_unlearn.methods.anchored.coverage import cover
from lightning_unlearn.methods.anchored.guard import OLD_OPTIMIZER
from lightning_unlearn.store.objects import leaves
from lightning_unlearn.store.state import Bindings, Digests, digest_each, named_modules, named_tensors


@dataclass
class Preparation(Training):
    """`check_trainer` and `try_start` are the method's own checks. The second may be costly, and runs once."""

    run: Run
    public: tuple[str, ...]
    vouched: bool
    check_trainer: Callable[[Run], object]
    try_start: Callable[[Run], object]
    stepped: bool = False
    tried: bool = False
    last: dict[str, str] | None = None  # the parameters after the last step, if a hook may yet write to them
    rewritten: bool = False

    def begin(self) -> None:
        run, values = self.run, self.run.first_values
        run.first_values = None
        run.ranks.on_zero(lambda: initial.settle(run, values, vouched=self.vouched))

    def after_steps(self) -> None:
        run, averages = self.run, either(StochasticWeightAveraging, "WeightAveraging")
        hooked = overrides("on_train_end", run.model) or overrides("on_fit_end", run.model)
        if hooked and run.ranks.rank == 0 and not any(isinstance(c, averages) for c in callbacks_of(run.trainer)):
            self.last = digest_each(dict(run.model.named_parameters()))

    def end(self) -> None:
        model, ledger = self.run.model, self.run.lineage.ledger
        if self.last is not None and self.last != digest_each(dict(model.named_parameters())):
            self.rewritten = ledger.requests_behind(Digests.of(model).weights) is None  # or it is a checkpoint's

    def request_checks(self, run: Run) -> list[Callable[[], object]]:
        checks = [self.check_trainer, partial(cover, patterns=self.public) if self.tried else self.try_start]
        checks.append(self._check_end)
        if not self.stepped:
            checks += [self._check_hooks, _check_optimizers, _check_data_set]
            if "lazy" in run.before.each.values():  # the anchor must wait until the layers have their shapes
                del checks[1]
            else:
                checks.append(self._check_public)
        self.stepped, self.tried = True, self.tried or self.try_start in checks
        return [partial(check, run) for check in checks]

    def _check_public(self, run: Run) -> None:
        try:
            public = cover(run, self.public).public
        except UnlearningError:  # the method's own checks have said so
            return
        tensors, modules = named_tensors(run.model), named_modules(run.model)
        groups = [group for optimizer in run.trainer.optimizers for group in optimizer.param_groups]
        stepped = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}

        def learns(name: str) -> bool:
            owner, _, own = name.rpartition(".")
            return id(tensors.get(name)) in stepped or (own == "running_mean" and modules[owner].training)

        if learning := [name for name in public if learns(name)]:
            raise UnlearningError(
                f"{first_few(learning)} are declared public, but this fit is set to train them. Narrow `public`, or "
                "freeze them, with any BatchNorm among them in eval mode."
            )

    def _check_end(self, run: Run) -> None:
        if self.rewritten:
            raise UnlearningError(
                "`on_train_end` or `on_fit_end` writes to the weights. In a request, that cannot be told from loading "
                "the old model. Do it after `fit` instead, or load a checkpoint that this training has saved."
            )

    def _check_hooks(self, run: Run) -> None:
        parameters = [name for name, tensor in named_tensors(run.model).items() if isinstance(tensor, nn.Parameter)]
        found, now = self.run.before.each, run.before.each
        if casts(run.trainer) and found != run.history.facts.start_digests:  # a later fit's are from before the cast
            return
        if replaced := [name for name in parameters if found.get(name, "lazy") not in ("lazy", now[name])]:
            raise UnlearningError(
                f"A hook such as `on_fit_start` or `on_train_start` writes to {first_few(replaced)}. In a request, "
                "that cannot be told from loading the old model. Do it in `__init__` or before `fit` instead."
            )


def _check_optimizers(run: Run) -> None:
    """A module that keeps its optimizer as an attribute may or may not build another when it is asked again."""
    held = [optimizer for optimizer in held_optimizers(run.model) if optimizer in run.trainer.optimizers]
    if not held:
        return
    bindings = Bindings(run.model)
    groups: list[tuple[Any, Any]] = [(group, dict(group)) for optimizer in held for group in optimizer.param_groups]
    try:
        again = list(leaves(run.model.configure_optimizers()))
    finally:
        bindings.restore()
        for group, settings in groups:  # a new scheduler sets the rate
            group.update(settings)
    if any(made is optimizer for made in again for optimizer in held):
        raise UnlearningError(OLD_OPTIMIZER)


def _check_data_set(run: Run) -> None:
    """A request's loader serves a `Subset`, which must not pass on what the data set knows of all its rows."""
    kinds = [kind for owner in (run.model, *callbacks_of(run.trainer)) for kind in type(owner).__mro__]
    for function in (f for kind in kinds for f in vars(kind).values() if inspect.isfunction(f)):
        if run.rows is not None and "train_dataloader" in function.__code__.co_names:
            names = [i.argval if i.opname in ("LOAD_ATTR", "LOAD_METHOD") else "" for i in dis.Bytecode(function)]
            for *path, name in zip(names, names[1:], names[2:], strict=False):
                if path == ["train_dataloader", "dataset"] and name not in ("", "dataset", "indices", *dir(Subset)):
                    raise UnlearningError(
                        f"`{function.__qualname__}` reads `train_dataloader.dataset.{name}`, but a request's loader "
                        "serves a `Subset` of that data set. Hand the module what it needs in another way."
                    )
