"""A row keeps its id from one fit to the next. Under another, it would escape every request that names the first."""

from ast import literal_eval
from contextlib import suppress

from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import NO_IDS, Ids, contains, name_some, union

SAME_NAMES = "A row that several fits read had the same id in each, whichever attribute, key or function gave it."


def key_of(ids: IdSource) -> str | None:
    """The attribute or column that `ids=` names, if it names one."""
    return ids if isinstance(ids, str) else None


def first_key(facts: Facts) -> str | None:
    """The attribute, column or key that has named this lineage's rows."""
    if facts.ids_key is None and facts.stream_key and facts.stream_key[0] in "'\"":  # the `repr` of a text
        return str(literal_eval(facts.stream_key))
    return facts.ids_key


def check_names(history: History, rows: Rows, ids: IdSource) -> None:
    """Refuse a fit that gives known rows other ids, and note the assumption where that cannot be seen."""
    facts, key = history.facts, key_of(ids)
    first = first_key(facts)
    if facts.scheme is None or (key == first and (key is not None or facts.stream_key is None)):
        return
    known, before = union([history.trained, history.forgotten]), [_ids_by(first, part) for part in rows.parts]
    pairs = [(old, part.ids) for old, part in zip(before, rows.parts, strict=True) if old is not None]
    if len(lost := union([NO_IDS, *(old[contains(known, old) & (old != new)] for old, new in pairs)])):
        raise UnlearningError(
            f"The ledger knows rows of this training data as {name_some(lost)}, by their {first!r}, and this fit gives "
            f"them other ids, under which no request would find them. Pass `ids={first!r}`, or train a new model with "
            "a new `dirpath`."
        )
    if len(pairs) < len(before) and SAME_NAMES not in facts.assumptions:
        facts.assumptions.append(SAME_NAMES)


def _ids_by(key: str | None, rows: Rows) -> Ids | None:
    with suppress(UnlearningError):  # this data set has no such attribute
        if key is not None:
            return rows.roots.ids(rows.roots.positions(rows.source.dataset)[rows.indices], key)
    return None
