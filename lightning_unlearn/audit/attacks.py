"""From a model's outputs to guesses about which rows it saw. A higher score always says "member"."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def as_logits(outputs: Floats) -> Floats:
    """One logit for each class, from logits, a single logit, or the probabilities that an ensemble gives."""
    outputs = np.clip(np.nan_to_num(outputs.reshape(len(outputs), -1)), -1e30, 1e30)
    bounded = outputs.min() >= 0 and outputs.max() <= 1
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs if bounded else np.zeros_like(outputs), outputs])
    if bounded and np.allclose(outputs.sum(1), 1, atol=0.02):
        return np.log(np.maximum(outputs, 1e-30))
    return outputs


def margins(logits: Floats, labels: NDArray[Any]) -> Floats:
    """ln(p / (1 − p)) of each row's label. It ranks rows as the loss does, and does not round off near p = 1."""
    own = np.eye(logits.shape[1], dtype=bool)[labels]
    return np.asarray(logits[own] - special.logsumexp(np.where(own, -np.inf, logits), axis=1))


def likelihood_ratios(scores: Floats, shadows: Floats, inside: Flags) -> Floats:
    """How much likelier each row's score is among the shadow models that saw it (Carlini et al., 2022), as a logarithm.

    `shadows` and `inside` have a line for each shadow model. Each row has its own two means. The variance is shared,
    since a few shadows cannot estimate one for each row.
    """
    seen, unseen = (np.average(shadows, axis=0, weights=side) for side in (inside, ~inside))
    variance = float(np.mean((shadows - np.where(inside, seen, unseen)) ** 2))
    return np.asarray(((scores - unseen) ** 2 - (scores - seen) ** 2) / (2 * max(variance, 1e-12)))


def guess_coins(scores: Floats, baseline: Floats, guesses: int) -> tuple[NDArray[np.intp], Flags]:
    """The pairs that are clearest, and for each whether its second canary was the one included.

    Both arguments have a line for each pair. `baseline` is from a model that saw no canary: what it explains of the
    scores is a canary's own difficulty. Nothing here may depend on the coins but through `scores`.
    """
    lead, expected = np.diff(scores)[:, 0], np.diff(baseline)[:, 0]
    lead = lead - expected * (lead @ expected) / max(float(expected @ expected), 1e-12)
    clearest = np.argsort(-np.abs(lead), kind="stable")[:guesses]
    return clearest, lead[clearest] > 0


def choose_threshold(positives: Floats, negatives: Floats) -> tuple[float, float]:
    """The sign and threshold with which `sign * score > threshold` errs least, in the middle of the widest gap."""
    sign = 1.0 if positives.mean() >= negatives.mean() else -1.0
    positives, negatives = sign * positives, sign * negatives
    values = np.sort(np.concatenate([positives, negatives]))
    middles = (values[:-1] + values[1:]) / 2
    errors = (positives[:, None] <= middles).sum(0) + (negatives[:, None] > middles).sum(0)
    return sign, float(middles[np.lexsort((-np.diff(values), errors))[0]])
