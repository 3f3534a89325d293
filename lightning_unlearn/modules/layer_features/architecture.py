"""The main line of a network, read from its tree of calls and from no class's or module's name."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from lightning_unlearn.modules.layer_features.layouts import Sides
from lightning_unlearn.modules.layer_features.tracing import Call


def blocks_of(root: Call) -> list[Call]:
    """The blocks of a network that keeps one resolution throughout, such as BERT or ViT; none for any other."""
    groups = defaultdict[type, list[Call]](list)
    for call in root.walk():
        for child in _repeated(call):
            groups[type(child.module)].append(child)
    blocks = max(groups.values(), key=lambda calls: (len(calls), calls[0].depth), default=[])
    layouts = {call.layout for call in blocks if call.layout is not None}
    if len({layout.sides for layout in layouts}) != 1:
        return []
    text = any(layout.kind == "sequence" for layout in layouts)
    return blocks if text or sum(call.depth for call in blocks) > root.depth / 2 else []


def hidden_units_of(block: Call) -> Call | None:
    """The activation within a transformer block's feed-forward part: its last wider output that has no weights."""
    own = block.layout
    assert own is not None
    wider = [
        call
        for call in block.walk()
        if not call.depth and call.layout is not None and call.layout.channels > own.channels
        if replace(call.layout, channels=own.channels) == own
    ]
    return wider[-1] if wider else None


def stages_of(root: Call) -> list[Call]:
    """The last step of the main line at each resolution that has weights; without positions, after each layer."""
    stages: dict[Sides, Call] = {}
    vectors: list[Call] = []
    for call in _steps(root, root.depth):
        if (sides := _sides(call)) and (call.depth or sides in stages):
            stages[sides] = call
        elif call.layout is not None and not sides and (call.depth or vectors):
            vectors = [*(vectors if call.depth else vectors[:-1]), call]
    return list(stages.values()) or vectors


def _steps(call: Call, whole: int) -> Iterator[Call]:
    """The calls that follow one another, not the branches within a block."""
    for child in call.children:
        spans = len({sides for part in child.walk() if (sides := _sides(part)) and max(sides) > 1}) > 2
        if child.children and (spans or child.depth > whole / 2 or len(_repeated(child)) > 1):
            steps = list(_steps(child, whole))
            yield from steps
            if not spans and _sides(child) == _sides(steps[-1]):
                yield child  # DenseNet's and Inception's blocks join their branches themselves
        else:
            yield child


def _repeated(call: Call) -> list[Call]:
    """Its children that have several layers and are numbered, or stand beside others of their class."""
    parts = [child for child in call.children if child.depth > 1 and _sides(child)]
    classes = Counter(type(child.module) for child in parts)
    return [child for child in parts if classes[type(child.module)] > 1 or child.name[-1].isdigit()]


def _sides(call: Call) -> Sides:
    return () if call.layout is None else call.layout.sides
