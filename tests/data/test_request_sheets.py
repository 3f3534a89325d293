import datetime
import re
import sys
import zipfile
from pathlib import Path

import pytest
from openpyxl import Workbook
from openpyxl.styles import Font

from lightning_unlearn.data import request_sheets
from lightning_unlearn.data.request_files import read_ids, read_request
from lightning_unlearn.errors import UnlearningError

IDS = ["007", "p17", "23001"]
TABLE = [["name", "Patient ID"], ["Al", "007"], ["Bo", " p17\u00a0"], ["Cy", 23001]]
pytestmark = pytest.mark.filterwarnings("ignore:Read .* as the request file's title")


def workbook(rows=TABLE, edit=lambda sheet: None, title="Sheet1", **others):
    book = Workbook()
    book.active.title = title
    for name, content in {title: rows, **others}.items():
        sheet = book[name] if name == title else book.create_sheet(name)
        for row in content:
            sheet.append(row)
    edit(book.active)
    book.save("request.xlsx")
    return "request.xlsx"


def setting(cell, **attributes):
    return lambda sheet: [setattr(sheet[cell], name, value) for name, value in attributes.items()]


def among(*ids):
    return lambda texts: [text in ids for text in texts]


SAVED = {
    "table": {},
    "no header": {"rows": [["007"], ["p17"], [23001.0]]},
    "title and gaps": {
        "rows": [
            ["Withdrawals, March"],
            [],
            *([None, *row] for row in TABLE[:2]),
            [],
            *([None, *r] for r in TABLE[2:]),
        ],
        "edit": lambda sheet: sheet.merge_cells("A1:C1"),
    },
    "odd cells beside the ids": {
        "rows": [[*row, "date" if row is TABLE[0] else datetime.date(2025, 3, 1), "=1/0"] for row in TABLE]
    },
    "zeros from the format": {"edit": setting("B2", value=7, number_format="000")},
    "thousands": {"edit": setting("B4", number_format="#,##0.00_);(#,##0.00)")},
    "text as a formula": {"edit": setting("B2", value='="007"')},
    "a stray style": {"edit": setting("XFD1048576", font=Font(bold=True))},
    "empty sheets": {"Sheet2": [], "Sheet3": [[" "]]},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_workbook_as_it_is_saved(name):
    path = workbook(**SAVED[name])
    assert read_ids(path) == read_request(path, among(*IDS)) == IDS
    assert {type(text) for text in read_ids(path)} == {str}


def test_a_formula_gives_its_stored_result():
    path = workbook(edit=setting("B4", value="=23000+1"))
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile("computed.xlsx", "w") as computed:
        for name in archive.namelist():
            computed.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>23001</v>", archive.read(name)))
    assert read_ids("computed.xlsx") == IDS


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("B3", value=1234567890123456), "B3 holds the number"),
        (setting("B3", value=1.1), "B3 holds the number 1.1"),
        (setting("B3", value=datetime.date(2025, 3, 1)), "B3 holds 2025-03-01"),
        (setting("B3", value="#N/A"), "B3 holds the error #N/A"),
        (setting("B3", value="=A3"), "B3 holds a formula without its result"),
        (setting("B3", value=17, number_format='"P"000'), "B3 holds '17', but shows it in the format"),
        (setting("B3", font=Font(strike=True)), "B3, 'p17', is struck through"),
        (lambda sheet: setattr(sheet.row_dimensions[3], "hidden", True), "B3, 'p17', is hidden"),
        (setting("B3", value=None), "Line 3 has no single id"),
        (setting("A1", value="user_id"), "'user_id', 'Patient ID'"),
        (lambda sheet: setattr(sheet, "title", "To keep"), "reads as rows to keep"),
    ],
)
def test_a_doubtful_id_is_refused_with_its_cell(edit, message):
    with pytest.raises(UnlearningError, match=message):
        read_ids(workbook(edit=edit))


def test_zeros_that_only_the_format_shows_are_refused_if_the_number_is_a_trained_id():
    with pytest.raises(UnlearningError, match="B2 holds '7', but shows '007'"):
        read_request(workbook(**SAVED["zeros from the format"]), among("7"))


def test_several_sheets_need_a_name_or_the_trained_ids():
    with pytest.warns(UserWarning, match="no id on 'Notes'"):
        assert read_ids(workbook(Notes=[["Notes"], ["Sent by the clinic"]])) == IDS
    path = workbook(Notes=[["Also:", "p4"]])
    with pytest.raises(UnlearningError, match="on the sheet 'Sheet1' or on 'Notes'"):
        read_ids(path)
    assert read_ids(path, sheet="sheet 1") == IDS
    with pytest.warns(UserWarning, match="no id on 'Notes'"):
        assert read_request(path, among("p17")) == IDS
    with pytest.raises(UnlearningError, match="there are 'Sheet1', 'Notes'"):
        read_ids(path, sheet="April")
    with pytest.raises(UnlearningError, match="'Sheet1' or on 'April'"):
        read_request(workbook(April=[["p4"]]), among("p17", "p4"))


def test_what_cannot_be_read_says_why(monkeypatch):
    with pytest.raises(UnlearningError, match="several columns in one cell"):
        read_ids(workbook([["id,name"], ["007,Al"], ["p17,Bo"]]))
    with pytest.raises(UnlearningError, match="no ids"):
        read_ids(workbook([]))
    Path("cut.xlsx").write_bytes(Path(workbook()).read_bytes()[:-100])
    with pytest.raises(UnlearningError, match="damaged"):
        read_ids("cut.xlsx")
    monkeypatch.setattr(request_sheets, "MAX_UNPACKED", 1000)
    with pytest.raises(UnlearningError, match="1,000 bytes unpacked"):
        read_ids("request.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UnlearningError, match=r"lightning-unlearn\[xlsx\]"):
        read_ids("request.xlsx")
