"""The user's hooks that see a batch or its loss, which have no noise. They must not steer the optimizer or mix rows."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn._namespaces import either, from_lightning
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.objects import leaves
from lightning_unlearn.store.state import digest

Hook = tuple[object, str]

# How many of each hook's first arguments, after a callback's Trainer and module, come from the rows.
_SEES = {"on_train_batch_start": 1, "on_train_batch_end": 2, "on_before_backward": 1, "on_after_backward": 0}
_SEES |= dict.fromkeys(("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end"), 0)
_METRICS = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}


def hooks_that_read_rows(trainer: Trainer, model: LightningModule, traces: Collection[str]) -> list[Hook]:
    """Those that use such an argument, or one of the `traces` of `training_step`: a logged name or an attribute."""
    holders = [model, *callbacks_of(trainer)]
    return [(holder, name) for holder in holders for name in _SEES if _reads_rows(holder, name, set(traces))]


@contextmanager
def optimizer_guarded(trainer: Trainer, hooks: list[Hook], refuse: Callable[[str], None]) -> Iterator[None]:
    """Call `refuse` with the reason, and raise, if one of these hooks changes the optimizer's settings or the batch."""

    def settings() -> str:
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        return digest([[value for name, value in group.items() if name != "params"] for group in groups])

    def guarded(name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        watched = args if name == "on_train_batch_start" else ()
        tensors = _tensors(watched)  # held, so that their ids stay their own
        before, versions, result = settings(), _versions(tensors), hook(*args, **kwargs)
        if _versions(_tensors(watched)) != versions:
            reason = (
                f"`{name}` changes the batch, where it cannot be tested for mixing rows. Do that in "
                "`on_after_batch_transfer` or `training_step`."
            )
        elif settings() != before:
            reason = (
                f"`{name}` reads a batch or its loss, which have no noise, and changed the optimizer's settings. "
                "Return a scheduler from `configure_optimizers`, and let it watch held-out data at most."
            )
        else:
            return result
        refuse(reason)
        raise UnlearningError(reason)

    with ExitStack() as stack:
        for holder, name in hooks:
            stack.enter_context(shadowed(holder, **{name: partial(guarded, name, getattr(holder, name))}))
        yield


def _tensors(arguments: Any) -> list[Tensor]:
    return [part for part in leaves(arguments) if isinstance(part, Tensor)]


def _versions(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), tensor._version) for tensor in tensors]


def _reads_rows(holder: object, name: str, traces: set[str]) -> bool:
    hook = inspect.unwrap(getattr(holder, name))
    code = getattr(hook, "__code__", None)
    if code is None or from_lightning(hook) or hook.__module__.startswith("lightning_unlearn."):
        return False
    first, parameters = 2 * isinstance(holder, either(Callback)), list(inspect.signature(hook).parameters.values())
    seen = {p.name for p in parameters[first : first + _SEES[name]]}
    seen |= {p.name for p in parameters if p.kind is p.VAR_POSITIONAL and _SEES[name]}
    loads = [step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD_FAST")]
    used = {*code.co_cellvars, *(part for load in loads for part in (load if isinstance(load, tuple) else (load,)))}
    texts = {text.removesuffix("_epoch").removesuffix("_step") for text in code.co_consts if isinstance(text, str)}
    names = set(code.co_names)
    gradients = name == "on_after_backward" and "grad" in names
    return bool(seen & used or names & traces or (names & _METRICS and texts & traces) or gradients)
