import json
import subprocess
import sys
from argparse import ArgumentParser

import pytest

from lightning_unlearn.cli import plan
from lightning_unlearn.errors import UnlearningError

CLIPS = "--model-clip 1 --grad-clip 10 --lr 1e-3"


def run(line):
    parser = ArgumentParser()
    plan.add_arguments(parser)
    return plan.run(parser.parse_args(line.split()))


def test_json_holds_the_least_noise(capsys):
    assert run(f"{CLIPS} --steps 100 --json") == 0
    (method,) = json.loads(capsys.readouterr().out)["methods"]
    assert (method["method"], method["kind"], method["steps"]) == ("NoisyFinetune", "certified", 100)
    assert method["noise_scale"] == pytest.approx(1.49225265393)
    assert 0.999999 < method["epsilon"] <= 1


def test_text_says_what_the_method_cannot_do(capsys):
    run("--parameters 55050")
    text = capsys.readouterr().out
    assert "saves no training" in text
    assert "0.00057" in text  # μ/(2√d)


@pytest.mark.parametrize("line", ["--epsilon nan", "--delta 2", "--parameters 0", f"{CLIPS} --noise-scale 0.1"])
def test_bad_input_is_refused(line):
    with pytest.raises(UnlearningError):
        run(line)


def test_planning_imports_neither_torch_nor_scipy_stats():
    code = "import sys, lightning_unlearn.cli.plan; sys.exit(bool({'torch', 'scipy.stats'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
