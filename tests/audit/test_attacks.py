import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional as F

from lightning_unlearn.audit.attacks import as_logits, choose_threshold, likelihood_ratios, margins
from lightning_unlearn.audit.findings import Attack
from lightning_unlearn.audit.games import score_coins, score_runs


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_margins_are_the_log_odds_of_the_loss(random):
    logits, labels = random.normal(size=(20, 4)), random.integers(4, size=20)
    loss = F.cross_entropy(torch.tensor(logits), torch.tensor(labels), reduction="none").numpy()
    assert margins(logits, labels) == pytest.approx(special.logit(np.exp(-loss)))
    assert margins(np.array([[900.0, 0.0], [800.0, 0.0]]), np.array([0, 0])).tolist() == [900, 800]


def test_logits_probabilities_and_a_single_logit_agree(random):
    single, labels = 3 * random.normal(size=20), random.integers(2, size=20)
    both = np.stack([0 * single, single], 1)
    for outputs in (single, single[:, None], special.expit(single), special.softmax(both, axis=1)):
        assert margins(as_logits(outputs), labels) == pytest.approx(margins(both, labels))


def test_outputs_that_are_not_finite_give_finite_scores():
    assert np.isfinite(margins(as_logits(np.array([[np.nan, np.inf, -np.inf]] * 3)), np.arange(3))).all()


def test_likelihood_ratios_see_through_rows_of_uneven_difficulty(random):
    difficulty, member = 10 * random.normal(size=400), np.arange(400) < 200
    half = random.random((4, 400)) < 0.5
    inside = np.concatenate([half, ~half])
    shadows = difficulty + 3 * inside + random.normal(size=inside.shape)
    scores = difficulty + 3 * member + random.normal(size=400)
    assert Attack.of(scores).auc < 0.7
    assert Attack.of(likelihood_ratios(scores, shadows, inside)).auc > 0.9


def test_an_attack_counts_what_lies_above_its_threshold():
    attack = Attack.of(np.concatenate([np.arange(100) + 30.0, np.arange(100.0)]))
    assert attack.found == 0.35  # above 94, as five unseen rows are
    assert attack.auc == pytest.approx(1 - 0.7**2 / 2)
    assert (Attack.of(np.zeros(10)).auc, Attack.of(np.zeros(10)).found) == (0.5, 0)


@pytest.mark.parametrize(("lift", "correct"), [(4, 50), (-4, 0)])
def test_coins_are_caught_whether_canaries_score_higher_or_lower(random, lift, correct):
    coins, baseline = random.random(100) < 0.5, 20 * random.normal(size=(100, 2))
    scores = baseline / 2 + lift * np.eye(2)[coins.astype(int)]
    score = score_coins(scores, baseline, coins, 0.05, 0)
    assert (score.guesses, score.correct) == (50, correct)
    assert score.bound == pytest.approx(np.log(0.025 * 2**50))


def test_the_threshold_lies_in_the_gap():
    assert choose_threshold(np.array([5.0, 6, 9]), np.array([0.0, 1, 3])) == (1, 4)
    assert choose_threshold(np.array([0.0, 1, 3]), np.array([5.0, 6, 9])) == (-1, -4)


def test_the_runs_that_are_counted_do_not_choose_the_threshold():
    tuning, counted = np.ones(5), np.ones(50)
    assert score_runs(np.r_[tuning, counted], -np.r_[tuning, counted], 50, 0.05, 0, False).correct == 100
    assert score_runs(np.r_[-tuning, counted], np.r_[tuning, -counted], 50, 0.05, 0, False).correct == 0
