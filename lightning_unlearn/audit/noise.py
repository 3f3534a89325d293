"""The test of a claim's noise. With the rows and every seed held, only secret noise can make two releases differ.

Seeds count as public, since scripts fix them. The bounds hold for any start, anchor and order of batches, so they
hold for the ones that a seed gives.
"""

import math
from dataclasses import replace

import numpy as np

from lightning_unlearn.audit.attacks import Flags
from lightning_unlearn.audit.bounds import matching_bound, spread_bound
from lightning_unlearn.audit.findings import Game, Noise, NoiseFinding, Score, Spread
from lightning_unlearn.audit.games import OneRun
from lightning_unlearn.audit.subject import Seeds, Subject, Trace
from lightning_unlearn.audit.weights import Weights
from lightning_unlearn.engine.method import Method

MOST_MATCHING_RUNS = 40
_SPREAD_SHARE = 0.01  # of α. Every honest head runs this risk in full, and a smaller one costs next to no power.
_FAR_CLOSER = 0.1
_NOISE_COMES_LAST = ("tolerance", "newton_step", "descent_steps")
_ONE_STEP = {  # as a whole epoch, so that callbacks find the metrics that they monitor
    **{"max_epochs": 1, "limit_train_batches": 1, "accumulate_grad_batches": 1, "check_val_every_n_epoch": 1},
    **{"max_steps": -1, "min_epochs": None, "min_steps": None, "val_check_interval": None},
}


def rests_on_noise(trace: Trace) -> bool:
    """Exact unlearning needs none. A noisy method that went back to its start claims ε = 0, but states its noise."""
    if trace.certificate is not None:
        return trace.certificate.kind in ("certified", "conditional")
    epsilon, delta = trace.claim
    return epsilon is not None and bool(epsilon or delta)


def check_noise(one_run: OneRun, alpha: float) -> Noise:
    """Repeat the one-run game's run, and compare the two releases."""
    subject, first = one_run.subject, one_run.trace
    second = _run(subject, one_run.coins, first.seeds)
    distance = first.after.distance(second.after)
    if spread := _spread(first, second, _SPREAD_SHARE * alpha / 2):
        if not spread.too_little and first.parameters["bound"] == "sampled_gaussian":
            # Over many steps, secret batches alone can drive two runs as far apart as the last step's noise would.
            brief = replace(subject, flags={**subject.flags, **_ONE_STEP})
            one, two = (_run(brief, one_run.coins, first.seeds) for _ in range(2))
            if single := _spread(one, two, spread.alpha):
                spread = replace(single, single_step=True)
        return Noise("too little" if spread.too_little else "enough", distance, spread=spread)

    # What follows the noise may shrink it, so the yardstick is what other forgotten rows do to the release.
    other = _run(subject, ~one_run.coins, first.seeds)
    yardstick = first.after.distance(other.after)
    plain_fit = isinstance(subject.method, Method) and not subject.method.prepared  # the control: it must repeat
    finding: NoiseFinding = "secret"
    if distance <= _FAR_CLOSER * yardstick:
        finding = "missing" if yardstick or first.certificate else "not needed"
    elif plain_fit and first.before.distance(second.before) > _FAR_CLOSER * first.before.distance(other.before):
        finding = "untested"
    return Noise(finding, distance, other_distance=yardstick)


def play_matching(one_run: OneRun, random: np.random.Generator, alpha: float) -> Game | None:
    """Forget each of several sets of canaries, then secret ones of those again, and name them by the nearest release.

    That two runs agree and a third differs can be luck. This turns it into a bound on ε, unless that takes too long.
    """
    subject, pairs, alpha = one_run.subject, len(one_run.coins), (1 - _SPREAD_SHARE) * alpha
    epsilon, delta = one_run.trace.claim
    if not (size := matching_size(epsilon or 0.0, delta, alpha, 2**pairs)):
        return None
    sets, guesses = size
    choices = random.random((sets, pairs)) < 0.5
    bits = np.arange((sets - 1).bit_length())
    choices[:, bits] = np.arange(sets)[:, None] >> bits & 1  # so that no two sets are the same

    def run(choice: int) -> Trace:
        # The bound of private steps needs their dropout masks secret, so those of the fit are not held here.
        return _run(subject, choices[choice], replace(one_run.trace.seeds, secret=int(random.integers(2**63))))

    known = [run(choice) for choice in range(sets)]
    secrets = random.integers(sets, size=guesses).tolist()
    asked = [run(choice) for choice in secrets]
    epsilon = max(trace.claim[0] or 0.0 for trace in known + asked)
    delta = max(trace.claim[1] for trace in known + asked)

    def score(candidates: list[Weights], releases: list[Weights]) -> Score:
        named = [np.argmin([release.distance(candidate) for candidate in candidates]) for release in releases]
        correct = int(np.sum(np.equal(named, secrets)))
        return Score(guesses, correct, matching_bound(sets, guesses, correct, alpha=alpha, delta=delta))

    attack = score([trace.after for trace in known], [trace.after for trace in asked])
    control = score([trace.before for trace in known], [trace.before for trace in asked])
    return Game(epsilon, delta, alpha, attack, control, sets=sets)


def matching_size(epsilon: float, delta: float, alpha: float, most_sets: int) -> tuple[int, int] | None:
    """The fewest runs, as sets and guesses, with which a perfect attack refutes ε."""
    for runs in range(3, MOST_MATCHING_RUNS + 1):
        for sets in range(2, min(runs - 1, most_sets) + 1):
            if matching_bound(sets, runs - sets, runs - sets, alpha=alpha, delta=delta) > epsilon:
                return sets, runs - sets
    return None


def _run(subject: Subject, coins: Flags, seeds: Seeds) -> Trace:
    with subject.trial(subject.split.chosen(coins), seeds=seeds) as trial:
        trial.fit()
        return trial.unlearn()


def _spread(first: Trace, second: Trace, alpha: float) -> Spread | None:
    """The noise in the two releases, where their certificates say that the last thing done was to add some."""
    stated = min(_stated(first), _stated(second))
    if not stated:
        return None
    one, two = first.after, second.after
    gaps, noised = np.abs(one.values - two.values), one.trained
    if not one.is_head and gaps[noised].any():  # a network may hold constants, such as a padding row
        noised = noised & (gaps > 0)
    if not noised.any():
        return None
    at_most = spread_bound((gaps + one.rounding + two.rounding)[noised], alpha=alpha)
    return Spread(stated, math.sqrt(np.mean(gaps[noised] ** 2) / 2), at_most, int(noised.sum()), alpha)


def _stated(trace: Trace) -> float:
    """The standard deviation of that noise, or 0. In a Langevin chain it is the last step's."""
    parameters = trace.parameters
    if parameters.get("bound") not in _NOISE_COMES_LAST and "temperature" not in parameters:
        return 0.0
    if parameters.get("radius") and trace.after.norm > 0.99 * parameters["radius"]:  # a projection may have shrunk it
        return 0.0
    return float(parameters.get("noise_scale", 0.0))
