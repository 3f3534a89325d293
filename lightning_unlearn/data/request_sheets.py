"""The rows of an Excel workbook, as text. A cell that could be read in two ways is refused only if it is an id."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, Self

from lightning_unlearn.data.request_headings import Known, names_ids, same_name, says_keep
from lightning_unlearn.data.request_tables import SAMPLE, Row, Table, clean
from lightning_unlearn.errors import UnlearningError, first_few

MAX_UNPACKED = 1 << 28
_DIGITS = 15  # Excel keeps no more of a number
_AS_TEXT = "Format the column as text, and enter the ids again."
_PLAIN = re.compile(r"general|@|[#,]*0(\.[0#]+)?(e\+0+)?", re.IGNORECASE)  # formats that add nothing to an id
_NOTES = ("about", "cover", "help", "info", "instructions", "legend", "note", "notes", "read me")
_CODE = re.compile(r"\S*[\d@]\S*")
_SPACING = re.compile(r"[_*].|\\? |\[[a-z]+\]", re.IGNORECASE)

Cells = dict[int, dict[int, str]]  # by row and column, from 1


class _Doubtful(str):
    """A cell's text, with why it is no id. If it has a `stored` spelling, only while that is a trained one."""

    problem: str
    stored: str | None

    def __new__(cls, text: str, problem: str, stored: str | None = None) -> Self:
        self = super().__new__(cls, text)
        self.problem, self.stored = problem, stored
        return self


def workbook_ids(
    content: bytes, sheet: str | None, column: str | int | None, header: bool, known: Known | None
) -> list[str]:
    """The ids on the workbook's one sheet that has any."""
    sheets = _sheets(content)
    cells = sheets[_choose(sheets, sheet, known)] if sheets or sheet is not None else {}
    ids = list(Table(_rows(cells), column, header, known).ids())
    for text in (text for text in ids if isinstance(text, _Doubtful)):
        if text.stored is None or (known is not None and known([text.stored])[0]):
            raise UnlearningError(text.problem)
    unsplit = len(cells) > 1 and any(all(mark in text for text in ids) for mark in ",;\t")
    if ids and header and column is None and unsplit and not (known is not None and any(known(ids[:SAMPLE]))):
        raise UnlearningError(
            f"{ids[0]!r:.80} could be one id, or several columns in one cell. Split them with Text to Columns, or "
            "name the column with `read_ids(path, column=...)`."
        )
    return list(map(str, ids))


def _sheets(content: bytes) -> dict[str, Cells]:
    """Each sheet that holds anything."""
    try:
        from openpyxl import load_workbook  # type: ignore[import-untyped]
    except ImportError as error:
        raise UnlearningError(
            "A workbook needs `pip install 'lightning-unlearn[xlsx]'`. Or save the file as CSV in UTF-8."
        ) from error
    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_UNPACKED:
            raise UnlearningError(f"The limit for a workbook is {MAX_UNPACKED:,} bytes unpacked. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about the styles and drawings that it would not write back
            book = results = load_workbook(io.BytesIO(content), keep_links=False)
            if any(cell.data_type == "f" for sheet in book for cell in _stored(sheet).values()):
                results = load_workbook(io.BytesIO(content), keep_links=False, data_only=True)
    except UnlearningError:
        raise
    except Exception as error:  # a reader of archives and of XML can raise anything
        raise UnlearningError(
            f"It is damaged, or is no .xlsx workbook ({error}). Save it again, as .xlsx or as CSV in UTF-8."
        ) from error
    return {sheet.title: cells for sheet in book if (cells := _cells(sheet, results[sheet.title]))}


def _stored(sheet: Any) -> dict[tuple[int, int], Any]:
    return sheet._cells  # type: ignore[no-any-return]  # `iter_rows` would fill all the space up to one stray cell


def _cells(sheet: Any, results: Any) -> Cells:
    hidden = {number for number, row in sheet.row_dimensions.items() if row.hidden}
    cells: Cells = {}
    for (row, column), cell in sorted(_stored(sheet).items()):
        if text := _text(cell, results.cell(row, column)):
            if row in hidden or cell.font.strike:
                text = _Doubtful(
                    text,
                    f"Cell {cell.coordinate}, {text!r:.80}, is {'hidden' if row in hidden else 'struck through'}, so "
                    "the sheet could ask to forget all its ids, or only the others. Delete such rows, or show them "
                    "like the rest.",
                )
            cells.setdefault(row, {})[column] = text
    return cells


def _text(cell: Any, result: Any) -> str:
    value = result.value

    def doubtful(text: object, what: str, remedy: str = _AS_TEXT, stored: str | None = None) -> str:
        return _Doubtful(str(text), f"Cell {cell.coordinate} holds {what}. {remedy}", stored)

    if value is None:
        if cell.data_type != "f" or result.data_type != "n":  # it is empty, or its result is
            return ""
        formula = clean(str(cell.value))
        if formula != cell.value and isinstance(cell.value, str):  # ="007"
            return formula
        return doubtful(formula, "a formula without its result", "Open the workbook in a spreadsheet, and save it.")
    if result.data_type == "e":
        return doubtful(value, f"the error {value}", "Correct it.")
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return doubtful(value, f"{value}, which a spreadsheet made of what was typed")
    if value % 1 or abs(value) >= 10**_DIGITS:
        return doubtful(value, f"the number {value}, which may have lost digits")
    digits, form = str(int(value)), _SPACING.sub("", cell.number_format.partition(";")[0])
    if _PLAIN.fullmatch(form):
        return digits
    if set(form) == {"0"}:
        shown = digits.zfill(len(form))
        return digits if shown == digits else doubtful(shown, f"{digits!r}, but shows {shown!r}", stored=digits)
    return doubtful(digits, f"{digits!r}, but shows it in the format {cell.number_format!r}")


def _choose(sheets: dict[str, Cells], wanted: str | None, known: Known | None) -> str:
    names = list(sheets)
    if wanted is not None:
        named = [wanted] if wanted in sheets else [name for name in names if same_name(name, wanted)]
        if len(named) != 1:
            raise UnlearningError(f"No single sheet with content is named {wanted!r}: there are {first_few(names)}.")
        return named[0]
    remedy = "Name the one to forget with `read_ids(path, sheet=...)`."
    if len(names) > 1:
        texts = {name: [text for row in sheets[name].values() for text in row.values()] for name in names}
        trained = [name for name in names if known is not None and any(known(texts[name]))]
        names = trained or [name for name in names if not _is_notes(name, texts[name])] or names
    if len(names) > 1:
        raise UnlearningError(f"The ids could be on the sheet {names[0]!r} or on {first_few(names[1:])}. {remedy}")
    if says_keep(names[0]):
        raise UnlearningError(
            f"It lists ids on the sheet {names[0]!r}. That reads as rows to keep, but a request names the rows to "
            f"forget. {remedy}"
        )
    if others := [name for name in sheets if name not in names]:
        warnings.warn(f"Read the sheet {names[0]!r} alone, and found no id on {first_few(others)}.", stacklevel=5)
    return names[0]


def _is_notes(title: str, texts: list[str]) -> bool:
    """Whether a sheet is named like notes, and has no heading of ids, nor a cell that looks like one."""
    named = any(same_name(title, word) for word in _NOTES)
    return named and not any(names_ids(text) or _CODE.fullmatch(text) for text in texts if type(text) is str)


def _rows(cells: Cells) -> Iterator[Row]:
    columns = range(1, max(map(max, cells.values()), default=0) + 1)
    return (Row(number, [row.get(column, "") for column in columns]) for number, row in cells.items())
