"""The anchor: a full set of values for a model that does not depend on its training data."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_unlearn.engine.checks import storage_of
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.anchored.coverage import Coverage
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.state import (
    Snapshot,
    combine,
    digest_each,
    named_modules,
    named_state,
    named_tensors,
    plain_name,
)

Anchor = str | nn.Module | Mapping[str, Any] | Callable[[], nn.Module | Mapping[str, Any]]

DESCRIPTIONS = {
    "fresh": "a fresh initialisation",
    "zero": "zero",
    "initial": "the weights from before the first fit",
    "supplied": "the supplied anchor",
}


def held(anchor: Anchor) -> Anchor:
    """Check the argument `anchor`. Given weights are copied now, since they may be those about to be trained."""
    if isinstance(anchor, nn.Module | Mapping):
        return _values(anchor)
    if callable(anchor) or anchor in ("fresh", "zero", "initial"):
        return anchor
    raise ValueError(
        f"`anchor` must be 'fresh', 'zero', 'initial', a factory, a module or a state dict, but got {anchor!r}."
    )


def kind_of(anchor: Anchor) -> str:
    """One of the keys of `DESCRIPTIONS`."""
    return anchor if isinstance(anchor, str) else "supplied"


def save_initial(run: Run) -> None:
    """Keep the weights for `anchor="initial"`, if the model still has them."""
    untrained = run.trainer.global_step == 0 and "lazy" not in run.before.each.values()
    if untrained and not run.lineage.initial.exists() and run.before.each == run.history.facts.start_digests:
        checkpoints.save(run.lineage.initial, {"state": checkpoints.plain(named_state(run.model), [])})


def anchor_values(run: Run, anchor: Anchor, coverage: Coverage) -> dict[str, Any]:
    """A value for every covered parameter and buffer. Rank 0 runs this, and the model is left as it was."""
    state = named_state(run.model)
    values: dict[str, Any] = {}
    if anchor == "zero":
        values = {name: torch.zeros_like(state[name], device="cpu") for name in coverage.parameters}
    elif anchor == "initial":
        values = _initial(run)
        run.assumptions.append("The weights at the start of the first fit do not depend on the training data.")
    elif not isinstance(anchor, str):
        values = _supplied(run, anchor if isinstance(anchor, Mapping) else _made(run, anchor, coverage), coverage)
        run.assumptions.append("The supplied anchor does not depend on the training data.")
    names = [*coverage.parameters, *coverage.buffers]
    lacking = [name for name in names if name not in values]
    values |= _fresh(run.model, lacking) if lacking else {}
    if anchor == "fresh":
        rank_zero_warn(
            "`anchor='fresh'` starts from a new initialisation, which discards any pretraining. To keep public "
            "pretrained weights, pass them as `anchor`, or declare them `public`."
        )
    elif reset := [name for name in lacking if name in coverage.parameters]:
        rank_zero_warn(f"The anchor has nothing for {first_few(reset)}, so these start from a new initialisation.")
    return {n: values[n].to(state[n].dtype) if isinstance(state[n], Tensor) else values[n] for n in names}


def noise_level(anchor: Collection[Tensor]) -> float:
    """A final noise level τ, small against each weight matrix of the anchor, or its usual size if it is zero."""
    sizes = [
        float(point.abs().double().square().mean().sqrt()) or 1 / math.sqrt(3 * point[0].numel())
        for point in anchor
        if point.ndim > 1 and point.numel()
    ]
    return float(f"{0.1 * min(sizes, default=0.1):.2g}")


def _values(source: object) -> dict[str, Any]:
    if not isinstance(source, nn.Module | Mapping):
        raise UnlearningError(f"The `anchor` factory returned a {type(source).__name__}, not a module or a state dict.")
    state = named_state(source) if isinstance(source, nn.Module) else source.get("state_dict", source)
    return {
        plain_name(name): value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in state.items()
    }


def _made(run: Run, factory: Callable[[], object], coverage: Coverage) -> dict[str, Any]:
    """What a factory makes, unless it is built around a layer of the trained model."""
    made, state = factory(), named_state(run.model)
    tensors = named_tensors(made) if isinstance(made, nn.Module) else made if isinstance(made, Mapping) else {}
    memory = {storage_of(tensor) for tensor in tensors.values() if isinstance(tensor, Tensor) and tensor.numel()}
    if shared := [name for name in coverage.parameters if storage_of(state[name]) in memory]:
        raise _trained(f"shares {first_few(shared)} with the trained model")
    return _values(made)


def _trained(cause: str) -> UnlearningError:
    return UnlearningError(
        f"The anchor {cause}, so the rows would not be forgotten. Pass weights that never saw the data, such as a "
        "public checkpoint, or use `anchor='fresh'`."
    )


def _initial(run: Run) -> dict[str, Any]:
    if not run.lineage.initial.exists():
        raise UnlearningError(
            "The initial weights were not kept: the first `fit` had no callback with `anchor='initial'`, resumed an "
            "earlier training, or had lazy layers. Use `anchor='fresh'`, or pass the weights themselves."
        )
    values: dict[str, Any] = checkpoints.load(run.lineage.initial)["state"]
    if not digest_each(values).items() <= run.history.facts.start_digests.items():
        raise UnlearningError(
            f"{run.lineage.initial} is not what the first fit saved. Restore it, or use another anchor."
        )
    return values


def _supplied(run: Run, source: Mapping[str, Any], coverage: Coverage) -> dict[str, Any]:
    """The source's values under the model's names. It may be the anchor of one submodule, such as the bare network."""
    state = named_state(run.model)

    def under(prefix: str) -> dict[str, Any]:
        named = {f"{prefix}.{name}".lstrip("."): value for name, value in source.items()}
        return {
            n: v for n, v in named.items() if n in state and getattr(v, "shape", 0) == getattr(state[n], "shape", 0)
        }

    values = max(map(under, named_modules(run.model)), key=len)
    given = digest_each({name: values[name].to(state[name].dtype) for name in coverage.parameters if name in values})
    if not given:
        raise UnlearningError(
            f"The anchor's names and shapes, such as {first_few([*source])}, match none of the model's, such as "
            f"{first_few(coverage.parameters)}."
        )
    facts = run.history.facts
    if given.items() <= facts.start_digests.items() and not facts.adopted:
        return values
    if given.items() <= run.before.each.items() or given.items() <= facts.start_digests.items():
        raise _trained("is the trained model itself")
    # After a request, a parameter that no step reaches rightly equals the anchor's.
    learnt = [n for n, text in given.items() if facts.start_digests.get(n) != text == run.before.each[n]]
    if learnt and not run.history.requests:
        raise _trained(f"has the trained values of {first_few(learnt)}")
    weights = combine(digest_each({name: value for name, value in values.items() if name in run.before.saved}))
    if run.lineage.ledger.exists() and run.lineage.ledger.requests_behind(weights) is not None:
        raise _trained("is a checkpoint of this model's training")
    return values


@torch.no_grad()
def _fresh(model: nn.Module, names: list[str]) -> dict[str, Any]:
    """Run the model's own initialisers on marked memory. What is still marked afterwards, they did not reset."""
    tensors = named_tensors(model)
    wanted = {id(tensors[name]) for name in names if name in tensors}
    modules = [m for m in model.modules() if not wanted.isdisjoint(map(id, (*m.parameters(), *m.buffers())))]
    snapshot = Snapshot(model, untouched=tensors)
    try:
        for tensor in tensors.values():  # public ones too, which a parent's initialiser may write to or read
            tensor.data = torch.full_like(tensor, _mark(tensor)) if id(tensor) in wanted else tensor.clone()
        for module in _children_first(model, set(modules)):
            _reset(module)
        tensors = named_tensors(model)
        values = {name: tensors[name].detach().cpu() for name in names if name in tensors}
    finally:
        snapshot.restore()
    if stuck := [name for name in names if name not in values or _is_marked(values[name])]:
        raise UnlearningError(
            f"No `reset_parameters()` resets {first_few(stuck)}, so they would keep what they learnt. Pass a function "
            "that builds a new model as `anchor`, or declare those that never saw the data `public`."
        )
    return values


def _children_first(module: nn.Module, pending: set[nn.Module]) -> list[nn.Module]:
    if module not in pending:
        return []
    pending.remove(module)
    return [*(inner for child in module.children() for inner in _children_first(child, pending)), module]


def _reset(module: Any) -> None:
    for name in ("reset_parameters", "_reset_parameters"):  # the second is that of torch's attention layers
        if callable(getattr(type(module), name, None)):
            getattr(module, name)()
    if hasattr(type(module), "reset_lora_parameters"):  # PEFT's adapters start as no change to their base
        for adapter in module.active_adapters:
            module.reset_lora_parameters(adapter, True)


def _mark(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _is_marked(tensor: Tensor) -> bool:
    return bool((tensor.isnan() | (tensor == _mark(tensor))).any())
