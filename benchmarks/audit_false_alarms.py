"""How often the audit refutes a true claim, on simulated mechanisms whose ε is known exactly.

    python -m benchmarks.audit_false_alarms [--audits 10000]

The scores go through the audit's own rules for guessing, choosing a threshold and bounding ε.
"""

import math
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from functools import cache, partial

import numpy as np
from scipy import stats

from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.audit.games import score_coins, score_runs, tuning_runs

ALPHA, DELTA, PAIRS, RUNS = 0.05, 1e-5, 100, 100
GUESSES = PAIRS // 2


def canary_scores(random, coins, lift):
    """Canaries differ in difficulty, which the baseline shows with noise. The included ones score `lift` higher."""
    difficulty = 3 * random.normal(size=(PAIRS, 2))
    scores, baseline = difficulty + random.normal(size=(2, PAIRS, 2))
    scores[np.arange(PAIRS), coins.astype(int)] += lift
    return scores, baseline


def one_run_gaussian(random, epsilon):
    coins = random.random(PAIRS) < 0.5
    lift = mu_for(epsilon, DELTA) / math.sqrt(PAIRS) if epsilon else 0.0
    return score_coins(*canary_scores(random, coins, lift), coins, ALPHA, DELTA).bound


@cache
def worst_counts(epsilon):
    """The law of the right guesses when the most extreme counts are e^ε times likelier than chance makes them.

    Those have a probability just over α, and all others are made rarer by a factor well within e^ε. No (ε, δ)
    mechanism can put more on the counts that refute.
    """
    counts = np.arange(GUESSES + 1)
    chance = stats.binom.pmf(counts, GUESSES, 0.5)
    beyond = 2 * stats.binom.cdf(np.minimum(counts, GUESSES - counts), GUESSES, 0.5)
    boosted = beyond <= 4 * ALPHA * math.exp(-epsilon)
    law = np.where(boosted, math.exp(epsilon) * chance, 0)
    law[~boosted] = chance[~boosted] * (1 - law.sum()) / chance[~boosted].sum()
    assert np.all(np.abs(np.log(law / chance)) <= epsilon + 1e-9)
    law *= 1 - DELTA
    law[-1] += DELTA
    return law


def one_run_worst(random, epsilon):
    coins = random.random(PAIRS) < 0.5
    right = random.permutation(GUESSES) < random.choice(GUESSES + 1, p=worst_counts(epsilon))
    scores = np.zeros((PAIRS, 2))
    scores[:GUESSES, 1] = np.where(coins[:GUESSES] == right, 1, -1)
    return score_coins(scores, np.zeros((PAIRS, 2)), coins, ALPHA, DELTA).bound


def many_runs(draw, random, epsilon, decoy=False):
    """With a decoy, the two sides lie at ε on opposite sides of the reference."""
    size = RUNS + tuning_runs(RUNS)
    sides = draw(random, epsilon, size, 1), draw(random, epsilon, size, -1 if decoy else 0)
    return score_runs(*sides, RUNS, ALPHA, DELTA, decoy).bound


def laplace(random, epsilon, size, side):
    return random.laplace(side * epsilon, size=size)


def randomised_response(random, epsilon, size, side):
    return (random.random(size) < 1 / (1 + math.exp(-epsilon if side else epsilon))).astype(float)


# Each is a function of a generator and the true ε, with the values of ε to try.
MECHANISMS = {
    "One run, Gaussian": (one_run_gaussian, (0, 1)),
    "One run, the worst case": (one_run_worst, (1, 4)),
    "Many runs, Laplace": (partial(many_runs, laplace), (0, 1)),
    "Many runs, randomised response": (partial(many_runs, randomised_response), (0.25, 1)),
    "Many runs against a decoy, Laplace": (partial(many_runs, laplace, decoy=True), (0.25, 1)),
}


def bounds(mechanism, epsilon, audits, seed=0):
    random = np.random.default_rng(seed)
    return np.array([mechanism(random, epsilon) for _ in range(audits)])


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--audits", type=int, default=10_000)
    audits = parser.parse_args().audits
    print("| Game and mechanism | True ε | Refutes the true ε | Refutes a claim of half of it |")
    for name, (mechanism, epsilons) in MECHANISMS.items():
        for epsilon in epsilons:
            found = bounds(mechanism, epsilon, audits)
            half = f"{np.mean(found > epsilon / 2):.1%}" if epsilon else ""
            print(f"| {name} | {epsilon:g} | {np.mean(found > epsilon):.1%} | {half} |", flush=True)


if __name__ == "__main__":
    main()
