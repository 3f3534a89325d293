"""The two games that give lower bounds on ε. Each is played against a control with no unlearning as well."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from lightning_unlearn.audit.attacks import Flags, Floats, choose_threshold, guess_coins
from lightning_unlearn.audit.bounds import many_run_bound, one_run_bound
from lightning_unlearn.audit.findings import Game, Score
from lightning_unlearn.audit.subject import Subject, Trial
from lightning_unlearn.engine.method import Method

Reference = Literal["decoy", "fit"] | Callable[[LightningModule, DataLoader[Any]], object]
_NARROW = math.log(100)  # a bound that is less than this above the claim would not stand at α/100


def score_coins(scores: Floats, baseline: Floats, coins: Flags, alpha: float, delta: float) -> Score:
    """Guess the clearer half of the coins, or up to 20 where there are few.

    A method that pushes forgotten rows away gives them away too, by making the guesses wrong. So the rule and its
    opposite each get half of α.
    """
    guesses = max(len(coins) // 2, min(len(coins), 20))
    pairs, seconds = guess_coins(scores, baseline, guesses)
    correct = int(np.sum(seconds == coins[pairs]))
    bound = one_run_bound(guesses, max(correct, guesses - correct), alpha=alpha / 2, delta=delta)
    return Score(guesses, correct, bound)


class OneRun:
    """A coin picks one canary of each pair. Train, forget those, and guess the coins from the released model."""

    def __init__(self, subject: Subject, random: np.random.Generator) -> None:
        self.subject, self.pairs, self.random = subject, subject.split.pairs, random
        self.coins = random.random(len(self.pairs)) < 0.5
        self.included = subject.split.chosen(self.coins)
        with subject.trial(self.included) as trial:
            trial.fit()
            self.before = trial.margins(self.pairs)
            self.trace = trial.unlearn()
            self.after = trial.margins(self.pairs)

    def judge(self, baseline: Floats, alpha: float) -> Game:
        """Guess, given the canaries' margins under models that saw none of them."""
        method, (epsilon, delta) = self.subject.method, self.trace.claim

        def score(margins: Floats) -> Score:
            return score_coins(margins, baseline, self.coins, alpha, delta)

        control, plain = score(self.before), False
        if control.bound <= (epsilon or 0) and isinstance(method, Method) and method.prepared:
            # Training that is private by itself leaves nothing to catch, so the attack must prove itself without it.
            with self.subject.trial(self.included, plain=True) as trial:
                trial.fit()
                control, plain = score(trial.margins(self.pairs)), True
        attack, other_try = score(self.after), None
        if epsilon is not None and epsilon < attack.bound < epsilon + _NARROW:
            # Chance gives a narrow win in a few audits of a hundred, and hardly ever twice.
            again = OneRun(self.subject, self.random)
            second = score_coins(again.after, baseline, again.coins, alpha, delta)
            attack, other_try = sorted((attack, second), key=lambda found: found.bound)
        return Game(epsilon, delta, alpha, attack, control, plain, score(self.before - self.after), other_try)


def tuning_runs(runs: int) -> int:
    """How many more runs of each side choose the threshold."""
    return max(3, runs // 4) if runs else 0


def score_runs(positives: Floats, negatives: Floats, runs: int, alpha: float, delta: float, decoy: bool) -> Score:
    """Tell the last `runs` of each side apart, by a threshold from the runs before them."""
    sign, threshold = choose_threshold(positives[:-runs], negatives[:-runs])
    alarms = int(np.sum(sign * negatives[-runs:] > threshold))
    misses = int(np.sum(sign * positives[-runs:] <= threshold))
    bound = many_run_bound(runs, alarms, misses, alpha=alpha, delta=delta, decoy=decoy)
    return Score(2 * runs, 2 * runs - alarms - misses, bound, alarms, misses)


def many_runs(subject: Subject, runs: int, reference: Reference, alpha: float) -> Game:
    """Runs that forget the first canary of every pair, against runs that never saw those."""
    split = subject.split
    claims = []

    def lead(trial: Trial) -> float:
        return -float(np.diff(trial.margins(split.pairs)).mean())

    def forgetting(side: int) -> tuple[float, float]:
        with subject.trial(split.pairs[:, side]) as trial:
            trial.fit()
            before = lead(trial)
            claims.append(trial.unlearn().claim)
            return before, lead(trial)

    def other() -> tuple[float, float]:
        if reference == "decoy":
            return forgetting(1)
        with subject.trial(split.pairs[:0, 0]) as trial:
            if callable(reference):
                reference(trial.model, split.loader(split.retained, training=True))
            else:
                trial.fit()
            return (lead(trial),) * 2

    results = np.array([(forgetting(0), other()) for _ in range(tuning_runs(runs) + runs)])  # by run, side and time
    epsilons, deltas = zip(*claims, strict=True)
    epsilon, delta = None if None in epsilons else max(epsilons), max(deltas)
    control, attack = (
        score_runs(results[:, 0, time], results[:, 1, time], runs, alpha, delta, reference == "decoy")
        for time in (0, 1)
    )
    return Game(epsilon, delta, alpha, attack, control)
