import json
import subprocess
import sys
from argparse import ArgumentParser
from functools import partial

import pytest

from lightning_unlearn.accounting import SampledGaussian, plans
from lightning_unlearn.accounting.sharding import expected_cost
from lightning_unlearn.cli import plan
from lightning_unlearn.errors import UnlearningError

CLIPS = "--model-clip 1 --grad-clip 10 --lr 1e-3"
QUICK = "--rows 60,000 --batch-size 6000 --epochs 4 --requests 2"
METHODS = "NoisyFinetune Retrain SISA PrivateTraining Langevin Ridge NearestCentroid NaiveBayes Newton DescentToDelete"


def parsed(line):
    parser = ArgumentParser()
    plan.add_arguments(parser)
    return parser.parse_args(line.split())


def run(line):
    return plan.run(parsed(f"{QUICK} {line}"))


@pytest.fixture
def report(capsys):
    def read(line):
        assert run(f"{line} --json") == 0
        content = json.loads(capsys.readouterr().out)
        return {(entry["method"], entry["model"]): entry for entry in content["methods"]}, content["recommended"]

    return read


def test_json_holds_every_method_with_the_accountants_figures(report):
    methods, _ = report(f"{CLIPS} --steps 100 --features 512")
    assert {name for name, _ in methods} == {*METHODS.split(), "CertifiedRemoval", "Ferrari", "MergedShards"}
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
        ("--parameters 1e3 --rows-per-id 100", "SISA(slices=4)"),
        ("--parameters 25.6e6 --pretrained", "Ridge()"),
        ("--parameters 25.6e6 --pretrained --generates", "MergedShards(shards=8, slices=4)"),
        ("--parameters 25.6e6 --generates", "Retrain()"),
    ],
)
def test_the_recommendation_follows_the_workload(report, line, call):
    assert report(line)[1]["call"] == call


def test_noise_follows_a_requests_rows_and_the_shards_follow_its_ids(report):
    people, rows = (report(line)[0] for line in ("--rows-per-id 50 --request-ids 2", "--request-rows 100"))
    assert plan.workload(parsed("--rows-per-id 50 --request-rows 51")).request_rows == 100
    assert people["PrivateTraining", "any"] == rows["PrivateTraining", "any"]
    assert people["PrivateTraining", "any"]["capacity"] == 200
    assert people["MergedShards", "any"]["cost"] == pytest.approx(sum(1 - (1 - p / 32) ** 2 for p in (1, 2, 3, 4)) / 4)
    assert people["SISA", "any"]["cost"] < 0.2 < 0.98 < rows["SISA", "any"]["cost"]


def test_requests_that_wait_are_served_together(report):
    alone, _ = report("--requests-per-month 30")
    assert alone["Retrain", "any"]["monthly_cost"] == 30
    assert alone["SISA", "any"]["monthly_cost"] == pytest.approx(30 * 0.09375)
    waiting, choice = report("--requests 100 --requests-per-month 30 --wait-days 29")
    assert waiting["Retrain", "any"]["monthly_cost"] == 1
    assert waiting["SISA", "any"]["monthly_cost"] == expected_cost(8, 4, ids=30)
    assert (waiting["PrivateTraining", "any"]["capacity"], choice["method"]) == (120, "Retrain")
    assert plan.workload(parsed("--requests-per-month 2.5")).requests == 30


IMAGES = "--rows 60000 --parameters 11.2e6 --epochs 3"
GLOSSES = "--rows 12000 --parameters 22.7e6 --epochs 3"
MEASURED = [  # its page, the method, its options, and the seconds of a request over those of retraining
    ("benchmarks", "NoisyFinetune", "--rows 60000 --epochs 5 --batch-size 64", 35 / 44),
    ("sisa", "SISA", "--shards 8", 5.5 / 46.8),
    ("sisa", "SISA", "--shards 32", 0.039),
    ("sisa", "SISA", "--request-ids 5", 0.29),
    ("sisa", "SISA", "--request-ids 300", 1.14),
    ("langevin", "Langevin", "--rows 60000 --epochs 5 --batch-size 512 --requests 2", (0.05 + 51) / 2 / 38),
    ("layer-features", "Ridge", f"{IMAGES} --pretrained --request-rows 100", 0.73 / 840),
    ("layer-features", "Ridge", f"{GLOSSES} --features 6144 --request-rows 100", 1.5 / 320),
    ("merged-shards", "MergedShards", "--rows 12000 --shards 3 --slices 16 --rows-per-id 20", 50 / 278),
    ("merged-shards", "MergedShards", "--rows 12000 --shards 8 --slices 8 --rows-per-id 20", 21 / 278),
    ("merged-shards", "MergedShards", "--rows 12000 --shards 8 --slices 8 --request-ids 10", 0.59),
    ("benchmarks", "NearestCentroid", f"{IMAGES} --pretrained --request-rows 100", 0.11 / 840),
    ("benchmarks", "NaiveBayes", f"{IMAGES} --pretrained --request-rows 100", 0.12 / 840),
    ("benchmarks", "Newton", f"{IMAGES} --features 512 --request-rows 100", 0.88 / 840),
    ("benchmarks", "DescentToDelete", f"{IMAGES} --features 512 --request-rows 100", 16 / 840),
    ("benchmarks", "CertifiedRemoval", f"{IMAGES} --features 512", 5.9 / 840),
    ("benchmarks", "CertifiedRemoval", f"{IMAGES} --features 512 --request-rows 100", 22 / 840),
]


def predicted(method, options):
    """`compare` would calibrate every method's noise for each figure."""
    work = plan.workload(parsed(f"--requests 1 {options}"))
    planners = {"NoisyFinetune": partial(plans._noisy_finetune, given={"noise_level": 0.01})}
    planners |= {"SISA": plans._sisa, "MergedShards": plans._merged_shards, "Langevin": plans._langevin}
    found = [planners[method](work)] if method in planners else plans.head_plans(work)
    return next(one.cost for one in found if one.method == method)


@pytest.mark.parametrize(("page", "method", "options", "measured"), MEASURED)
def test_costs_are_within_a_factor_of_two_of_the_benchmarks(page, method, options, measured):
    assert 0.5 < predicted(method, options) / measured < 2, f"docs/{page}.md"


def test_text_says_what_a_method_cannot_do(capsys):
    run("--parameters 55050")
    text = " ".join(capsys.readouterr().out.split())
    assert "saves no training" in text
    assert "0.00057" in text  # μ/(2√d)
    assert "It needs a frozen backbone" in text
    assert "Recommended: SISA" in text


@pytest.mark.parametrize(
    ("line", "led"), [("", True), ("--pretrained --requests-per-month 1", True), ("--trained", False)]
)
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
        "--rows-per-id 30000",
        "--rows-per-id 0",
        "--request-ids 0",
        "--requests-per-month nan",
        "--wait-days 5",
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
