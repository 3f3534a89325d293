"""What a heading or a JSON key says of the values under it, and when a file can be read in a second way."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lightning_unlearn.errors import UnlearningError, first_few

Known = Callable[[Sequence[str]], Sequence[bool]]

_ID_WORDS = {"id", "ids", "identifier", "identifiers", "uuid", "guid"}
_OWNERS = {  # what a row is, or whose
    *("account", "customer", "file", "image", "member", "participant", "patient", "person", "record", "sample"),
    *("subject", "user"),
}
_HANDLES = {"email", "filename", "filepath", "key", "path", "username"}  # these may serve as ids, or stand beside one
_NOUNS = {*_OWNERS, *_HANDLES, "index", "name", "row"}
_GROUPS = {  # many rows share such an id
    *("batch", "category", "center", "centre", "class", "clinic", "cohort", "department", "group", "hospital", "label"),
    *("org", "project", "region", "shard", "site", "source", "study", "team", "tenant", "trial", "ward"),
}
_PAPERWORK = {"request", "ticket", "case", "withdrawal", "deletion", "erasure"}  # ids of the request, not of rows
_DETAILS = {  # a heading that ends so describes a row, and does not name it
    *("age", "amount", "at", "by", "comment", "count", "date", "day", "height", "index", "kg", "label", "month"),
    *("note", "on", "reason", "role", "row", "score", "size", "status", "time", "timestamp", "total", "type"),
    *("version", "weight", "year"),
}
_KEEP = {
    *("keep", "kept", "retain", "retained", "remain", "remaining", "preserve", "preserved", "protected", "exempt"),
    *("except", "allowlist", "whitelist"),
}
_FORGET = {
    *("forget", "forgotten", "unlearn", "unlearned", "delete", "deleted", "remove", "removed", "erase", "erased"),
    *("withdraw", "withdrawn", "drop", "purge", "revoke", "revoked"),
}
_NEGATIONS = {"not", "dont", "don", "never", "no"}
_VERDICTS = {"action", "decision", "mode", "operation", "split", "status"}
_YES, _NO = frozenset({"true", "yes", "y", "1", "x"}), frozenset({"false", "no", "n", "0"})
_DATE_OR_AMOUNT = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{2,4}|-?\d+[.,]\d+")
_REMEDY = "Name the one to forget with `read_ids(path, column=...)`, or `--column` on the command line."

KEEP_LABELS = frozenset(word + ending for word in _KEEP for ending in ("", ":", "_ids", " ids", " ids:"))


class Column(NamedTuple):
    """A table's column or a JSON key, with its first values. Those of a list of its own are not `per_row`."""

    heading: str
    values: Sequence[str]
    per_row: bool = True


def same_name(heading: str, name: str) -> bool:
    """Whether two headings differ only in case, spaces and punctuation."""
    return bool(heading) and re.sub(r"[\W_]", "", heading).casefold() == re.sub(r"[\W_]", "", name).casefold()


def names_ids(heading: str) -> bool:
    """Whether a heading is like `id`, `patient_id` or `User ID`."""
    words = _words(heading)
    if not 0 < len(words) <= 3 or any(map(str.isdigit, "".join(words))):
        return False
    return words[-1] in _ID_WORDS or words[0] == "id" or (words[-1][-2:] == "id" and words[-1][:-2] in _NOUNS)


def names_rows(heading: str) -> bool:
    """Whether a heading is a noun such as `Participants` or `file name`."""
    return "".join(_words(heading)).removesuffix("s") in _NOUNS


def names_plainly(heading: str) -> bool:
    """Whether a heading can only mean rows, as `ids` and `patients` do, and `site_ids` and `tags` do not."""
    return _subject(heading) <= _NOUNS


def id_columns(headings: Sequence[str]) -> list[int]:
    """The places of the headings that announce rows' ids."""
    return [n for n, heading in enumerate(headings) if names_ids(heading) and not _PAPERWORK & set(_words(heading))]


def says_keep(heading: str) -> bool:
    """Whether a heading or a title announces rows that are to stay, as `retain_ids` and `Do not delete` do."""
    return _intents(heading) == {"keep"}


