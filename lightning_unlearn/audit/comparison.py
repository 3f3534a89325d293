"""The original, unlearned and retrained models side by side. These are estimates, not bounds."""

import numpy as np

from lightning_unlearn.audit.attacks import Flags, Floats, likelihood_ratios
from lightning_unlearn.audit.findings import Attack, Comparison, Measured
from lightning_unlearn.audit.subject import Subject, Trial
from lightning_unlearn.records.certificate import Certificate

_MOST_RETAINED = 10_000  # accuracy on the retained rows is measured on a sample


def compare(
    subject: Subject, shadows: int, random: np.random.Generator
) -> tuple[Comparison, Certificate | None, Floats]:
    """The comparison, its request's certificate, and the canaries' mean margins under its models, which saw none."""
    split = subject.split
    targets = np.concatenate([split.forgotten, split.held_out])
    groups = random.permutation(split.retained)[:_MOST_RETAINED], split.forgotten, split.test
    scores, kept, accuracies, seconds = {}, {}, {}, {}

    def measure(name: str, trial: Trial) -> None:
        scores[name], kept[name] = np.split(trial.margins(np.concatenate([targets, split.kept])), [len(targets)])
        seconds[name] = trial.seconds[-1]
        accuracies[name] = [trial.accuracy(rows) for rows in groups]

    with subject.trial(split.forgotten) as trial:
        trial.fit()
        measure("original", trial)
        trial.unlearn()
        measure("unlearned", trial)
        certificate, baselines = trial.certificate, [trial.margins(split.pairs)]
    with subject.trial(split.forgotten[:0]) as trial:
        trial.fit()
        measure("retrained", trial)
        baselines.append(trial.margins(split.pairs))

    # Each shadow trains on half of the targets and forgets them: the attacker knows the method.
    inside, before, after = _halves(len(targets), shadows, random), [], []
    for side in inside:
        with subject.trial(targets[side]) as trial:
            trial.fit()
            before.append(trial.margins(targets))
            trial.unlearn()
            after.append(trial.margins(targets))

    def attacks(own: Floats, of_shadows: Floats) -> dict[str, Attack]:
        found = {"loss": Attack.of(own)}
        if shadows:
            found["likelihood_ratio"] = Attack.of(likelihood_ratios(own, of_shadows, inside))
        return found

    models = {}
    for name, (retained, forgotten, test) in accuracies.items():
        found = attacks(scores[name], np.array(before if name == "original" else after))
        models[name] = Measured(retained, forgotten, test, seconds[name], found)
    fall = scores["original"] - scores["unlearned"]
    withdrawal = Attack.of(np.concatenate([fall[: len(split.kept)], kept["original"] - kept["unlearned"]]))
    comparison = Comparison(models, attacks(fall, np.subtract(before, after)), withdrawal.auc)
    return comparison, certificate, np.mean(baselines, axis=0)


def _halves(rows: int, shadows: int, random: np.random.Generator) -> Flags:
    """Shadows come in twins that take opposite halves, so that every row is seen by half of them."""
    halves = [random.permutation(rows) < rows // 2 for _ in range(shadows // 2)]
    return np.array([side for half in halves for side in (half, ~half)])
