"""The anchor: a full set of values for a model that does not depend on its training data."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.accounting.claim import ANCHORS
from lightning_unlearn.engine.checks import storage_of
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.random_state import Generators
from lightning_unlearn.methods.anchored.coverage import Coverage
from lightning_unlearn.methods.anchored.initial import initial_values, is_clean, why_absent
from lightning_unlearn.methods.anchored.initialisers import is_pattern, new_values
from lightning_unlearn.store.state import (
    combine,
    digest,
    digest_each,
    named_modules,
    named_state,
    named_tensors,
    plain_name,
)

Anchor = str | nn.Module | Mapping[str, Any] | Callable[[], nn.Module | Mapping[str, Any]]


def held(anchor: Anchor) -> Anchor:
    """Check the argument `anchor`. Given weights are copied now, since they may be those about to be trained."""
    if isinstance(anchor, nn.Module | Mapping):
        return _values(anchor)
    if callable(anchor) or anchor in ("auto", "fresh", "zero", "initial"):
        return anchor
    raise ValueError(
        f"`anchor` must be 'auto', 'fresh', 'zero', 'initial', a factory, a module or a state dict, but got {anchor!r}."
    )


@dataclass
class Start:
    """What is covered, and the anchor's value for each covered name. It is the same on every rank.

    Attributes:
        kind: One of the keys of `ANCHORS`.
        caveats: What the user is to be warned of.
        outdated: The file of initial values holds a figure that the user has since fitted again.
        drawn_from: The state of rank 0's random generators before the values were drawn.
    """

    coverage: Coverage
    values: dict[str, Any]
    kind: str
    caveats: list[str] = field(default_factory=list)
    outdated: bool = False
    drawn_from: dict[str, Any] | None = None

    @property
    def description(self) -> str:
        """The anchor, for a certificate's reference."""
        return ANCHORS[self.kind]


def find_anchor(run: Run, anchor: Anchor, coverage: Coverage) -> Start:
    """A value for every covered parameter and buffer. Rank 0 runs this, and the model is left as it was."""
    state, names = named_state(run.model), [*coverage.parameters, *coverage.buffers]
    start = Start(coverage, {}, anchor if isinstance(anchor, str) else "supplied")
    start.drawn_from = Generators(run.device).state()
    if anchor == "auto":
        start.kind = "fresh" if why_absent(run) else "initial"
    if start.kind == "zero":
        start.values = {name: torch.zeros_like(state[name], device="cpu") for name in coverage.parameters}
    elif start.kind == "initial":
        _take_initial(run, start)
    elif not isinstance(anchor, str):
        start.values = _supplied(run, anchor if isinstance(anchor, Mapping) else _made(run, anchor, coverage), coverage)
        run.assumptions.append("The supplied anchor does not depend on the training data.")
    lacking = [name for name in names if name not in start.values]
    start.values |= _new(run, lacking, library_first=anchor != "fresh")
    if start.kind == "fresh":
        cause = "`anchor='fresh'` starts" if anchor == "fresh" else f"Since {why_absent(run)}, a request starts"
        start.caveats.append(
            f"{cause} from a new initialisation, which discards any pretraining. To keep public pretrained weights or "
            "your own initialisation, pass them as `anchor`, or declare them `public`."
        )
    elif reset := [n for n in lacking if n in coverage.parameters and run.history.facts.start_digests.get(n) != "lazy"]:
        start.caveats.append(
            f"The anchor has nothing for {first_few(reset)}, so these start from a new initialisation."
        )
    start.values = {
        name: start.values[name].to(state[name].dtype) if isinstance(state[name], Tensor) else start.values[name]
        for name in names
    }
    return start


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


def _take_initial(run: Run, start: Start) -> None:
    """The first fit's values, made to fit a model that the user may have changed since."""
    state, facts, coverage = named_state(run.model), run.history.facts, start.coverage
    values = start.values = initial_values(run, [*coverage.parameters, *coverage.buffers])
    run.assumptions.append("The weights at the start of the first fit do not depend on the training data.")
    resized = _resized(values, state, coverage)
    # No training writes to a constant, so the user has fitted it again, as a mean on the retained rows.
    constants = [name for name in facts.constants if name in values and name not in resized]
    if refitted := [name for name in constants if digest(values[name].to(state[name].dtype)) != run.before.each[name]]:
        values |= _values({name: state[name] for name in refitted})
        run.assumptions.append(_constant(refitted))
        start.caveats.append(f"The buffers {first_few(refitted)} were set after training, and keep their new values.")
        start.outdated = True
    grown = [name for name in resized if _sizes(values[name], state[name]) != [*state[name].shape]]
    new = _new(run, grown, library_first=True)
    for name in resized:
        corner = tuple(map(slice, _sizes(values[name], state[name])))
        if name not in grown:
            new[name] = values[name][corner].clone()
        elif corner:
            new[name][corner] = values[name][corner].to(new[name].dtype)
    values |= new
    if resized:
        start.caveats.append(
            f"{first_few(resized)} have changed size since the first fit. Their leading lines start as they did then, "
            "and any others anew. If pretrained lines have moved, pass the resized pretrained model as `anchor`."
        )


def _resized(values: Mapping[str, Any], state: Mapping[str, Any], coverage: Coverage) -> list[str]:
    """What the user has cut or extended. Training too may make a buffer grow, and that one starts small again."""
    other = [n for n, value in values.items() if isinstance(value, Tensor) and value.shape != state[n].shape]
    owners = {name.rpartition(".")[0] for name in other if name in coverage.parameters}
    return [n for n in other if n.rpartition(".")[0] in owners or 0 < state[n].numel() < values[n].numel()]


def _sizes(first: Tensor, second: Tensor) -> list[int]:
    """The shape of the corner that two tensors share."""
    return [*map(min, first.shape, second.shape)] if first.ndim == second.ndim else []


def _new(run: Run, names: list[str], *, library_first: bool) -> dict[str, Any]:
    """A new initialisation. A constant buffer that nothing resets stays as it is."""
    state, facts = named_state(run.model), run.history.facts
    values: dict[str, Any] = new_values(run.model, names, library_first=library_first) if names else {}
    buffers = [name for name in names if name not in values and not isinstance(state[name], nn.Parameter)]
    patterns = [name for name in buffers if is_pattern(state[name])]
    unchanged = [n for n in buffers if n not in patterns and facts.start_digests.get(n) == run.before.each.get(n, "")]
    unchanged = unchanged if is_clean(facts) else []
    values |= _values({name: state[name] for name in (*patterns, *unchanged)})
    if stuck := [name for name in names if name not in values]:
        raise UnlearningError(
            f"No `reset_parameters()` resets {first_few(stuck)}, so they would keep what they learnt. Pass a function "
            "that builds a new model as `anchor`, or declare those that never saw the data `public`."
        )
    if unchanged:
        run.assumptions.append(_constant(unchanged))
    return values


def _constant(names: list[str]) -> str:
    return f"The buffers that no training wrote to ({first_few(names)}) do not depend on the forgotten rows."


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
