"""Request files as people send them: one id a line, a CSV or TSV table, JSON, JSON Lines or a workbook."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from lightning_unlearn.data.request_headings import (
    Known,
)
from lightning_unlearn.data.request_json import json_ids
from lightning_unlearn.data.request_sheets import workbook_ids
from lightning_unlearn.data.request_tables import GROUPED, Table, text_rows
from lightning_unlearn.errors import UnlearningError

MAX_BYTES = 1 << 31
MAX_LINES = 50_000_000

_ARCHIVE = b"PK\x03\x04"
_LINES = (".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*[-"\d\[\]{]|\{\s*")')  # not a title in brackets, nor a GUID in braces
_FENCE = re.compile(r"^ *```\w* *(?=\r|$)", re.MULTILINE)  # around a list copied from a ticket or a chat


def read_ids(
    path: str | os.PathLike[str], column: str | int | None = None, *, header: bool = True, sheet: str | None = None
) -> list[str]:
    """The distinct ids in a request file, as text, in the file's order. `007` stays `007`.

    A line that could be an id is never left out silently: it is returned, or named in a warning or an error.

    Args:
        path: A file of at most 2 GiB and 50 million lines.
        column: The heading or JSON key that holds the ids, or a column's position, counted from 0. Without it, a file
            that has two plausible readings, or that lists rows to keep, is refused.
        header: Pass `False` if there is neither a title nor a header, so that every line is read as data.
        sheet: The name of a workbook's sheet. Without it, a workbook with several is refused.

    Raises:
        UnlearningError: If the file is unreadable, ambiguous or holds no ids.
    """
    if isinstance(column, bool) or not (column is None or isinstance(column, str) or column >= 0):
        raise ValueError(f"`column` must be a heading, or a position counted from 0, but got {column!r}.")
    if isinstance(column, str) and not header:
        raise ValueError("With `header=False`, `column` must be a position counted from 0.")
    if not (sheet is None or isinstance(sheet, str)):
        raise ValueError(f"`sheet` must be a sheet's name, but got {sheet!r}.")
    return _read(Path(path), column, header, None, sheet)


def read_request(path: str | os.PathLike[str], known: Known | None) -> list[str]:
    """Like `read_ids`, but `known` says which texts are ids that the model trained on, which settles most doubts."""
    return _read(Path(path), None, True, known)


def _read(
    path: Path, column: str | int | None, header: bool, known: Known | None, sheet: str | None = None
) -> list[str]:
    try:
        content = _bytes(path)
        if content.startswith(_ARCHIVE):
            ids = dict.fromkeys(workbook_ids(content, sheet, column, header, known))
        elif sheet is not None:
            raise UnlearningError("It is no workbook, so it has no sheets. Leave out `sheet`.")
        else:
            text, suffix = _text(content), path.suffix.lower()
            if (suffix in (".json", *_LINES) and text.strip()) or _JSON_START.match(text):
                ids = dict.fromkeys(json_ids(text, column, known, lines=suffix in _LINES))
            else:
                ids = dict.fromkeys(Table(text_rows(text, column, known), column, header, known).ids())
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


def _bytes(path: Path) -> bytes:
    too_large = f"The limit is {MAX_BYTES:,} bytes and {MAX_LINES:,} lines. Split it into several requests."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UnlearningError(too_large)
        content = path.read_bytes()
    except OSError as error:
        raise UnlearningError(f"{error.strerror}. A string is always a path: put a single id in a list.") from error
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise UnlearningError(too_large)
    return content


def _text(content: bytes) -> str:
    remedy = "Save the file as CSV in UTF-8, or as .xlsx without a password."
    try:
        text = content.decode(json.detect_encoding(content)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise UnlearningError(f"Byte {error.start:,} is not Unicode text. {remedy}") from error
    if "\0" in text:
        raise UnlearningError(f"It holds binary data. {remedy}")
    return _FENCE.sub("", text) if "```" in text else text
