import json
import subprocess
import sys
from argparse import ArgumentParser

import pytest

from lightning_unlearn.accounting import SampledGaussian
from lightning_unlearn.cli import plan
from lightning_unlearn.errors import UnlearningError

CLIPS = "--model-clip 1 --grad-clip 10 --lr 1e-3"
QUICK = "--rows 60,000 --batch-size 6000 --epochs 4 --requests 2"
METHODS = "NoisyFinetune Retrain SISA PrivateTraining Langevin Ridge NearestCentroid NaiveBayes Newton DescentToDelete"


def run(line):
    parser = ArgumentParser()
    plan.add_arguments(parser)
    return plan.run(parser.parse_args(f"{QUICK} {line}".split()))


@pytest.fixture
def report(capsys):
    def read(line):
        assert run(f"{line} --json") == 0
        content = json.loads(capsys.readouterr().out)
        return {(entry["method"], entry["model"]): entry for entry in content["methods"]}, content["recommended"]

    return read


def test_json_holds_every_method_with_the_accountants_figures(report):
    methods, _ = report(f"{CLIPS} --steps 100 --features 512")
    assert {name for name, _ in methods} == {*METHODS.split(), "CertifiedRemoval", "Ferrari"}
    noisy, private = methods["NoisyFinetune", "any"], methods["PrivateTraining", "any"]
    assert (noisy["kind"], noisy["steps"]) == ("certified", 100)
    assert noisy["noise_scale"] == pytest.approx(1.49225265393)
    assert noisy["cost"] > methods["Retrain", "any"]["cost"] == 1
    assert methods["SISA", "any"]["cost"] == pytest.approx((2 / 3 + 1 / 12) / 8)

    assert (private["steps"], private["capacity"], private["cost"]) == (40, 2, 0)
    assert (
        0.99 < SampledGaussian(0.1, [(40, 2)]).epsilon(delta=1e-5, noise_multiplier=private["noise_scale"] * 6000) <= 1
    )
    assert 0 < methods["Langevin", "any"]["cost"] < 0.5  # the first of the two requests is free
    assert methods["Ridge", "probe"]["cost"] < methods["Newton", "probe"]["cost"] < methods["Langevin", "probe"]["cost"]


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("--parameters 1e3", "PrivateTraining(epsilon=1.0, delta=1e-05, max_forget=2)"),
        ("--parameters 25.6e6", "SISA(slices=4)"),
        ("--parameters 25.6e6 --request-rows 100", "Retrain()"),
        ("--parameters 25.6e6 --request-rows 100 --features 512", "Ridge()"),
        ("--parameters 1e3 --features 512 --trained", "Retrain()"),
    ],
)
def test_the_recommendation_follows_the_workload(report, line, call):
    assert report(line)[1]["call"] == call


def test_text_says_what_a_method_cannot_do(capsys):
    run("--parameters 55050")
    text = " ".join(capsys.readouterr().out.split())
    assert "saves no training" in text
    assert "0.00057" in text  # μ/(2√d)
    assert "It needs a frozen backbone" in text
    assert "Recommended: SISA" in text


@pytest.mark.parametrize(("line", "led"), [("", True), ("--features 4096", True), ("--trained", False)])
def test_whoever_has_a_backbone_is_led_to_layer_features(capsys, line, led):
    run(line)
    assert ("LayerFeatures" in capsys.readouterr().out.partition("Recommended:")[2]) == led


def test_the_plot_has_both_curves_of_three_methods(tmp_path):
    pytest.importorskip("matplotlib")
    run(f"--plot {tmp_path / 'plan.svg'}")
    picture = (tmp_path / "plan.svg").read_text(encoding="utf-8")
    assert picture.count("steps T, at s") == picture.count("noise s, at T") == 3


@pytest.mark.parametrize(
    "line",
    [
        "--epsilon nan",
        "--delta 2",
        "--parameters 0",
        "--rows 1e30",
        "--request-rows 30000",
        f"{CLIPS} --noise-scale 0.1",
        "--plot missing/folder/plan.png",
    ],
)
def test_bad_input_is_refused(line):
    with pytest.raises(UnlearningError):
        run(line)


def test_planning_imports_neither_torch_nor_scipy_stats():
    code = "import sys, lightning_unlearn.cli.plan; sys.exit(bool({'torch', 'scipy.stats'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
