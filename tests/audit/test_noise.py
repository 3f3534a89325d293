"""The test of the noise, on models too small to learn a canary: nothing else could refute them."""

import json
import math
import secrets
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader

import lightning_unlearn as lu
from benchmarks.audit_subjects import BUDGET, fixed_key, global_noise, no_noise
from lightning_unlearn.audit import Claimed
from lightning_unlearn.audit.bounds import matching_bound, spread_bound
from lightning_unlearn.audit.noise import matching_size
from lightning_unlearn.cli import main
from tests.audit.subjects import head, tiny, wrapped
from tests.support import CLASSES, FEATURES, Net, People, loader


def probe():
    return lu.LinearProbe(nn.Linear(FEATURES, 100), 100, CLASSES)


def words(report):
    return " ".join(str(report).split())


NEWTON = partial(lu.Newton, **BUDGET, weight_decay=0.1)
LANGEVIN = partial(lu.Langevin, **BUDGET)
pytestmark = pytest.mark.filterwarnings("ignore:Training leaves noise", "ignore:The head gets")


@pytest.mark.parametrize(
    ("method", "model", "fault"),
    [
        (NEWTON, probe, partial(no_noise, 0.5)),
        (partial(lu.DescentToDelete, **BUDGET, weight_decay=0.1), probe, fixed_key),
        (partial(LANGEVIN, weight_decay=0.1), probe, no_noise),
        (partial(LANGEVIN, weight_decay=0.1), probe, global_noise),
        (partial(LANGEVIN, radius=1e3), Net, no_noise),  # its secret batches still make the runs differ
    ],
)
def test_less_secret_noise_than_the_certificate_states_is_refuted(method, model, fault):
    with fault():
        report = tiny(method=method(), model=model)
    assert (report.verdict, report.noise.finding) == ("refuted", "too little")
    assert report.noise.spread.stated == report.certificate.parameters["noise_scale"]
    assert "less secret noise than their certificate states" in words(report)


def test_a_single_step_shows_what_many_secret_batches_would_hide(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)
    train = DataLoader(People(range(24)), batch_size=4)
    flags = {"max_epochs": 6, "min_epochs": 6, "val_check_interval": 5, "callbacks": [EarlyStopping("val_loss")]}
    method = LANGEVIN(temperature=0.001, grad_clip=0.01)
    with no_noise():
        report = tiny(
            method=method, model=partial(Net, 8), train=train, val=loader(People(range(50, 54))), trainer=flags
        )
    assert (report.verdict, report.noise.spread.single_step) == ("refuted", True)


def test_the_measured_noise_is_the_stated_one():
    noise = tiny(method=NEWTON(), model=probe, alpha=1e-4).noise
    assert (noise.finding, noise.spread.weights) == ("enough", CLASSES * 101)
    assert noise.spread.measured == pytest.approx(0.05, rel=0.25)


def test_noise_that_rounds_away_or_is_projected_away_is_no_refutation():
    faint = lu.Newton(**BUDGET, weight_decay=1.0, noise_scale=1e-6)
    flags = {"max_epochs": 1, "accelerator": "cpu", "precision": "bf16-true"}
    rounded = tiny(method=faint, model=probe, trainer=flags, alpha=1e-4).noise
    assert rounded.finding == "enough"
    projected = tiny(method=LANGEVIN(weight_decay=0.1, radius=1e-3), model=probe).noise
    assert (projected.finding, projected.spread) == ("secret", None)


def test_without_noise_the_release_shows_which_rows_were_forgotten():
    with no_noise():
        report = tiny(method=lu.NoisyFinetune(epsilon=0.1, delta=1e-5, steps=2), alpha=0.2)
    game = report.games["matching"]
    assert (report.verdict, report.noise.finding, report.noise.distance) == ("refuted", "missing", 0)
    assert game.attack.correct == game.attack.guesses
    assert report.lower_bound == game.attack.bound > report.epsilon
    assert sum(game.alpha for game in report.games.values()) < report.alpha
    assert f"which of {game.sets} sets" in words(report)


