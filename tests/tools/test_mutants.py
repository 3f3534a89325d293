from pathlib import Path

from tests.support import python

TOY = """
from functools import cache

LIMIT = 3
UNIT = ["rows"][0]


@cache
def within(count):
    return count <= LIMIT


def drained(count):
    while count:
        count -= 1
    return count


def unused(count):
    return -count
"""
TESTS = """
from toy.sums import drained, within

within(3)


def test_within():
    assert within(3) and not within(5)


def test_drained():
    assert drained(2) == 0
"""
RUN = "from tools.mutants import __main__ as tool, trials; trials.LEAST_SECONDS = 0.2; print('status', tool.main())"


def mutants(*words):
    return python("-c", RUN, "toy", "--package=toy", *words)


def test_it_lists_exactly_the_faults_that_tests_miss_and_goes_on_where_it_stopped(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {"toy/__init__.py": "", "toy/sums.py": TOY, "tests/test_toy.py": TESTS, "pytest.ini": "[pytest]"}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    printed = mutants()
    assert [line for line in printed.splitlines() if line.startswith("+")] == [
        "+ LIMIT = 4",
        "+ count -= 2",
        "+ return count",
    ]
    assert "toy/sums.py:20 unused: no test reaches it" in printed and "Killed 3 of 6" in printed
    assert printed.endswith("status 1\n") and Path("toy/sums.py").read_text() == TOY
    assert "Killed 3 of 6" in mutants("--minutes=0")
    Path("tests/test_more.py").write_text("from toy.sums import within\ndef test_edge(): assert not within(4)")
    assert "Killed 4 of 6" in mutants("--tests", "tests/test_more.py")
    Path("tests/test_more.py").unlink()
    assert "Killed 3 of 6" in mutants()
