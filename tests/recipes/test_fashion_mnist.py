import json

import pytest

from tests.support import ROOT, python


@pytest.mark.slow
def test_the_recipe_runs_as_a_file_on_two_processes(fashion_folder):
    options = ("--rows", 2000, "--epochs", 2, "--seeds", 1, "--devices", 2, "--json")
    (run,) = json.loads(python(ROOT / "recipes/fashion_mnist.py", "--data", fashion_folder, *options).splitlines()[-1])
    assert run.keys() == {"original", "NoisyFinetune", "Retrain", "control"}
    assert all(figures["test"] > 55 for figures in run.values())
