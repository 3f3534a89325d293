"""Finds the ids in lines of text: the separator, the column, and where the title and the header end.

Leaving out a real id is the worst outcome, since its owner would never be forgotten. A line is therefore passed over
quietly only if the caller named it as the header, or if the model is known not to have trained on it.
"""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from lightning_unlearn.data.request_headings import (
    KEEP_LABELS,
    Column,
    Known,
    id_columns,
    names_ids,
    names_rows,
    refuse_second_reading,
    same_name,
    says_keep,
    spared,
    sparing_values,
)
from lightning_unlearn.errors import UnlearningError, first_few

_PREAMBLE = 30  # a header lies within this many rows of the top
SAMPLE = 1000  # rows from which the layout is judged
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060\x1a"  # what pasting and joining files leave around a value
_TOTALS = {"total", "total:", "totals", "subtotal", "grand total", "sum"}
_PROSE, _CODE, _WORD = range(3)  # the forms of "May 2025", "p17" and "admin"
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d+")
_DECIMAL = re.compile(r"\d+[.,]0+")  # what pandas makes of whole numbers in a column with a gap
GROUPED = re.compile(r"\d{1,3}(?:[,.'\s]\d{3})+")  # 23,001, as a spreadsheet shows a number
_AS_TEXT = re.compile(r'="([^"]*)"')  # how exports stop a spreadsheet from dropping leading zeros


