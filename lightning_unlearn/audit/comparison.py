"""The original, unlearned and retrained models side by side. These are estimates, not bounds."""

import numpy as np

from lightning_unlearn.audit.attacks import Flags, Floats, likelihood_ratios
from lightning_unlearn.audit.findings import Attack, Comparison, Measured
from lightning_unlearn.audit.rows import Places
from lightning_unlearn.audit.subject import Subject, Trial
from lightning_unlearn.records.certificate import Certificate

_MOST_RETAINED = 10_000  # accuracy on the retained rows is measured on a sample


def compare(subject: Subject, shadows: int, random: np.random.Generator) -> tuple[Comparison, Certificate | None, Floats]:
    """The comparison, its request's certificate, and the canaries' margins under a model that saw none of them."""
    split = subject.split
    targets = np.concatenate([split.forgotten, split.held_out])
    groups = random.permutation(split.retained)[:_MOST_RETAINED], split.forgotten, split.test
    scores, figures = {}, {}

    def measure(name: str, trial: Trial) -> None:
        scores[name] = trial.margins(targets)
        figures[name] = (*map(trial.accuracy, groups), trial.seconds[-1])

    # The process's first fit pays for imports and caches, which would flatter the request beside it.
    with subject.trial(split.forgotten[:0]) as trial:
        trial.fit()
        measure("retrained", trial)
        baseline = trial.margins(split.pairs)
    with subject.trial(split.forgotten) as trial:
        trial.fit()
        measure("original", trial)
        trial.unlearn()
        measure("unlearned", trial)

    inside, before, after = _shadows(subject, targets, shadows, random)
    models = {}
    for name in ("original", "unlearned", "retrained"):
        attacks = {"loss": Attack.of(scores[name])}
        if shadows:  # the attacker knows the method, so shadows of an unlearned model are unlearned too
            ratios = likelihood_ratios(scores[name], before if name == "original" else after, inside)
            attacks["likelihood_ratio"] = Attack.of(ratios)
        retained, forgotten, test, seconds = figures[name]
        models[name] = Measured(retained, forgotten, test, seconds, attacks)
    differencing = Attack.of(scores["original"] - scores["unlearned"])
    return Comparison(models, differencing), trial.certificate, baseline


def _shadows(subject: Subject, targets: Places, count: int, random: np.random.Generator) -> tuple[Flags, Floats, Floats]:
    """Each shadow trains on half of the targets and forgets them. They come in twins, which take opposite halves."""
    halves = [random.permutation(len(targets)) < len(targets) // 2 for _ in range(count // 2)]
    inside = np.array([side for half in halves for side in (half, ~half)])
    before, after = [], []
    for side in inside:
        with subject.trial(targets[side]) as trial:
            trial.fit()
            before.append(trial.margins(targets))
            trial.unlearn()
            after.append(trial.margins(targets))
    return inside, np.array(before), np.array(after)
