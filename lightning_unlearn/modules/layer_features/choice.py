"""Which layers to read, and on what grids, when the user names none."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from lightning_unlearn.modules.layer_features.architecture import blocks_of, hidden_units_of, stages_of
from lightning_unlearn.modules.layer_features.pooling import Pooling
from lightning_unlearn.modules.layer_features.taps import Tap, calls_by_key
from lightning_unlearn.modules.layer_features.tracing import Call

MAX_FEATURES = 4096
MAX_TEXT_FEATURES = 6144

_FINEST = 8  # a finer grid mostly records where things are, not what they are
_STAGES = ((-2, 2), (-1, 1), (-3, 4), (-4, 2))  # from the end, the most useful first, with their shares of the width
_DEPTHS = (1, 2 / 3, 1 / 3, 5 / 6, 1 / 2, 1 / 6)  # of a stack of blocks, the most useful first
_HIDDEN_DEPTHS = (5 / 6, 1, 2 / 3, 1 / 3)


def chosen_taps(root: Call, limit: int | None) -> dict[str, Tap]:
    """Taps of at most `limit` features in all, in the order in which they run."""
    blocks, stages = blocks_of(root), stages_of(root)
    if blocks:
        wishes, shares = _in_stack(blocks)
    elif stages:
        shares = {stages[place]: share for place, share in _STAGES if -place <= len(stages)}
        if len(shares) == len(_STAGES) and Tap.of(stages[-1]).layout.sides in ((1, 1), (2, 2)):
            del shares[stages[-1]]  # on so small an image, its filters read mostly padding
        wishes = [(call, 1) for call in shares]
    else:
        raise ValueError("The backbone has no layers with weights to choose from. Name them in `layers`.")
    first = Tap.of(*wishes[0])
    room = limit or max(MAX_TEXT_FEATURES if first.layout.kind == "sequence" else MAX_FEATURES, first.width)
    taps = _refined(_granted(wishes, room), shares, room)
    keys = {call: key for key, call in reversed(calls_by_key(root).items())}
    return {keys[call]: taps[call] for call in sorted(taps, key=lambda call: call.end)}


def _in_stack(blocks: Sequence[Call]) -> tuple[list[tuple[Call, Pooling]], dict[Call, int]]:
    """The poolings wanted of a stack of like blocks, the best first, and the blocks whose grids may grow."""
    calls = _at(_DEPTHS, blocks)
    layout = Tap.of(calls[0]).layout
    if layout.kind == "sequence":
        return _in_text(blocks, calls), {}
    tokens: list[tuple[Call, Pooling]] = [(calls[0], "first")] if layout.extra else []
    return [*tokens, *((call, 1) for call in calls[:4])], dict.fromkeys(calls[1:4] or calls, 1)


def _in_text(blocks: Sequence[Call], calls: Sequence[Call]) -> list[tuple[Call, Pooling]]:
    """A block's hidden units respond to words and phrases that its output, being narrower, adds together."""
    hidden = [hidden_units_of(block) for block in _at(_HIDDEN_DEPTHS, blocks)]
    openings = [call for pair in zip_longest(hidden, calls[1:]) for call in pair if call is not None]
    return [(calls[0], 1), *((call, "opening") for call in (*openings, calls[0])), *((call, 1) for call in calls[1:])]


def _at(depths: Sequence[float], blocks: Sequence[Call]) -> list[Call]:
    return list(dict.fromkeys(blocks[max(round(depth * len(blocks)), 1) - 1] for depth in depths))


def _granted(wishes: Sequence[tuple[Call, Pooling]], room: int) -> dict[Call, Tap]:
    taps: dict[Call, Tap] = {}
    for call, pooling in wishes:
        if (width := Tap.of(call, pooling).width) <= room:
            taps[call] = Tap.of(call, *taps.get(call, Tap.of(call)).poolings, pooling)
            room -= width
    if not taps:
        least = min(Tap.of(*wish).width for wish in wishes)
        raise ValueError(f"`max_features` is {room:,}, too few for any layer. Raise it to at least {least:,}.")
    return taps


def _refined(taps: dict[Call, Tap], shares: dict[Call, int], room: int) -> dict[Call, Tap]:
    """Make grids finer while there is room, each time that of the tap which would stay furthest below its share."""
    while True:
        left, finer = room - sum(tap.width for tap in taps.values()), {}
        for call, tap in taps.items():
            *others, grid = tap.poolings
            if call in shares and isinstance(grid, int) and grid < min(tap.layout.finest, _FINEST):
                wider = replace(tap, poolings=(*others, grid + 1))
                if wider.width - tap.width <= left:
                    finer[call] = wider
        if not finer:
            return taps
        _, _, call = min((tap.width / shares[call], call.start, call) for call, tap in finer.items())
        taps = taps | {call: finer[call]}
