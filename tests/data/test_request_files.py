import csv
import io
import json
import random
import subprocess
import sys
import warnings

import pytest

from lightning_unlearn.data import request_files
from lightning_unlearn.data.request_files import read_ids, read_request
from lightning_unlearn.errors import UnlearningError

IDS = ["007", "p17", "é9"]
pytestmark = pytest.mark.filterwarnings("ignore:Read .* as the request file's title")


@pytest.fixture
def file(tmp_path):
    def write(content, name="request.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def among(*ids):
    return lambda texts: [text in ids for text in texts]


CLEAN = {
    "lines": "007\np17\né9",
    "windows": "\ufeff007\r\np17\r\né9\r\n\x1a",
    "old mac": "007\rp17\ré9\r",
    "utf-16": "id\tname\r\n007\tA\r\np17\tB\r\né9\tC\r\n".encode("utf-16"),
    "blanks, spaces and repeats": "\n 007\u00a0\n\n\tp17 \n007\n  \n\u200bé9\np17\n",
    "header": "patient_id\n007\np17\né9\n",
    "noun as header": "Participants\n007\np17\né9\n",
    "table": 'name,Patient ID,note\nAl,007,"a, b"\nBo,p17,"two\nlines"\nCy,é9\n',
    "semicolons": "userId;kg\n007;1,5\n;\np17;2,5\né9;3,5\n",
    "pipes": "name|id\nAl|007\nBo|p17\nCy|é9\n",
    "empty columns": ";007;;\n;p17;;\n;;;\n;é9;;\n",
    "title": "Withdrawals, March 2025\n\nid\n007\np17\né9\n",
    "title that names ids": "Patient IDs;\nExported 1 May 2025;\nid;name\n007;A\np17;B\né9;C\n",
    "title right above the header": "Patient IDs\nid\n007\np17\né9\n",
    "excel hints": 'sep=;\nid;name\n="007";A\n"p17" ;B\n "é9";C\n',
    "joined files": "\ufeffid,name\n007,A\n\ufeffid,name\np17,B\né9,C\n",
    "pandas index": ",id\n0,007\n1,p17\n2,é9\n",
    "ticket column": "request_id,subject_id,role\n1,007,patient\n2,p17,patient\n3,é9,user\n",
    "code fence": "```csv\r\nid,name\r\n007,A\r\np17,B\r\né9,C\r\n```",
    "json in a code fence": '```json\n["007", "p17", "é9"]\n```\n',
    "json": '\ufeff ["007", " p17", "007", "\\u00e99"]',
    "json object": '{"ticket": 4.5, "ids": ["007", "p17", "é9"]}',
    "json records": '{"requests": [{"id": "007", "kg": 1.5}, {"id": "p17"}, {"id": "é9"}]}',
}


def test_ids_that_do_look_like_decimals_are_kept(file):
    assert read_request(file("id\n1.0\n2.0\n"), among("1.0")) == ["1.0", "2.0"]
    assert read_ids(file("id\n1.0\n1.1\n")) == ["1.0", "1.1"]


def test_an_empty_json_file_holds_no_ids(file):
    with pytest.raises(UnlearningError, match="holds no ids"):
        read_ids(file("\n", "request.json"))


@pytest.mark.parametrize("name", CLEAN)
def test_everyday_files_give_the_clean_result(file, name):
    assert read_ids(file(CLEAN[name])) == IDS
    with warnings.catch_warnings(action="error"):
        assert read_request(file(CLEAN[name]), among(*IDS)) == IDS


@pytest.mark.parametrize(
    "ids",
    [
        ["alice", "david", "bob"],
        ["auth0|12", "auth0|13"],
        ["{0a1b-22}", "{33-4f}"],
        ["user/id", "cat/my photo.jpg", "dog/1.jpg"],
        ["Ann Lee", "Bo Ray"],
        ["#12", "NA", "null", "1e5", "7", "7.0"],
    ],
)
def test_unusual_ids_are_kept_as_written(file, ids):
    assert read_ids(file("\n".join(ids))) == ids


def test_json_integers_keep_every_digit(file):
    assert read_ids(file(f"[7, -1, {10**30 + 1}]")) == ["7", "-1", str(10**30 + 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("Export of May\nMRN no.,site_id\n007,1\np17,1\né9,2\n", "mrn_no"),
        ("kennung\n007\np17\né9\n", "kennung"),
        ("Al\t007\nBo\tp17\nCy\té9\n", 1),
        (json.dumps([{"id": n, "mrn": text} for n, text in enumerate(IDS)]), "mrn"),
        (json.dumps({"keep": ["x"], "forget": IDS}), "forget"),
    ],
)
def test_a_column_can_be_named(file, content, column):
    assert read_ids(file(content), column) == IDS


def test_a_first_line_that_may_be_an_id_is_never_dropped_silently(file):
    path = file("patient_id\np17\n")
    with pytest.warns(UserWarning, match="'patient_id'"):
        assert read_ids(path) == ["p17"]
    assert read_ids(path, header=False) == ["patient_id", "p17"]
    assert read_request(path, among("patient_id", "p17")) == ["patient_id", "p17"]

    path = file("admin\np17\n")
    with pytest.raises(UnlearningError, match=r"Line 1, 'admin'.*column='admin'.*header=False"):
        read_ids(path)
    assert read_request(path, among("admin", "p17")) == ["admin", "p17"]
    with pytest.warns(UserWarning, match="'admin'"):
        assert read_request(path, among("p17")) == ["p17"]


def test_an_id_that_was_never_trained_on_is_passed_on(file):
    assert read_request(file("p99\np17\n"), among("p17")) == ["p99", "p17"]


def test_trained_ids_settle_the_layout(file):
    assert read_request(file("Al,p1\nBo,p2\n"), among("p1", "p2")) == ["p1", "p2"]
    assert read_request(file("site_id,scan_id\n8,1\n9,2\n"), among("1", "2")) == ["1", "2"]
    assert read_request(file("a, b/1.jpg\nc/2.jpg\n"), among("a, b/1.jpg", "c/2.jpg")) == ["a, b/1.jpg", "c/2.jpg"]
    for content in ("name,age\nAl,34\n", "1,2\n"):
        with pytest.raises(UnlearningError, match="which column"):
            read_request(file(content), among("1", "2", "34"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('"1,017"\n5\n', "holds '1,017', where the model was trained on '1017'"),
        ("id;kg\n1.017;61,5\n", "holds '1.017'"),
        ("id\n1\u00a0017\n", "trained on '1017'"),
        ("1,017\n5\n", "Line 1 has '1', '017'.*thousands separators"),
        ("\uff11\uff10\uff11\uff17\n5\n", "trained on '1017'"),
        ('["e\u03019"]', r"trained on '\\xe99'"),
        ("Zo\u00eb.jpg\n", r"trained on 'Zoe\\u0308.jpg'"),
        ("Ann Lee (1017)\n5\n", "Line 1.*has the id '1017' in it"),
    ],
    ids=ascii,
)
def test_a_trained_id_in_another_spelling_is_not_passed_over(file, content, message):
    with pytest.raises(UnlearningError, match=message):
        read_request(file(content), among("1", "5", "1017", "\u00e99", "Zoe\u0308.jpg"))


def test_a_spelling_that_was_trained_on_is_kept(file):
    ids = ["1.017", "\uff15", "2.000"]
    assert read_request(file("\n".join(ids)), among("1.017", "1017", "\uff15", "5")) == ids
    assert read_request(file("Withdrawals in 2025\nid\n5\n"), among("5", "2025")) == ["5"]


def test_no_mix_of_lines_loses_an_id_without_a_word(file):
    pool = ["id", "patient_id", "user", "Ann Lee", "My report 2025", "alice", "p17", "007", "a_id", "x/1.jpg", "ID"]
    rng, read = random.Random(0), 0
    for _ in range(1500):
        lines = rng.choices(pool, k=rng.randint(1, 5))
        trained = set(rng.sample(pool, 5))
        padding = rng.choice(["", ",", ",x"])
        path = file("".join(line + padding + "\n" for line in lines))
        for known in (None, among(*trained)):
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    ids = read_request(path, known)
                except UnlearningError:
                    continue
            read += 1
            for lost in set(lines) - set(ids):
                assert lost not in trained if known else repr(lost) in str(caught[0].message), lines
    assert read > 1000


def test_whatever_a_csv_writer_makes_reads_back(file):
    rng = random.Random(0)
    for _ in range(200):
        ids = ["".join(rng.choices('ab,;"| 0', k=4)).join("x1") for _ in range(rng.randint(1, 6))]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(",;\t"), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
        writer.writerows([("when", "id"), *(("1,5; May", value) for value in ids)])
        assert read_ids(file(text.getvalue()), "id") == list(dict.fromkeys(ids)), text.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no ids"),
        ("id,name\n\n", "no ids"),
        ("[]", "no ids"),
        ("p1,p2,p3\n", "line 1 has 'p1', 'p2', 'p3'"),
        ("site_id,scan_id\n1,2\n", "which column"),
        ("request_id,who\n1,2\n", "which column"),
        ("p1\np2\nid\np3\n", "Line 1, 'p1', could be an id"),
        ("id\np1\np2,p3\n", "Line 3 has more cells"),
        ("p0\n" * 2000 + "p2,p3\n", "Line 2,001 has more cells"),
        ("name,id\nLee, Ann,p1\n", "Line 2 has more cells"),
        ("id,name\np1,A\n\n,B\n", "Line 4 has no single id"),
        ('id,note\np1,"open\np2,x\n', "Line 2 is not valid CSV"),
        ("id\n1.23457E+11\n", "spreadsheet has rounded"),
        ("id\n17.0\n1200.0\n", "Line 2 holds '17.0': whole numbers were written as decimals"),
        ("id,kg\np1,5\nTotal,5\n", "Line 3, .Total., reads like a row of totals"),
        ("[1, 2.0]", "Item 2"),
        ("[1, null]", "Item 2"),
        ("[1, true]", "Item 2"),
        ('[{"id": 1}, {"name": 2}]', "Item 2"),
        ("[007]", "not valid JSON"),
        ('["a", "b"', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"ids": [1], "ids": [2]}', "repeated"),
        ('{"keep": [1], "forget": [2]}', "which key"),
        ('{"id": 1}', "no list"),
        ("é1\n".encode("cp1252") * 3, "UTF-8"),
        (b"PK\x03\x04\x14\x00\x00\x00", "UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(file, content, message):
    with pytest.raises(UnlearningError, match=message) as caught:
        read_ids(file(content))
    assert "request.csv" in str(caught.value)


NUMBERS = among(*map(str, range(48)))


@pytest.mark.parametrize("known", [None, NUMBERS], ids=["alone", "with a model"])
@pytest.mark.parametrize(
    ("content", "names"),
    [
        ('{"forget": [17], "keep_ids": [1, 2]}', "forget keep_ids"),
        ('{"forget": 17, "retainIds": [1, 2]}', "forget retainIds"),
        ('{"ids": [1, 2, 17], "to_delete": [1]}', "ids to_delete"),
        ('{"ids": [1, 2, 17], "keep": [1]}', "ids keep"),
        ('{"patients": [17], "site_ids": [2]}', "patients site_ids"),
        ('{"patient": 17, "site_ids": [2]}', "patient site_ids"),
        ('{"erase": {"ids": [17]}, "user_ids": [2]}', "erase user_ids"),
        ('{"opt_out": [17], "scan_ids": [2]}', "opt_out scan_ids"),
        ('{"forget": [], "ids": [2]}', "forget ids"),
        ('{"erasure": [17], "site_ids": [2]}', "erasure site_ids"),
        ('{"action": "keep", "ids": [2]}', "action keep"),
        ('{"retain": [1, 2]}', "retain"),
        ('{"do_not_delete": [{"id": 1}]}', "do_not_delete"),
        ('[{"patient": 17, "site_id": 2}]', "patient site_id"),
        ('[{"keep_id": 17}]', "keep_id"),
        ('[{"id": 17, "forget": true}, {"id": 2, "forget": false}]', "forget False"),
        ("patient,site_id\n17,2\n", "patient site_id"),
        ("patient,site_id\n99,2\n", "patient site_id"),
        ("patient_id,site_id\n99,2\n", "patient_id site_id"),
        ("Site ID\tMRN\n2\t17\n", "MRN"),
        ("who;clinic_id\n17;2\n", "who clinic_id"),
        ("id,Patient No\n1,17\n", "id"),
        ("forget,keep_id\n17,2\n", "forget keep_id"),
        ("forget_id,keep_id\n99,2\n", "forget_id keep_id"),
        ("id,keep\n17,no\n2,yes\n", "keep yes"),
        ("id,action\n" + "17,delete\n" * 1500 + "2,Keep\n", "action Keep"),
        ("retained_ids\n1\n2\n", "retained_ids"),
        ("keep\n1\n2\n", "keep"),
        ("Patients to keep\nid\n1\n", ""),
        ("17\nKeep:\n1\n", "Keep:"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_two_readings_are_refused_with_both_named(file, content, names, known):
    with pytest.raises(UnlearningError, match=r"could|keep|kept|which column") as caught:
        read_request(file(content), known)
    assert all(repr(name) in str(caught.value) for name in names.split())


@pytest.mark.parametrize("known", [None, NUMBERS], ids=["alone", "with a model"])
@pytest.mark.parametrize(
    "content",
    [
        '{"forget": [17]}',
        '{"forget_ids": [17], "keep": [1, 2]}',
        '{"user": "admin", "ids": [17], "tags": ["gdpr"], "keep": []}',
        '{"ticket": 3, "delete": true, "scans": [17]}',
        '[{"id": 17, "age": 34, "forget": true}]',
        "patient_id,site,age\n17,2,34\n",
        "index,id,name,email\n0,17,Ann,a@b.org\n",
        "user,user_id\nann,17\n",
        "patient,scan_id,age,requested\nAnn Lee,17,34,2025-03-01\n",
        "id,withdrawn,deleted_by,keep\n17,yes,3,no\n",
        "id,withdrawn\n17,2025-03-01\n",
        "Data we must not keep\nid\n17\n",
        "Forget these, and keep the rest\nid,kg\n17,3\n",
    ],
    ids=lambda value: repr(value)[:40],
)
def test_one_reading_is_taken(file, content, known):
    assert read_request(file(content), known) == ["17"]


def test_the_model_or_a_name_settles_a_second_reading(file):
    assert read_request(file("patient,scan_id\n4,s1\n"), among("s1")) == ["s1"]
    with pytest.raises(UnlearningError, match="'id' or under 'mrn'"):
        read_request(file("id,mrn\n1,p17\n"), among("p17"))
    assert read_ids(file("patient,site_id,keep\n17,2,yes\n"), "patient") == ["17"]
    assert read_ids(file('{"retain": [1]}'), "retain") == ["1"]
    assert read_request(file("keep\nann\n"), among("keep", "ann")) == read_ids(file("keep\nann\n"), header=False)


def test_wrong_paths_and_columns(file, tmp_path):
    with pytest.raises(UnlearningError, match="always a path"):
        read_ids(tmp_path / "p17")
    with pytest.raises(UnlearningError, match=r"No column is headed 'mrn'.*'id', 'name'"):
        read_ids(file("id,name\n1,A\n"), "mrn")
    with pytest.raises(ValueError, match="`column`"):
        read_ids(file("1\n"), -1)


def test_limits(file, monkeypatch):
    monkeypatch.setattr(request_files, "MAX_BYTES", 20)
    monkeypatch.setattr(request_files, "MAX_LINES", 3)
    assert read_ids(file("1\n2\n3\n")) == ["1", "2", "3"]
    for content in ("1\n2\n3\n4\n", "1" * 21):
        with pytest.raises(UnlearningError, match="Split it"):
            read_ids(file(content))


def test_reading_needs_no_torch():
    code = "import sys, lightning_unlearn.data.request_files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
