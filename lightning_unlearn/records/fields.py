"""What each field of a certificate must look like, whatever it claims. Every check raises `ValueError`."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from lightning_unlearn.errors import first_few
from lightning_unlearn.records.statement import FORMAT_VERSION

Rule = tuple[str, Callable[[Any], object]]


def _is_texts(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= sys.float_info.max


def _is_time(text: str) -> bool:
    with suppress(ValueError):
        return datetime.fromisoformat(text).tzinfo is not None
    return False


def or_null(rule: Rule) -> Rule:
    """The same rule for a value that may be left empty."""
    return f"{rule[0]}, or null", lambda value: value is None or rule[1](value)


TEXT: Rule = "text", lambda value: isinstance(value, str)
_TEXTS: Rule = "a list of texts", lambda value: isinstance(value, tuple | list) and _is_texts(value)
NUMBER: Rule = "a finite number of at least 0", _is_number
COUNT: Rule = "a whole number of at least 0", lambda value: type(value) is int and value >= 0
DIGEST: Rule = "64 hexadecimal digits", re.compile("[0-9a-f]{64}").fullmatch

_TYPES: dict[str, Rule] = {
    **dict.fromkeys(("method", "created", "kind", "reference", "request_digest", "model_digest"), TEXT),
    **dict.fromkeys(("request_id", "previous"), or_null(TEXT)),
    **dict.fromkeys(("epsilon", "delta"), or_null(NUMBER)),
    **dict.fromkeys(("assumptions", "leftovers"), _TEXTS),
    **dict.fromkeys(("format_version", "num_forgotten"), COUNT),
    "num_retained": or_null(COUNT),
    "versions": ("a mapping to texts", lambda value: isinstance(value, Mapping) and _is_texts(value.values())),
    "parameters": ("a mapping", lambda value: isinstance(value, Mapping)),
}
_FORMS: dict[str, Rule] = {
    "format_version": (str(FORMAT_VERSION), lambda version: version == FORMAT_VERSION),
    "method": ("a name", lambda text: text and text == text.strip() and text.isprintable()),
    "created": ("a time with its zone, in ISO 8601", _is_time),
    "versions": ("given for lightning_unlearn", lambda versions: versions.get("lightning_unlearn")),
    "request_digest": DIGEST,
    "model_digest": DIGEST,
    "previous": or_null(DIGEST),
}


def check_types(fields: Mapping[str, Any]) -> None:
    """Enough for a certificate to be printed."""
    check_rules(_TYPES, fields)


def check_forms(fields: Mapping[str, Any]) -> None:
    """Digests, names and the date are such as were issued. The types have been checked."""
    check_rules(_FORMS, fields)
    digests = {fields[name] for name in ("request_digest", "model_digest", "previous")}
    if len(digests) < 3:
        raise ValueError("`request_digest`, `model_digest` and `previous` must all differ.")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Of a repeated key, a person reads the first value and Python the last."""
    repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"It gives {first_few(repeated)} more than once.")
    return dict(pairs)


def check_rules(rules: Mapping[str, Rule], fields: Mapping[str, Any]) -> None:
    """Hold each field to the rule of its name."""
    for name, (expected, holds) in rules.items():
        if not holds(fields[name]):
            raise ValueError(f"`{name}` must be {expected}, but is {fields[name]!r:.80}.")
