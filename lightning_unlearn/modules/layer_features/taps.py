"""The outputs that `LayerFeatures` reads, and the checks of those that a user names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from lightning_unlearn.errors import check_count
from lightning_unlearn.modules.layer_features.layouts import Layout
from lightning_unlearn.modules.layer_features.pooling import Pooling, width_of
from lightning_unlearn.modules.layer_features.tracing import Call

Layers = Mapping[str, Pooling | Sequence[Pooling]]


@dataclass(frozen=True)
class Tap:
    """A submodule's output at its `turn`-th run, with one block for each pooling."""

    name: str
    turn: int
    layout: Layout
    poolings: tuple[Pooling, ...]

    @classmethod
    def of(cls, call: Call, *poolings: Pooling) -> "Tap":
        assert call.layout is not None
        return cls(call.name, call.turn, call.layout, poolings)

    @property
    def width(self) -> int:
        return sum(width_of(self.layout, pooling) for pooling in self.poolings)


def calls_by_key(root: Call) -> dict[str, Call]:
    """A name stands for its module's last run, and `name@2` for the second."""
    last = {call.module: call for call in root.walk()}
    names = {name: last[module] for name, module in root.module.named_modules(remove_duplicate=False) if module in last}
    return names | {f"{call.name}@{call.turn}": call for call in root.walk() if last[call.module].turn > 1}


def named_taps(root: Call, layers: Layers) -> dict[str, Tap]:
    """Check a user's `layers`."""
    if not isinstance(layers, Mapping) or not layers:
        raise ValueError(
            f"`layers` must map names of submodules to grids, such as {{'layer3': 2}}, but got {layers!r}. "
            "Leave it out to have them chosen."
        )
    calls, taps = calls_by_key(root), {}
    for key, given in layers.items():
        call = calls.get(key)
        if call is None or call.layout is None:
            raise ValueError(_not_valid(root, key, calls))
        poolings = given if isinstance(given, list | tuple) and given else [given]
        taps[key] = Tap.of(call, *(_checked(key, call.layout, pooling) for pooling in poolings))
    return taps


def _not_valid(root: Call, key: Any, calls: Mapping[str, Call]) -> str:
    valid = [name for name, call in calls.items() if name and call.layout is not None]
    if key in calls:
        problem = f"The layer {key!r} does not return a floating-point tensor with one entry for each row."
    elif key in dict(root.module.named_modules()):
        problem = f"The layer {key!r} does not run when the backbone is called on `example`."
    else:
        close = [name for name in valid if name.endswith(f".{key}")] or get_close_matches(str(key), valid)
        problem = f"The backbone has no layer {key!r}." + (f" Did you mean {close[0]!r}?" if close else "")
    return f"{problem} The valid names are: {', '.join(valid)}."


def _checked(key: str, layout: Layout, pooling: Any) -> Pooling:
    if isinstance(pooling, str):
        words: list[Pooling] = [] if layout.kind == "vector" else ["max"]
        words += ["first"] if layout.kind == "sequence" or layout.extra else []
        words += ["opening"] if layout.kind == "sequence" else []
        if pooling not in words:
            choices = " or ".join(["the side of a grid", *map(repr, words)])
            raise ValueError(f"`layers[{key!r}]` must be {choices}, but got {pooling!r}.")
        return words[words.index(pooling)]
    grid = check_count(f"layers[{key!r}]", pooling)
    if grid > layout.finest:
        raise ValueError(
            f"The layer {key!r} has {' × '.join(map(str, layout.sides)) or 'no'} positions for `example`, so it cannot "
            f"be pooled to a grid of side {grid}. Use at most {layout.finest}."
        )
    return grid


def mask_reader(root: Call, taps: Mapping[str, Tap]) -> tuple[str, bool]:
    """The module that is given the attention mask, and whether the padding of its arguments may be moved.

    That is the backbone itself, unless a wrapper makes the mask or takes it under another name.
    """
    reader = next((call for call in root.walk() if call.masked is not None), root)
    calls = calls_by_key(root)
    for key, tap in taps.items():
        if tap.layout.kind == "sequence" and calls[key].end < reader.start:
            raise ValueError(
                f"The layer {key!r} runs before {reader.name!r} is given the attention mask, so its padding cannot be "
                "left out. Name a later layer, or let the backbone's `forward` take an `attention_mask`."
            )
    within = set(reader.walk()).issuperset(calls[key] for key in taps)  # what is outside keeps the old mask
    return reader.name, within and all(tap.layout.axes[0] == 0 for tap in taps.values())