def sparing_values(headings: Sequence[str]) -> Mapping[int, frozenset[str]]:
    """For each heading that could mark rows to stay, such as `keep` or `action`, the values in lower case that do."""
    marks = {}
    for place, heading in enumerate(headings):
        if _VERDICTS & set(_words(heading)[-1:]):
            marks[place] = KEEP_LABELS
        elif _intents(heading) and not names_ids(heading) and not _is_detail(heading):
            marks[place] = _YES if says_keep(heading) else _NO
    return marks


def spared(where: str, heading: str, value: str) -> UnlearningError:
    """The refusal of a file that marks some of its ids as not to be forgotten."""
    return UnlearningError(
        f"{where} has {value!r} under {heading!r}, so the file could ask to forget all its ids, or only some. Leave "
        "only those to forget in it, or take them all with `read_ids(path, column=...)`."
    )


def refuse_second_reading(chosen: Column, others: Sequence[Column], known: Known | None) -> None:
    """Refuse a column that was chosen for want of `column=`, if it lists rows to keep or another could be meant."""
    if says_keep(chosen.heading):
        beside = f", beside {first_few([other.heading for other in others])}" if others else ""
        raise UnlearningError(
            f"It lists ids under {chosen.heading!r}{beside}. That reads as rows to keep, but a request names the rows "
            f"to forget. {_REMEDY}"
        )
    if rivals := [other.heading for other in others if _rivals(other, chosen, known)]:
        raise UnlearningError(f"The ids could be under {chosen.heading!r} or under {first_few(rivals)}. {_REMEDY}")


def _rivals(other: Column, chosen: Column, known: Known | None) -> bool:
    values = [value for value in other.values if value and not _DATE_OR_AMOUNT.fullmatch(value)]
    if not values:  # an empty list of rows to forget is a reading too
        return not other.per_row and not other.values and _intents(other.heading) == {"forget"}
    if _PAPERWORK & set(_words(other.heading)) and not _names_group(chosen.heading):
        return False
    if _intents(other.heading) and not _is_detail(other.heading):
        flags = other.per_row and not names_ids(other.heading) and {value.lower() for value in values} <= _YES | _NO
        return not flags and not (says_keep(other.heading) and _intents(chosen.heading))
    suggested = _suggested(other.heading, values, chosen.heading)
    if known is None:
        return suggested
    numbers = all(map(str.isdigit, values))
    ours, theirs = any(known(chosen.values)), any(known(values))
    if theirs:  # ages and counts match numeric ids by accident
        return suggested or not (numbers or ours)
    # A number that was never trained on says nothing for another that was.
    return suggested and (not ours or (numbers and all(map(str.isdigit, chosen.values))))


def _suggested(heading: str, values: Sequence[str], chosen: str) -> bool:
    """Whether a reader without the model could take this column for the ids, in place of the one headed `chosen`."""
    subject, rival = _subject(chosen), _subject(heading)
    if _is_detail(heading) or _intents(chosen) or not heading:
        return False
    if _names_group(chosen):
        return not rival <= _GROUPS or not rival
    if names_ids(heading):  # among several such headings, the trained ids have decided already
        return False
    if rival & _OWNERS and rival <= _OWNERS | {"no", "nr", "number", "code"}:
        return not rival & subject and not all(" " in value for value in values)
    if names_plainly(chosen) or rival <= _GROUPS:
        return False
    return bool(rival & _HANDLES) or all(re.search(r"\d", value) and " " not in value for value in values)


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def _subject(heading: str) -> set[str]:
    """What a heading is about: `patient` for `patientid` and for `Patients`."""
    words = {re.sub(r"(?<=...)ids?$", "", word) for word in _words(heading) if word not in _ID_WORDS}
    return {word[:-1] if word.endswith("s") and word[:-1] in _NOUNS | _GROUPS else word for word in words}


def _names_group(heading: str) -> bool:
    return bool(_subject(heading) & _GROUPS) and not _subject(heading) & _NOUNS


def _is_detail(heading: str) -> bool:
    return any({word, word.removesuffix("s")} & _DETAILS for word in _words(heading)[-1:]) and not says_keep(heading)


def _intents(heading: str) -> set[str]:
    intents, negated = set(), False
    for word in _words(heading):
        word = re.sub(r"(?<=....)(ids?|set)$|(?<=keep)list$", "", word)
        if word in _KEEP | _FORGET:
            intents.add("keep" if (word in _KEEP) != negated else "forget")
        negated = word in _NEGATIONS or (negated and word in ("t", "to", "be", "longer"))
    return intents