class Row(NamedTuple):
    """A line that is not blank."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, place: int | None) -> str:
        """The cell at a place, or for `None`, in a file of one column, the first that holds anything."""
        return self.filled[0] if place is None else next(iter(self.cells[place : place + 1]), "")


class Table:
    """The rows of a request file, with their layout worked out from the first."""

    def __init__(self, lines: Iterator[Row], column: str | int | None, header: bool, known: Known | None) -> None:
        self._known = known
        self._named = isinstance(column, str)
        self._rest = lines
        rows = list(islice(self._rest, SAMPLE))
        start = self._after_header(rows, column) if header else 0
        self._header = rows[start - 1] if start else None
        self._place = self._column(rows[start:], column) if rows else None
        if header and not start:
            start = self._odd_lines(rows)
        self._sample = rows[start:]
        self._guessed = header and column is None
        self._headings = next((row.cells for row in rows[max(start - 1, 0) : start]), [])
        if self._guessed:
            self._refuse_other_readings(rows[: start or 1])
        self._pass_over(rows[:start])
        self._refuse_decimals()

    def ids(self) -> Iterator[str]:
        """Each row's id. A row that does not fit the layout is refused."""
        place, heading = self._place, self._header and self._header.cell(self._place)
        width = len(self._header.cells) if self._header else min((len(row.cells) for row in self._sample), default=0)
        sparing = sparing_values(self._headings) if self._guessed and place is not None else {}
        marks = [(other, values) for other, values in sparing.items() if other != place]
        for line, cells in chain(self._sample, self._rest):
            for other, values in marks:
                if (mark := Row(line, cells).cell(other)).lower() in values:
                    raise spared(f"Line {line:,}", self._headings[other], mark)
            if len(cells) == 1 and not place:
                value = cells[0]
            else:
                row = Row(line, cells)
                value = row.cell(place)
                if len(row.filled) > 1 if place is None else any(cells[width:]) and (heading or place):
                    raise UnlearningError(
                        f"Line {line:,} has more cells than the other lines: {first_few(cells)}. Put one id on each "
                        "line, and quote a value that contains the separator."
                    )
            if not value or "\n" in value:
                raise UnlearningError(f"Line {line:,} has no single id in its column: {first_few(cells)}. Correct it.")
            if "+" in value and _ROUNDED.fullmatch(value) and not self._trained([value]):
                raise UnlearningError(
                    f"Line {line:,} holds {value!r}, a long number that a spreadsheet has rounded. Export the ids "
                    "again, formatted as text."
                )
            if value.lower() in _TOTALS and self._header and not self._trained([value]):
                raise UnlearningError(
                    f"Line {line:,}, {value!r}, reads like a row of totals. Delete it or, if it is an id, use a "
                    "file without a header."
                )
            if self._guessed and value.lower() in KEEP_LABELS:
                self._refuse_keep_title(line, value)
            if value != heading:  # joined files repeat their header
                yield value

    def _refuse_other_readings(self, top: list[Row]) -> None:
        columns = [Column(text, [row.cell(n) for row in self._sample]) for n, text in enumerate(self._headings)]
        if self._place is not None and self._place < len(columns):
            refuse_second_reading(columns.pop(self._place), columns, self._known)
        for row in top:
            if len(row.filled) == 1 and says_keep(text := row.filled[0]) and _form(text) != _CODE:
                self._refuse_keep_title(row.line, text)

    def _refuse_keep_title(self, line: int, text: str) -> None:
        if not self._trained([text]):
            raise UnlearningError(
                f"Line {line:,}, {text!r:.80}, reads as if the ids below it were to be kept, but a request names the "
                "rows to forget. If they are to be forgotten, delete that line. If it is an id, pass "
                "`read_ids(path, header=False)`."
            )

    def _refuse_decimals(self) -> None:
        texts = [row.cell(self._place) for row in self._sample]
        if texts and all(map(_DECIMAL.fullmatch, texts)) and not self._trained(texts):
            raise UnlearningError(
                f"Line {self._sample[0].line:,} holds {texts[0]!r}: whole numbers were written as decimals, which "
                "drops leading zeros and rounds long ids. Export the ids again as text or, if they do look like this, "
                "as a JSON list."
            )

    def _trained(self, texts: Sequence[str]) -> list[str]:
        if self._known is None or not texts:
            return []
        return [text for text, known in zip(texts, self._known(texts), strict=True) if known]

    def _after_header(self, rows: list[Row], column: str | int | None) -> int:
        """How many rows the title and the header take, or 0 if no header is recognised."""
        found = [n for n, row in enumerate(rows[:_PREAMBLE]) if any(_is_heading(cell, column) for cell in row.cells)]
        if self._named and not found:
            cells = [cell for row in rows[:3] for cell in row.filled]
            raise UnlearningError(f"No column is headed {column!r}. The file starts with {first_few(cells)}.")
        if not self._named:
            found = [n for n in found if not _is_record(rows[n]) and not self._trained(rows[n].filled)]
        for number, following in zip(found, [*found[1:], None], strict=False):
            # A title such as "Patient IDs" may stand above the header.
            titles = all(len(row.filled) == 1 and _form(row.filled[0]) == _PROSE for row in rows[number:following])
            if following is None or not (titles or len(rows[number].filled) < len(rows[following].filled)):
                return number + 1
        return 0

    def _column(self, body: list[Row], column: str | int | None) -> int | None:
        headings = self._header.cells if self._header else []
        if isinstance(column, int):
            return column
        if not self._header:  # a title does not make a table
            body = body[next((n for n, row in enumerate(body[:_PREAMBLE]) if " " not in row.filled[0]), 0) :]
        crowded = [row for row in body if len(row.filled) > 1]
        if not crowded and sum(map(bool, headings)) <= 1:
            return None
        named = [n for n, cell in enumerate(headings) if same_name(cell, column)] if column else id_columns(headings)
        if len(named) == 1:
            return named[0]
        if len(headings) == 1:
            return None
        if not self._header and all(GROUPED.fullmatch(",".join(row.filled)) for row in crowded):
            raise UnlearningError(
                f"Line {crowded[0].line:,} has {first_few(crowded[0].filled)}, which could be several columns or one "
                "number with thousands separators. Add a header, or export the ids again as text."
            )
        places = named or range(max(len(row.cells) for row in body) if body else 0)
        matches = {place: self._trained([row.cell(place) for row in body]) for place in places}
        matching = [place for place, ids in matches.items() if ids]
        # Ages and counts match numeric ids by accident, so those need the first column or a heading as well.
        if len(matching) == 1 and (named or matching == [0] or not all(map(str.isdigit, matches[matching[0]]))):
            return matching[0]
        shown = self._header or crowded[0]
        raise UnlearningError(
            f"Cannot tell which column holds the ids: line {shown.line:,} has {first_few(shown.filled)}. Pass "
            "`read_ids(path, column=...)` with its heading, or its position from 0. If these are all ids, or one id "
            "that contains the separator, put each id on its own line, in quotes."
        )

    def _odd_lines(self, rows: list[Row]) -> int:
        """How many leading rows read like a title or a header, and unlike every row below them."""
        texts = [row.cell(self._place) for row in rows]
        forms = list(map(_form, texts))
        for count in range(1, min(len(rows), _PREAMBLE)):
            if forms[count - 1] == _CODE or self._trained(texts[count - 1 : count]):
                break
            if set(forms[:count]).isdisjoint(forms[count:]) and (count == 1 or set(forms[count:]) == {_CODE}):
                return count
        return 0

    def _pass_over(self, preamble: list[Row]) -> None:
        """Make sure that no id goes unmentioned among the rows above the data."""
        forms = {_form(row.cell(self._place)) for row in self._sample}
        doubts = []
        for row in preamble:
            text = row.cell(self._place)
            if not text or (row is self._header and (self._named or self._known)):
                continue
            like_an_id = row is not self._header and (_form(text) == _CODE or _form(text) in forms)
            if self._trained([text]) or (self._known is None and (like_an_id or not self._header)):
                remedy = "" if self._header else f"If it is the header, pass `read_ids(path, column={text!r})`. "
                raise UnlearningError(
                    f"Line {row.line:,}, {text!r:.80}, could be an id or part of a title. {remedy}If it is a title, "
                    "delete it. If every line holds an id, pass `read_ids(path, header=False)`."
                )
            next_to_data = not self._header and row is preamble[-1]
            if next_to_data and (named := self._trained(re.findall(r"[^\s,;:()#]+", text))):
                raise UnlearningError(
                    f"Line {row.line:,}, {text!r:.80}, reads like a title, but has the id {named[0]!r} in it. Leave "
                    "only the id on that line or, if it is a title, delete it."
                )
            if like_an_id or not (self._header and (self._named or self._known)):
                doubts.append(text)
        if doubts and self._sample:
            warnings.warn(
                f"Read {first_few(doubts)} as the request file's title or header, not as ids. "
                "`read_ids(path, column=...)` names the header, and `header=False` says that there is none.",
                stacklevel=5,
            )


