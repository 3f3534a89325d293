"""All that a request's progress is computed from, as digests. Each has the name by which a user is told of a change."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback
from torch.utils.data import Dataset

from lightning_unlearn._lightning.resuming import settled_flags
from lightning_unlearn._namespaces import PACKAGES
from lightning_unlearn.data.samplers import sampler_of
from lightning_unlearn.engine.marks import Marks, read_marks, same_fields
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import fingerprint
from lightning_unlearn.methods.anchored.anchors import Start
from lightning_unlearn.store.attributes import ABSENT, Kept, figures_in
from lightning_unlearn.store.checkpoints import plain
from lightning_unlearn.store.state import combine, digest, digest_each

_MARKED, _AT_ONCE = 256, 32  # rows of each loader whose contents are compared, and that are read under one seed
_UNSET = (ABSENT, ("constant", None))
_PLACES = ("dirpath", "verbose", "refresh_rate")  # a callback's arguments that change no training
_LIBRARIES = ("builtins", "torch", "lightning_unlearn", *PACKAGES)


@dataclass
class Inputs:
    """Those of one rank.

    Attributes:
        attributes: The module's plain ones, such as its hyper-parameters, but for those that are not set.
        doubtful: Those that hold figures, which a training that nobody watched may have left.
        marks: Of some retained rows. They are read only when they are needed.
    """

    fixed: dict[str, str]
    attributes: dict[str, str]
    doubtful: list[str]
    marks: Marks | None = None

    @classmethod
    def of(cls, run: Run, start: Start, settings: Mapping[str, Any], attributes: Mapping[str, Kept]) -> "Inputs":
        """Before the request changes the model. The anchor's values are compared apart, since they may be random."""
        history, callbacks = run.history, [unused for _, unused in Memory.of(run.trainer).pristine]
        kinds: set[Any] = {type(part) for part in (*run.model.modules(), *callbacks)}
        fixed = {
            "the request": [history.facts.lineage, run.number, history.digest_request(run.forgotten)],
            **settings,
            **{f"the Trainer's `{name}`": value for name, value in settled_flags(run.trainer).items()},
            "the ranks": [run.ranks.size, run.device.type],
            "the seed": os.environ.get("PL_GLOBAL_SEED"),
            "the callbacks": [_arguments(callback) for callback in callbacks],
            "the code of the module or a callback": sorted(map(_code, kinds)),
            "the kind of anchor": start.kind,
            "the public tensors": [asdict(start.coverage), [run.before.each[name] for name in start.coverage.public]],
            "the retained data": _data(run),
        }
        held = {name: _text(kept) for name, kept in attributes.items() if kept not in _UNSET}
        doubtful = [] if history.facts.watched else [name for name in held if figures_in(attributes[name])]
        return cls({name: _text(value) for name, value in fixed.items()}, held, doubtful)

    def with_marks(self, run: Run) -> dict[str, Any]:
        """As plain data."""
        if self.marks is None:
            self.marks = {}
            for number, part in enumerate(run.rows.parts if run.rows else ()):
                groups = _Groups(part.source.dataset, part.indices[:: -(-len(part) // _MARKED) or 1].tolist())
                self.marks |= read_marks(groups, {f"{number} {i}": i for i in range(len(groups))}, part.source)
        return dict(vars(self))

    def changes(self, run: Run, earlier: "Inputs") -> list[str]:
        """What differs. Hooks may have set more attributes in one process, which is harmless unless doubtful."""
        ours, theirs = self.attributes, earlier.attributes
        names = (ours.keys() & theirs.keys()) | {*self.doubtful, *earlier.doubtful}
        changed = [name for name in self.fixed | earlier.fixed if self.fixed.get(name) != earlier.fixed.get(name)]
        changed += [f"the module's `{name}`" for name in sorted(names) if ours.get(name) != theirs.get(name)]
        if not changed and same_fields(earlier.marks or {}, self.with_marks(run)["marks"]) is False:
            return ["the retained data"]
        return changed


@dataclass
class _Groups(Dataset[Any]):
    """Some rows, several at a time. Seeding for each one would cost more than reading it."""

    dataset: Any
    indices: list[int]

    def __len__(self) -> int:
        return -(-len(self.indices) // _AT_ONCE)

    def __getitem__(self, index: int) -> list[Any]:
        return [self.dataset[row] for row in self.indices[index * _AT_ONCE : (index + 1) * _AT_ONCE]]


def anchor_digest(start: Start) -> str:
    """Of its values."""
    return combine(digest_each(start.values))


def _text(value: Any) -> str:
    return digest(repr(value))


def _data(run: Run) -> list[Any]:
    if run.rows is None and run.stream is not None:
        source = run.stream.source
        shards = [(path.name, path.stat().st_size) for path in source.shards()]
        code = [_code(stream.dataset.__class__) for stream in source.streams]
        code += [_text([*_instructions(s.id.__code__)]) for s in source.streams if isinstance(s.id, FunctionType)]
        return [source.key, code, shards, source.loader.batch_size, sized_len(source.given), run.stream.given]
    if run.rows is None:
        kinds = [type(part).__name__ for part in (run.opaque, getattr(run.opaque, "dataset", None))]
        return [kinds, sized_len(run.opaque), getattr(run.opaque, "batch_size", None)]
    samplers = [sampler_of(part.source) for part in run.rows.parts]
    return [
        [fingerprint(part.ids), part.batch_size, type(sampler).__name__, digest(getattr(sampler, "weights", None))]
        for part, sampler in zip(run.rows.parts, samplers, strict=True)
    ]


def _arguments(callback: Callback) -> list[Any]:
    """Those that it holds under their own names. Its other attributes may be the state of an earlier fit."""
    names = [name for name in inspect.signature(type(callback).__init__).parameters if name not in _PLACES]
    return [type(callback).__name__, plain({name: vars(callback).get(name) for name in names}, [])]


@cache
def _code(kind: Any) -> str:
    """Of a class's own methods, whatever their comments and line numbers."""
    parts: list[Any] = [kind.__name__]
    for base in kind.__mro__:
        for value in vars(base).values() if base.__module__.partition(".")[0] not in _LIBRARIES else ():
            with suppress(ValueError):  # it wraps itself
                if isinstance(value, FunctionType) and isinstance(function := inspect.unwrap(value), FunctionType):
                    parts += _instructions(function.__code__)
    return _text(parts)


def _instructions(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:  # a set's order differs from process to process
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
