import base64
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_unlearn.audit import Claimed, wording
from lightning_unlearn.cli import main
from tests.audit.subjects import do_nothing, head, tiny

MARKUP = "<script>alert(1)</script> <img src=x> {{ 7 * 7 }} $\\frac{$ & Zoë"


@pytest.fixture(scope="module")
def report():
    return head(shadows=4)


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.words = [], []
        report.save_html("report.html")
        self.feed(Path("report.html").read_text("utf-8"))
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data.split()


def test_the_page_stands_alone_and_users_text_stays_text(report):
    certificate = replace(report.certificate, reference=MARKUP, assumptions=(MARKUP,), leftovers=(MARKUP,))
    page = Page(replace(report, title=MARKUP, method=MARKUP, certificate=certificate))
    assert page.text.count(MARKUP) == 6
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 3
    for source in sources:
        picture = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(picture).tag.endswith("svg")
    assert "Verdict: not refuted" in page.text
    assert f"{report.games['one_run'].attack.correct} of 50" in page.text
    assert [path.name for path in Path().iterdir()] == ["report.html"]


def test_a_page_without_a_certificate_or_shadows():
    page = Page(tiny(method=Claimed(do_nothing, None), runs=1))
    assert "Verdict: no claim" in page.text
    assert "issues no certificate" in page.text
    assert "Many runs" in page.text


def test_the_guarantee_in_plain_words():
    assert "at most 73.2% of the time" in wording.guarantee("certified", 1, 1e-5)  # e / (1 + e), rounded up
    assert "at most 100% of the time" in wording.guarantee("certified", 1e6, 1e-5)
    assert "unproved" in wording.guarantee("conditional", 1, 1e-5)
    assert "no guarantee" in wording.guarantee("empirical", None, None)


def test_tensorboard_gets_the_same_numbers_and_figures(report):
    logger = TensorBoardLogger("logs", default_hp_metric=False)
    report.log(logger, step=7)
    events = EventAccumulator(logger.log_dir).Reload()
    assert sorted(events.Tags()["images"]) == ["audit/differencing", "audit/roc", "audit/scores"]
    (event,) = events.Scalars("audit/one_run/control_bound")
    assert (event.step, event.value) == (7, pytest.approx(report.games["one_run"].control.bound))
    assert "audit/unlearned/likelihood_ratio_auc" in events.Tags()["scalars"]


def test_other_loggers_get_the_numbers(report):
    report.log(logger := CSVLogger("logs"))
    assert "audit/retrained/test_accuracy" in Path(logger.log_dir, "metrics.csv").read_text()


def test_the_command_prints_json_and_writes_the_page(capsys):
    options = ["--seed", "0", "--shadows", "0", "--title", MARKUP, "--html", "r.html", "--tensorboard", "logs"]
    assert main(["audit", "Ridge", "--json", *options]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert (found["verdict"], found["epsilon"], found["lower_bound"], found["title"]) == ("not refuted", 0, 0, MARKUP)
    assert found["certificate"]["kind"] == "exact"
    assert "3/3" in printed.err
    assert "Verdict: not refuted" in Path("r.html").read_text("utf-8")
    assert list(Path("logs").rglob("events.*"))


OWN = """
from lightning_unlearn.audit import Claimed
from lightning_unlearn.audit.examples import example
from tests.audit.subjects import do_nothing, tiny_arguments

print("a line of the user's")
broken = lambda: example("Ridge") | {"method": Claimed(do_nothing, 1.0, 1e-5), "shadows": 0, "seed": 0}
weak = tiny_arguments
partial = lambda: {"method": None}
listed = lambda: []
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend("elsewhere")  # so that the command's own entry is undone too
    (path := tmp_path / f"own_{tmp_path.name}.py").write_text(OWN)
    return path.name


def test_the_exit_status_is_the_verdict(own, capsys):
    assert main(["audit", f"{own}:broken", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["verdict"] == "refuted"
    assert main(["audit", f"{own.removesuffix('.py')}:weak"]) == 3
    assert capsys.readouterr().out.startswith("Audit of Retrain: INCONCLUSIVE")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["Nothing"], "neither FILE.py:FUNCTION"),
        (["absent.py:f"], "no file"),
        (["absent_module:f"], "Cannot import"),
        (["{own}:absent"], "no function"),
        (["{own}:partial"], "missing a required argument"),
        (["{own}:listed"], "must return a dict"),
        (["Ridge", "--shadows", "3"], "even number"),
        (["Ridge", "--html", "absent/report.html"], "folder that exists"),
        (["Ridge", "--tensorboard", "{own}"], "is a file"),
    ],
)
def test_the_command_refuses_before_any_training(own, capsys, words, message):
    assert main(["audit", *(word.format(own=own) for word in words)]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""
    assert "run/s" not in printed.err
