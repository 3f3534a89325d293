"""Lower bounds on ε from counts of guesses, and an upper bound on noise. Each fails with probability at most α."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from lightning_unlearn.audit.attacks import Floats
from lightning_unlearn.errors import check_count, check_number


def one_run_bound(guesses: int, correct: int, *, alpha: float = 0.05, delta: float = 0.0) -> float:
    """ε ≥ ln((α − δ) / P[Bin(r, ½) ≥ v]), when v of r guesses at fair coins were right.

    The certificate's reference never saw the rows that the coins picked, so against it every guess is a coin toss.

    Examples:
        >>> round(one_run_bound(100, 75, delta=1e-5), 3)
        12.086
    """
    _check(alpha, delta, "guesses", guesses, correct=correct)
    if alpha <= delta:
        return 0.0
    log_tail = special.logsumexp(stats.binom.logpmf(np.arange(correct, guesses + 1), guesses, 0.5))  # `sf` underflows
    return max(0.0, math.log(alpha - delta) - float(log_tail))


def many_run_bound(
    runs: int,
    false_positives: int,
    false_negatives: int,
    *,
    alpha: float = 0.05,
    delta: float = 0.0,
    decoy: bool = False,
) -> float:
    """ε ≥ ln((1 − δ − FN⁺) / FP⁺) or its mirror, where ⁺ is the Clopper-Pearson upper limit at α/2.

    Args:
        runs: Of the method, and as many again of the other side.
        false_positives: Runs of the other side that were taken for the method's, by a threshold from other runs.
        false_negatives: Runs of the method that were missed.
        decoy: The other side is not the reference, but the method itself forgetting as many other rows. Each side is
            then within (ε, δ) of one reference, so 1 − FN ≤ e^ε (e^ε FP + δ) + δ, which about halves the bound.

    Examples:
        >>> round(many_run_bound(100, 5, 30, delta=1e-5), 3)
        1.671
    """
    _check(alpha, delta, "runs", runs, false_positives=false_positives, false_negatives=false_negatives)
    limits = [
        1.0 if errors == runs else float(stats.beta.isf(alpha / 2, errors + 1, runs - errors))
        for errors in (false_positives, false_negatives)
    ]
    ratio = 1.0
    for alarms, misses in (limits, limits[::-1]):
        hits = max(0.0, 1 - delta - misses)
        ratio = max(ratio, (math.sqrt(delta**2 + 4 * alarms * hits) - delta) / (2 * alarms) if decoy else hits / alarms)
    return math.log(ratio)


def matching_bound(sets: int, guesses: int, correct: int, *, alpha: float, delta: float) -> float:
    """ε ≥ ln(m (p⁻ − δ)), where p⁻ is the Clopper-Pearson lower limit on naming which of m sets a run forgot.

    Whichever set it was, the release is within (ε, δ) of one reference, so a guess is right with p ≤ e^ε/m + δ.

    Examples:
        >>> round(matching_bound(8, 5, 5, alpha=0.005, delta=1e-5), 3)
        1.02
    """
    _check(alpha, delta, "guesses", guesses, correct=correct)
    least = float(special.betaincinv(correct, guesses - correct + 1, alpha)) if correct else 0.0
    return math.log(max(1.0, sets * (least - delta)))


def rank_bound(ranks: Sequence[int], candidates: int, *, alpha: float, delta: float = 0.0) -> float:
    """ε ≥ ln((α − δ) / P[Γ(k) ≥ Σ ln(n/r)]), when k secrets had the ranks r among n candidates each.

    The reference never saw which were planted, so against it each rank is uniform, and ln(n/r) below an exponential.

    Examples:
        >>> round(rank_bound([1, 1, 2, 1], 64, alpha=0.05), 3)
        6.238
    """
    _check(alpha, delta, "candidates", candidates, rank=max(ranks))
    total, terms = float(np.log(candidates / np.array(ranks)).sum()), np.arange(len(ranks))
    log_tail = special.logsumexp(stats.poisson.logpmf(terms, total))  # `gamma.sf` underflows
    return max(0.0, math.log(alpha - delta) - float(log_tail)) if alpha > delta else 0.0


def spread_bound(gaps: Floats, *, alpha: float) -> float:
    """The most Gaussian noise that each of two releases can have had, given the gaps between their d weights.

    With noise of σ, Σ gap² / 2σ² is χ² with d degrees of freedom, and whatever else differs only makes it larger.
    """
    return math.sqrt(float(gaps @ gaps) / (2 * stats.chi2.ppf(alpha, len(gaps))))


def _check(alpha: float, delta: float, name: str, total: int, **counts: int) -> None:
    check_number("alpha", alpha, below=1)
    check_number("delta", delta, allow_zero=True, below=1)
    check_count(name, total, least=0)
    for part, count in counts.items():
        if check_count(part, count, least=0) > total:
            raise ValueError(f"`{part}` must be at most `{name}`, {total}, but got {count}.")
