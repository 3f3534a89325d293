"""Request files as people send them: one id a line, a CSV or TSV table, or a JSON list."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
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
from lightning_unlearn.data.request_tables import GROUPED, SAMPLE, Table, clean
from lightning_unlearn.errors import UnlearningError, first_few

MAX_BYTES = 1 << 31
MAX_LINES = 50_000_000

_JSON_START = re.compile(r'\s*(\[\s*[-"\d\[\]{]|\{\s*")')  # not a title in brackets, nor a GUID in braces
_FENCE = re.compile(r"^ *```\w* *(?=\r|$)", re.MULTILINE)  # around a list copied from a ticket or a chat


def read_ids(path: str | os.PathLike[str], column: str | int | None = None, *, header: bool = True) -> list[str]:
    """The distinct ids in a request file, as text, in the file's order. `007` stays `007`.

    A line that could be an id is never left out silently: it is returned, or named in a warning or an error.

    Args:
        path: A file of at most 2 GiB and 50 million lines.
        column: The heading or JSON key that holds the ids, or a column's position, counted from 0. Without it, a file
            that has two plausible readings, or that lists rows to keep, is refused.
        header: Pass `False` if there is neither a title nor a header, so that every line is read as data.

    Raises:
        UnlearningError: If the file is unreadable, ambiguous or holds no ids.
    """
    if isinstance(column, bool) or not (column is None or isinstance(column, str) or column >= 0):
        raise ValueError(f"`column` must be a heading, or a position counted from 0, but got {column!r}.")
    if isinstance(column, str) and not header:
        raise ValueError("With `header=False`, `column` must be a position counted from 0.")
    return _read(Path(path), column, header, None)


def read_request(path: str | os.PathLike[str], known: Known | None) -> list[str]:
    """Like `read_ids`, but `known` says which texts are ids that the model trained on, which settles most doubts."""
    return _read(Path(path), None, True, known)


def _read(path: Path, column: str | int | None, header: bool, known: Known | None) -> list[str]:
    try:
        text = _text(path)
        if "```" in text:
            text = _FENCE.sub("", text)
        if (path.suffix.lower() == ".json" and text.strip()) or _JSON_START.match(text):
            ids = dict.fromkeys(_json_ids(text, column, known))
        else:
            ids = dict.fromkeys(Table(text, column, header, known).ids())
        if not ids:
            raise UnlearningError("It holds no ids.")
        if known is not None:
            _refuse_respelled(ids, known)
    except UnlearningError as error:
        raise UnlearningError(f"Cannot use the request file {path}. {error}") from error.__cause__
    return list(ids)


def _refuse_respelled(ids: Iterable[str], known: Known) -> None:
    """Refuse what is a trained id in another spelling. With `missing="ignore"`, its owner would stay in the model."""
    pairs = []
    for text in ids:
        if GROUPED.fullmatch(text):
            pairs.append((text, re.sub(r"\D", "", text)))
        elif not text.isascii():  # full-width digits, or accents as macOS writes them in file names
            pairs += [(text, other) for form in ("NFKC", "NFD") if (other := unicodedata.normalize(form, text)) != text]
    found = known([text for pair in pairs for text in pair]) if pairs else []
    for (text, other), as_written, respelled in zip(pairs, found[::2], found[1::2], strict=True):
        if respelled and not as_written:
            raise UnlearningError(
                f"It holds {text!a}, where the model was trained on {other!a}. Ids are compared as text: spell them "
                "as the training data does."
            )


def _text(path: Path) -> str:
    too_large = f"The limit is {MAX_BYTES:,} bytes and {MAX_LINES:,} lines. Split it into several requests."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UnlearningError(too_large)
        content = path.read_bytes()
        if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
            raise UnlearningError(too_large)
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UnlearningError(f"{error.strerror}. A string is always a path: put a single id in a list.") from error
    except UnicodeDecodeError as error:
        raise UnlearningError(f"Byte {error.start:,} is not Unicode text. Save the file as CSV in UTF-8.") from error
    if "\0" in text:
        raise UnlearningError("It holds binary data. Save the file as CSV in UTF-8.")
    return text


class _Fraction(str):
    """A JSON number that is not a plain integer. As a float, it may have lost digits already."""


def _json_ids(text: str, column: str | int | None, known: Known | None) -> Iterator[str]:
    try:
        content = json.loads(text, parse_int=str, parse_float=_Fraction, object_pairs_hook=_object)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UnlearningError(f'It is not valid JSON: {error}. Expected one list, such as ["007", "p17"].') from None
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