def clean(cell: str) -> str:
    """A value without the spaces and invisible marks around it."""
    cell = cell.strip().strip(_INVISIBLE).strip()
    return wrapped[1] if cell[:1] == "=" and (wrapped := _AS_TEXT.fullmatch(cell)) else cell


def text_rows(text: str, column: str | int | None, known: Known | None) -> Iterator[Row]:
    """The lines of a text, split at its separator."""
    declared = re.match(r'"?sep=(.)"?[,;\t]*[\r\n]', text, re.IGNORECASE)  # a hint meant for Excel
    separator = declared[1] if declared else _separator(text, column, known)
    return islice(_rows(text, separator), 1 if declared else 0, None)


def _separator(text: str, column: str | int | None, known: Known | None) -> str:
    lines = [clean(line) for line in text[: 1 << 16].splitlines() if line.strip()][:SAMPLE]

    def score(separator: str) -> int:
        split = [line for line in lines if separator in line]
        rows = [list(map(clean, next(csv.reader([line], delimiter=separator)))) for line in split]
        if known is not None and split and any(known(split)):  # the ids themselves contain it
            return -1
        if separator == "|" and not any(_is_heading(cell, column) for row in rows[:_PREAMBLE] for cell in row):
            return -1  # more often part of an id than a separator
        return (separator in text) + sum((len(row) > 1) + (sum(map(bool, row)) > 1) for row in rows)

    return max("\t;,|", key=score)


def _rows(text: str, separator: str) -> Iterator[Row]:
    if '" ' in text:  # strict reading allows no space after a quoted cell
        text = re.sub(rf'(?<![^{re.escape(separator)}\r\n]) *("(?:[^"]++|"")*+") *', r"\1", text)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := list(map(clean, cells))):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UnlearningError(f"Line {line:,} is not valid CSV ({error}). Look for an unclosed quote.") from None


def _is_heading(cell: str, column: str | int | None) -> bool:
    if isinstance(column, str):
        return same_name(cell, column)
    return not set(cell) & set("/@") and (names_ids(cell) or names_rows(cell))


def _is_record(row: Row) -> bool:
    """Whether a row with a word such as "patient" in it holds data all the same."""
    if any(cell[0].isdigit() for cell in row.filled):
        return True
    return _CODE in map(_form, row.filled) and not any(map(names_ids, row.filled))


def _form(text: str) -> int:
    if re.search(r"\s", text) or not text:
        return _PROSE
    return _CODE if re.search(r"[\d/@.]", text) else _WORD
