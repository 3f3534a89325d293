"""Which of a model's tensors a method must cover, and which are public."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_unlearn.engine.attributes import check_attributes
from lightning_unlearn.engine.checks import storage_of
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.methods.anchored.initial import is_clean
from lightning_unlearn.store.state import named_modules, named_state


@dataclass(frozen=True)
class Coverage:
    """Names from `named_state`. `parameters` has one name for each covered parameter, however many it goes by."""

    parameters: list[str]
    buffers: list[str]  # and extra state
    public: list[str]
    frozen: list[str]  # parameters that are left alone, undeclared, since no training has changed them


def as_patterns(public: str | Iterable[str]) -> tuple[str, ...]:
    """Check the argument `public`."""
    patterns = tuple(public) if isinstance(public, Iterable) and not isinstance(public, str) else (public,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"`public` must be glob patterns or 'frozen', but got {public!r}.")
    return patterns


def cover(run: Run, patterns: tuple[str, ...]) -> Coverage:
    """Split the model, and refuse whatever could carry the forgotten rows past the method."""
    state, facts = named_state(run.model), run.history.facts
    if lazy := [name for name, text in run.before.each.items() if text == "lazy"]:
        raise UnlearningError(f"{first_few(lazy)} have no shape yet. Run one batch through the model, or load it.")
    public = _public(run, patterns)
    metrics = tuple(f"{name}." for name, module in named_modules(run.model).items() if isinstance(module, Metric))
    # A metric's own state is reset with it. Its parameters, such as a scoring network's, must be declared.
    covered = {name: value for name, value in state.items() if name not in public}
    parameters = {id(value): name for name, value in reversed(covered.items()) if isinstance(value, nn.Parameter)}
    names = list(reversed(parameters.values()))
    # One that has changed, as a moving average of the others does, is covered like them.
    frozen = [name for name in names if not state[name].requires_grad]
    frozen = [name for name in frozen if facts.start_digests.get(name) in (None, run.before.each[name])]
    if frozen and not (is_clean(facts) and facts.start_digests.keys() >= set(frozen)):
        raise UnlearningError(
            f"The parameters {first_few(frozen)} are frozen. If they never saw the data, as with a public pretrained "
            "backbone, declare them with `public='frozen'` or a pattern. Otherwise unfreeze them."
        )
    if frozen:
        run.assumptions.append(f"The {len(frozen)} frozen parameters, which no training changed, never saw the data.")
        left = set(frozen)
        names = [name for name in names if name not in left]
    if not names:
        raise UnlearningError("Every parameter is frozen or public, so nothing could be forgotten. Narrow `public`.")
    _refuse_overlaps({name: value for name, value in state.items() if isinstance(value, Tensor)}, names)
    check_attributes(run, {state[name].shape for name in names if state[name].ndim > 1})
    buffers = [n for n, v in covered.items() if not isinstance(v, nn.Parameter) and not n.startswith(metrics)]
    return Coverage(names, buffers, sorted(public), frozen)


def _public(run: Run, patterns: tuple[str, ...]) -> set[str]:
    state, facts = named_state(run.model), run.history.facts
    public: set[str] = set()
    for pattern in patterns:
        matches = _frozen(run) if pattern == "frozen" else [n for n in state if _matches(n, pattern)]
        if not matches:
            raise UnlearningError(
                f"`public` has {pattern!r}, which matches nothing. Names are like {first_few([*state])}."
            )
        public.update(matches)
    tied = {id(state[name]) for name in public if isinstance(state[name], Tensor)}
    public.update(name for name, value in state.items() if id(value) in tied)
    if changed := sorted(name for name in public if facts.start_digests.get(name) != run.before.each[name]):
        raise UnlearningError(
            f"{first_few(changed)} are declared public, but have changed since this lineage began, so they may have "
            "seen the data. Narrow `public`. A frozen BatchNorm still learns its statistics, unless it is in eval mode."
        )
    if public:
        run.assumptions.append(f"The {len(public)} tensors declared public ({', '.join(patterns)}) never saw the data.")
    return public


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _frozen(run: Run) -> list[str]:
    """Frozen parameters, and those buffers of wholly frozen modules that training did not write to."""
    facts, modules = run.history.facts, named_modules(run.model)
    flags = {name: [parameter.requires_grad for parameter in module.parameters()] for name, module in modules.items()}
    still = tuple(f"{name}." for name, trainable in flags.items() if trainable and not any(trainable))
    names = []
    for name, value in named_state(run.model).items():
        if isinstance(value, nn.Parameter):
            names += [] if value.requires_grad else [name]
        elif name.startswith(still) and facts.start_digests.get(name) == run.before.each[name]:
            owner = modules[name.rpartition(".")[0]]
            # Nobody watched an adopted model train. Its statistics count only if the module itself keeps them still.
            unwatched = facts.adopted and getattr(owner, "track_running_stats", False)
            names += [] if unwatched and (owner.training or not run.model.training) else [name]
    return names


def _refuse_overlaps(tensors: dict[str, Tensor], covered: list[str]) -> None:
    """Two tensors over the same memory would be clipped and noised twice."""
    spans = []
    for name, tensor in {id(t): (n, t) for n, t in reversed(tensors.items()) if t.numel() and not t.is_sparse}.values():
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        spans.append((storage_of(tensor), tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size(), name))
    for (storage, _, end, first), (other, start, _, second) in pairwise(sorted(spans)):
        if storage == other and start < end and {first, second} & set(covered):
            raise UnlearningError(
                f"{first!r} and {second!r} are two tensors over the same memory. Tie weights by assigning one "
                "parameter to both modules, as in `head.weight = embedding.weight`."
            )
