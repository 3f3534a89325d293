"""Finds the ids in JSON: a list, an object around one, or JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning_unlearn.data.request_headings import (
    Column,
    Known,
    id_columns,
    names_plainly,
    refuse_second_reading,
    same_name,
    spared,
    sparing_values,
)
from lightning_unlearn.data.request_tables import SAMPLE, clean
from lightning_unlearn.errors import UnlearningError, first_few

_GAP = re.compile(r"[ \t]*+,?[ \t]*+(?:[\r\n\x1a]|\Z)[\s\ufeff\x1a]*+")  # between values, also in joined files


class _Fraction(str):
    """A JSON number that is not a plain integer. As a float, it may have lost digits already."""


def json_ids(text: str, column: str | int | None, known: Known | None, *, lines: bool) -> Iterator[str]:
    """The ids, in order. Several values are JSON Lines, and so may be a single one if the file's name says `lines`."""
    values = list(_values(text))
    content = values if len(values) > 1 or (lines and _is_item(values[0], column)) else values[0]
    if isinstance(content, dict):  # {"ticket": ..., "ids": [...]}
        lists = {key: value for key, value in content.items() if isinstance(value, list)}
        if not lists:
            raise UnlearningError('Its JSON holds no list. Expected one, such as ["007", "p17"].')
        records = len(lists) == 1 and any(isinstance(item, dict) for value in lists.values() for item in value[:1])
        name = _key(lists, None if records else column)
        if column is None:
            _refuse_other_keys(content, name, known)
        content, column = lists[name], column if records else None
    if not isinstance(content, list):
        raise UnlearningError('Its JSON is not a list. Expected one, such as ["007", "p17"].')
    key = _key(content[0], column) if content and isinstance(content[0], dict) else None
    if key is not None and column is None:
        _refuse_other_fields([item for item in content if isinstance(item, dict)], key, known)
    for number, item in enumerate(content, 1):
        value = item.get(key) if key is not None and isinstance(item, dict) else item
        if type(value) is not str or not clean(value):
            raise UnlearningError(f"Item {number:,} is {item!r:.60}, where an id, as text or a whole number, is due.")
        yield clean(value)


def _values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=_Fraction, object_pairs_hook=_object)
    place = len(text) - len(text.lstrip())
    try:
        while place < len(text):
            value, end = decoder.raw_decode(text, place)
            if not (gap := _GAP.match(text, end)):
                raise json.JSONDecodeError("Extra data", text, end)
            place = gap.end()
            yield value
    except (json.JSONDecodeError, RecursionError) as error:
        raise UnlearningError(
            f'It is not valid JSON: {error}. Expected one list, such as ["007", "p17"], or one value on each line.'
        ) from None


def _is_item(value: Any, column: str | int | None) -> bool:
    """Whether a lone value is one id or one record, and not a whole request."""
    if not isinstance(value, dict):
        return not isinstance(value, list)
    single = [key for key, item in value.items() if not isinstance(item, list)]
    named = id_columns(single) if column is None else [key for key in single if same_name(key, str(column))]
    return bool(named) or len(single) == len(value)


def _refuse_other_keys(content: dict[str, Any], name: str, known: Known | None) -> None:
    """Beside a list that is named like ids, a single value is about the request, as its sender's name is."""
    beside = {key: value for key, value in content.items() if key != name}
    _refuse_spared([{key: value for key, value in beside.items() if not isinstance(value, list)}], name)
    others = [
        Column(key, _texts(value), per_row=not isinstance(value, list | dict))
        for key, value in beside.items()
        if isinstance(value, list) or sparing_values([key]) or not names_plainly(name)
    ]
    refuse_second_reading(Column(name, _texts(content[name])), others, known)


def _refuse_other_fields(records: list[dict[str, Any]], key: str, known: Known | None) -> None:
    _refuse_spared(records, key)
    first = records[:SAMPLE]
    names = dict.fromkeys(name for record in first for name in record)
    if len(id_columns(list(names))) > 1:  # the first record need not have every key
        _key(names, None)
    columns = {name: Column(name, _texts([record.get(name) for record in first])) for name in names}
    refuse_second_reading(columns.pop(key), list(columns.values()), known)


def _refuse_spared(records: list[dict[str, Any]], key: str) -> None:
    names = sorted(set().union(*records) - {key})
    for place, values in sparing_values(names).items():
        for number, record in enumerate(records, 1):
            if (mark := str(record.get(names[place]))).lower() in values:
                raise spared(f"Object {number:,}", names[place], mark)


def _texts(value: Any, depth: int = 2) -> list[str]:
    """The first texts and whole numbers in a JSON value."""
    if not isinstance(value, list | dict) or not depth:
        return [clean(value)] if type(value) is str else []
    items = islice(value.values() if isinstance(value, dict) else value, SAMPLE)
    return [text for item in items for text in _texts(item, depth - 1)]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise UnlearningError(f"A key is repeated among {first_few([key for key, _ in pairs])}. Merge its values.")
    return content


def _key(content: dict[str, Any], column: str | int | None) -> str:
    keys = list(content)
    if column is not None:
        matches = [key for key in keys if same_name(key, str(column))]
    else:
        matches = keys if len(keys) == 1 else [keys[place] for place in id_columns(keys)]
    if len(matches) != 1:
        cause = "Cannot tell which key holds the ids" if column is None else f"No single key is named {column!r}"
        raise UnlearningError(f"{cause}: there are {first_few(keys)}. Name one with `read_ids(path, column=...)`.")
    return matches[0]
