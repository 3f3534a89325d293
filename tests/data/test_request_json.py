from pathlib import Path

import pytest

from lightning_unlearn.data.request_files import read_ids
from lightning_unlearn.errors import UnlearningError

LINES = '{"id": "007", "kg": 1.5}\n{"id": 17}\n{"note": "a\u2028b", "id": "é9"}\n'


def read(text, name="request.jsonl", encoding="utf-8", **options):
    Path(name).write_bytes(text.encode(encoding))
    return read_ids(name, **options)


@pytest.mark.parametrize("name", ["request.jsonl", "request.NDJSON", "part-0000.json", "request.txt"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.rstrip(),
        "\n " + LINES.replace("\n", " \r\n\r\n"),
        "\ufeff" + LINES.replace("\n", "\n\ufeff"),
        LINES.replace("\n", ",\n"),
        LINES.replace("{", "{\n  "),
        f"```jsonl\n{LINES}```\n",
    ],
    ids=["clean", "no last end", "blank lines", "joined files", "commas", "from jq", "code fence"],
)
def test_json_lines_as_they_are_saved(text, name):
    assert read(text, name) == read(text, name, "utf-16") == ["007", "17", "é9"]


def test_one_line_is_a_record_or_a_whole_request():
    for text in ('{"id": "007", "tags": ["a"]}', '{"mrn": "007"}', '"007"', '["007"]', '{"ticket": 4, "ids": ["007"]}'):
        assert read(text) == ["007"]
    assert read('{"mrn": "007", "tags": ["a"]}', column="mrn") == ["007"]
    assert read('"007"\n17\n') == ["007", "17"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("007\n", "line 1 column 2"),
        ('{"id": "a"}\n{"id": "b', "line 2"),
        ('{"id": "a"} {"id": "b"}', "Extra data"),
        ('{"id": "a"}\n{"name": "b"}', "Item 2"),
        ('{"id": "a"}\n{"id": 1.0}', "Item 2"),
        ('["a", "b"]\n["c", "d"]', "Item 1"),
        ('{"id": "a"}\n{"id": "b", "user_id": "c"}', "'id', 'user_id'"),
        ('{"patient": "p1", "site_id": "s1"}', "'site_id' or under 'patient'"),
        ('{"id": "T-1", "forget": ["p1"]}', "'id' or under 'forget'"),
        ('{"id": "a", "keep": false}\n{"id": "b", "keep": true}', "Object 2 has 'True' under 'keep'"),
        ("\n", "no ids"),
    ],
)
def test_refusals_name_their_cause(text, message):
    with pytest.raises(UnlearningError, match=message):
        read(text)
