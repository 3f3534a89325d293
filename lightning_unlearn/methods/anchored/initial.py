"""The values at the start of a lineage's first fit: whether they can serve, and their file."""

import copy
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from lightning_unlearn.engine.past import Past, past_of
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import Facts
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.frozen import frozen_digests, load_with, stow
from lightning_unlearn.store.state import digest_each, named_state


def is_clean(facts: Facts) -> bool:
    """Whether the first fit was watched from its start, and nothing says that this start had seen the rows."""
    return facts.watched and not facts.adopted and not facts.start_seen


def is_at_start(run: Run) -> bool:
    """Whether the model still has the lineage's first values, which nothing has judged or kept yet."""
    facts = run.history.facts
    return is_clean(facts) and not facts.start_kept and run.before.each == facts.start_digests


def copy_of(model: nn.Module) -> dict[str, Any]:
    """Its values, before any hook can fit them to the data. Frozen parameters may be huge, and are not copied."""
    state = {name: value for name, value in named_state(model).items() if not nn.parameter.is_lazy(value)}
    copies = {
        id(value): value.detach().to("cpu", copy=value.requires_grad or not isinstance(value, nn.Parameter))
        for value in state.values()
        if isinstance(value, Tensor)
    }
    return dict(checkpoints.plain({name: copies.get(id(value), value) for name, value in state.items()}, []))


def settle(run: Run, values: dict[str, Any] | None, *, vouched: bool) -> None:
    """Judge the start, and keep its `values` unless it is known to be trained. The user may have `vouched` for it."""
    if not is_at_start(run):
        return
    facts, lineage, past = run.history.facts, run.lineage, past_of(run)
    facts.start_seen = past is Past.SAW_THE_ROWS or (past is Past.TRAINED and not vouched)
    if values is not None and not facts.start_seen and not lineage.initial.exists():
        digests = digest_each(values)
        values = {name: value for name, value in values.items() if digests[name] == facts.start_digests.get(name)}
        frozen = frozen_digests(run.model, digests, facts.start_digests)
        checkpoints.save(lineage.initial, {"state": stow(lineage, values, frozen)})
        facts.start_kept = True
    if facts.start_seen or facts.start_kept:
        lineage.ledger.update(start_seen=facts.start_seen, start_kept=facts.start_kept)


def why_absent(run: Run) -> str | None:
    """Why the initial values cannot serve, or `None` if they can."""
    facts = run.history.facts
    if facts.adopted:
        return "the model was trained without this library"
    if facts.start_seen:
        return "the first `fit` started from weights that had been trained already"
    if facts.start_kept or run.lineage.initial.exists():  # earlier releases wrote the file alone
        return None
    return "the first `fit` resumed an earlier training, or had another method, anchor or release"


def initial_values(run: Run, names: Collection[str]) -> dict[str, Any]:
    """Those of these names that the first fit had."""
    if cause := why_absent(run):
        raise UnlearningError(
            f"The initial weights were not kept: {cause}. Leave out `anchor`, or pass weights that never saw the data."
        )
    state, first = named_state(run.model), run.history.facts.start_digests
    at_hand = {text: state[name] for name, text in run.before.each.items() if name in state}  # such as a large base
    try:
        stored = load_with(run.lineage.initial, at_hand).get("state", {})
    except UnlearningError as error:
        raise UnlearningError(f"{error} Or pass another `anchor`, such as 'fresh'.") from error
    values = {name: stored[name] for name in names if name in stored}
    for name in [name for name, value in values.items() if value is None and first.get(name) in at_hand]:
        values[name] = copy.deepcopy(checkpoints.plain(at_hand[first[name]], []))
    if not stored or not digest_each(values).items() <= first.items():
        raise UnlearningError(
            f"{run.lineage.initial} is not what the first fit saved. Restore it, or use another anchor."
        )
    return values
