"""The Ferrari recipes, cut down. Their targets hold on a few thousand rows too, but for the cost."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from recipes import ferrari_backdoor, ferrari_colour, ferrari_table
from tests.support import ROOT, python

pytestmark = pytest.mark.slow


def figures_of(recipe, *options):
    (run,) = recipe.main([*map(str, options), "--seeds", "1", "--picture", "saliency.png"])
    assert Path("saliency.png").read_bytes().startswith(b"\x89PNG")
    untimed = {"seconds": 0, "share of retraining": 0}
    assert run["control"] | untimed == run["original"] | untimed
    return run["original"], run["Ferrari"], run["retrained"]


def test_the_backdoor_goes(fashion_folder):
    before, after, retrained = figures_of(ferrari_backdoor, "--data", fashion_folder, "--rows", 4000)
    assert before["attack success"] > 95 and after["attack success"] < 5 and retrained["attack success"] < 15
    assert after["accuracy"] > before["accuracy"] - 3


def test_the_colour_gap_halves(fashion_folder):
    before, after, retrained = figures_of(ferrari_colour, "--data", fashion_folder, "--rows", 3000)
    assert abs(after["gap"]) < before["gap"] / 2 and after["unbiased"] > before["unbiased"] and retrained["gap"] == 0


def test_the_column_goes():
    before, after, retrained = figures_of(ferrari_table)
    assert after["sensitivity"] < before["sensitivity"] / 10 and after["flip"] < before["flip"] / 10
    assert after["R2"] > retrained["R2"] - 0.03


def test_one_flower_client_removes_the_backdoor_for_all(fashion_folder, monkeypatch, tmp_path):
    if find_spec("flwr") is None:  # it is not imported here, where its telemetry is on
        pytest.skip("needs the `flower` extra")
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower"))
    options = ("--data", fashion_folder, "--rows", 4000, "--clients", 2, "--rounds", 2, "--json")
    result = json.loads(python(ROOT / "recipes/ferrari_flower.py", *options).splitlines()[-1])
    before, after = result["figures"]["round 2"], result["figures"]["Ferrari"]
    assert before["attack success"] > 50 and after["attack success"] < 10
    assert after["accuracy"] > before["accuracy"] - 5 and result["record"]["kind"] == "empirical"