def test_a_procedure_must_keep_its_noise_from_the_global_seeds():
    def noised(model, retain, forget, *, secret):
        generator = torch.Generator().manual_seed(secrets.randbits(32)) if secret else None
        for parameter in model.parameters():
            parameter.data += 100 * torch.randn(parameter.shape, generator=generator)

    seeded, secret = (
        tiny(method=Claimed(partial(noised, secret=secret), 0.1, 1e-5), alpha=0.2) for secret in (False, True)
    )
    assert seeded.games["matching"].refutes
    assert "To whoever knows the seeds" in words(seeded)
    assert (secret.noise.finding, list(secret.games)) == ("secret", ["one_run"])


def test_a_procedure_that_starts_over_needs_no_noise():
    noise = tiny(method=Claimed(lambda *_: wrapped(), **BUDGET)).noise
    assert (noise.finding, noise.in_doubt, noise.refutes) == ("not needed", False, False)


def test_an_exact_method_is_not_asked_for_noise():
    report = tiny()
    assert report.noise is None
    assert "noise" not in str(report)


def test_a_fixed_seed_never_passes_even_where_nothing_can_refute_it():
    class Seeded(lu.CertifiedRemoval):
        def check_fit(self, run):
            self.noise_seed = 0
            super().check_fit(run)

    report = head(method=Seeded(epsilon=8, delta=1e-5, weight_decay=0.003, noise_scale=0.015))
    assert report.games["one_run"].has_power
    assert (report.verdict, report.noise.finding, list(report.games)) == ("inconclusive", "missing", ["one_run"])
    assert "shows no secret noise" in words(report)


def test_a_training_that_does_not_repeat_leaves_the_noise_untested():
    def unseeded():
        torch.seed()
        return Net()

    with no_noise():
        report = tiny(method=lu.NoisyFinetune(**BUDGET, steps=2), model=unseeded, trainer={"max_epochs": 1})
    assert (report.verdict, report.noise.finding) == ("inconclusive", "untested")
    assert "deterministic=True" in words(report)


def test_the_command_shows_the_noise_in_json_and_on_the_page(capsys):
    with no_noise():
        status = main(["audit", "DescentToDelete", "--json", "--shadows", "0", "--seed", "0", "--html", "r.html"])
    found = json.loads(capsys.readouterr().out)
    assert (status, found["verdict"], found["noise"]["finding"]) == (1, "refuted", "too little")
    assert found["noise"]["spread"]["at_most"] < 1e-5
    assert "states noise of at least 0.05 in each trained weight" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("epsilon", [0, 1, 2])
def test_the_matching_bound_is_valid_and_its_game_is_just_long_enough(epsilon):
    """The worst mechanism names its own set with probability e^ε/m + δ."""
    sets, guesses = matching_size(epsilon, 1e-3, 0.01, 1000)
    worst = math.exp(epsilon) / sets + 1e-3
    assert worst**guesses <= 0.01 < worst ** (guesses - 1)
    refuting = [matching_bound(sets, 30, correct, alpha=0.01, delta=1e-3) > epsilon for correct in range(31)]
    assert 0 < stats.binom.pmf(range(31), 30, worst) @ refuting <= 0.01


@pytest.mark.parametrize("weights", [3, 300])
def test_the_spread_bound_fails_as_often_as_it_says_and_less_if_the_means_differ(weights):
    gaps = np.diff(np.random.default_rng(0).normal(0, 0.05, (2000, weights, 2)))[..., 0]
    failures = [np.mean([spread_bound(one + shift, alpha=0.1) < 0.05 for one in gaps]) for shift in (0, 0.03)]
    assert failures[0] == pytest.approx(0.1, abs=0.02)
    assert failures[1] < failures[0]
