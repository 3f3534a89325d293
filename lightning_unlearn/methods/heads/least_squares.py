"""The normal equations of `Ridge`, from its sums alone: with weights on the classes, and with standardised columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lightning_unlearn.mechanisms.fixed_point import DIGIT_SCALES, UNIT
from lightning_unlearn.methods.heads import summaries
from lightning_unlearn.methods.heads.cholesky import Array, Symmetric, panels_of
from lightning_unlearn.methods.heads.summaries import Sums

ClassWeight = Literal["balanced"] | Mapping[int, float] | None

_OWN_CLASSES, _OWN_BYTES = 100, 2**28  # up to which each class keeps an XᵀX of its own
_CONSTANT = 1e-13  # of its mean square; a smaller variance is below float32's resolution


@dataclass(frozen=True)
class System:
    """The least `energies[k] − 2 w·right[:, k] + wᵀ(gram + λ diag(penalty))w` over w, for each output k.

    Attributes:
        right: Where each row has one of several labels, the outputs' mean comes last, and is taken off the others. No
            prediction depends on it, so its error must not count.
        energies: Each output's summed squared target. For such labels, their mean.
        mass: The rows' summed weights.
        means: What was taken off the columns, if they are raw features.
    """

    gram: Symmetric
    penalty: Array
    right: Array
    energies: Array
    rows: int
    mass: float
    means: Array | None = None

    def matrix(self, weight_decay: float) -> Symmetric:
        """The left side at that λ."""
        return replace(self.gram, diagonal=self.gram.diagonal + weight_decay * self.penalty)

    def weights(self, columns: Array) -> Array:
        """A head's weights, from the solutions for `right`."""
        outputs = len(self.energies)
        return (columns[:, :outputs] + columns[:, outputs:].sum(axis=1, keepdims=True)).T  # type: ignore[no-any-return]

    @property
    def unknowns(self) -> int:
        """The weights of one output that are not held at zero."""
        return int(np.count_nonzero(self.penalty)) + 1

    @property
    def variations(self) -> Array:
        """Each output's summed squared error under the bias alone."""
        bias = self.gram.panels[-1][-1, -1] * self.gram.scale + self.gram.diagonal[-1]
        return self.energies - self.right[-1, : len(self.energies)] ** 2 / bias  # type: ignore[no-any-return]


def own_scatter(width: int, classes: int) -> bool:
    """Whether weighted classes each keep their own XᵀX. Otherwise they share one, and keep only their means."""
    return classes <= _OWN_CLASSES and 4 * classes * width**2 <= _OWN_BYTES


def system_of(sums: Sums, outputs: int, class_weight: ClassWeight, standardize: bool, raw: bool) -> System:
    """The system for rows of norm 1, or with `raw` for rows of digits."""
    rows, own = int(sums["rows"]), "gram.0" not in sums
    grams = [_panels(sums, f"gram-{label}") for label in range(len(sums["classes"]))] if own else [_panels(sums)]
    plain = [sum(parts[1:], parts[0]) for parts in zip(*grams, strict=True)]
    panels, mass = plain, float(rows)
    if "energy" in sums:
        right, energies = summaries.target_matrix(sums).numpy() * UNIT, summaries.target_energies(sums).numpy()
    else:
        if "flags" in sums:
            hits, total = sums["flags"].numpy(), sums["total"].numpy()
        else:
            hits = sums["classes"].numpy()
            if class_weight is not None:
                counts = sums["counts"].numpy()
                weights = _weights(class_weight, counts)
                panels = _weighted(grams, weights) if own else _pooled(plain, hits, counts, weights)
                hits, mass = weights[:, None] * hits, float((weights * counts).sum())
            total = hits.sum(axis=0)
        right, energies = 2 * hits[-outputs:] - total, np.full(outputs, mass)  # its own rows, less all the others
        if "classes" in sums and outputs > 1:
            mean = right.mean(axis=0)
            right, energies = np.vstack([right - mean, mean]), energies * 4 * (outputs - 1) / outputs**2
    if raw:
        return _centred(plain, panels, right, energies, rows, mass)
    width = right.shape[1]
    penalty, least = np.ones(width), np.zeros(width)
    if standardize:  # a penalty in proportion to a column's variance is the same as scaling it
        penalty = (scatters(plain).clip(min=0) / rows + 1) / UNIT**2  # one step, so that rounding is not blown up
    penalty[-1], least[-1] = 0, 1 / UNIT**2  # the bias entries of very long rows round to zero
    return System(Symmetric(panels, 1 / UNIT**2, least), penalty, right.T / UNIT, energies, rows, mass)


def scatters(panels: list[Array]) -> Array:
    """Each column's sum of squares, less what the last column, the bias, explains of it."""
    squares = np.concatenate([panel.diagonal() for panel in panels], dtype=np.float64)
    with_bias = np.concatenate([panel[:, -1] for panel in panels], dtype=np.float64)
    return squares - with_bias**2 / max(squares[-1], 1)


def _panels(sums: Sums, name: str = "gram") -> list[Array]:
    return [panel.numpy() for panel in summaries.gram_panels(sums, name)]


def _weights(class_weight: ClassWeight, counts: Array) -> Array:
    if isinstance(class_weight, Mapping):
        return np.array([class_weight.get(label, 1.0) for label in range(len(counts))])
    return counts.sum() / (np.count_nonzero(counts) * counts.clip(min=1))  # type: ignore[no-any-return]


def _weighted(grams: list[list[Array]], weights: Array) -> list[Array]:
    """Σ w_c X_cᵀX_c."""
    panels = [np.zeros(panel.shape) for panel in grams[0]]
    for weight, gram in zip(weights, grams, strict=True):
        for total, panel in zip(panels, gram, strict=True):
            total += weight * panel
    return panels


def _pooled(gram: list[Array], classes: Array, counts: Array, weights: Array) -> list[Array]:
    """The same, had each class's rows the scatter around their mean that all rows have around theirs."""
    mean, totals = (weights * counts).sum() / counts.sum(), classes.astype(np.float64)
    shares = totals * ((weights - mean) / counts.clip(min=1))[:, None]
    return [
        mean * panel + shares[:, -panel.shape[1] :][:, : len(panel)].T @ totals[:, -panel.shape[1] :] for panel in gram
    ]


def _centred(
    plain: list[Array], weighted: list[Array], right: Array, energies: Array, rows: int, mass: float
) -> System:
    """From sums over digits to those over the features less their means, with the variances as the penalty."""
    moments = _folded(plain) / rows
    means, squares = moments[-1].copy(), moments.diagonal()
    variances = squares - means**2
    varies = variances > _CONSTANT * squares
    means = np.where(varies, means, 0).astype(np.float32).astype(np.float64)  # as the head will hold them
    kept = np.append(varies[:-1], True)

    def centre(matrix: Array) -> Array:
        return (matrix - np.outer(means, matrix[-1])) * kept[:, None]  # type: ignore[no-any-return]

    gram = Symmetric(panels_of(centre(centre(_folded(weighted)).T)), 1.0, 1.0 * ~kept)
    return System(gram, np.where(varies, variances, 0), centre(_fold(right.T)), energies, rows, mass, means)


def _folded(panels: list[Array]) -> Array:
    width = panels[0].shape[1]
    matrix = np.empty((width, width))
    for panel in panels:
        start = width - panel.shape[1]
        matrix[start : start + len(panel), start:], matrix[start:, start : start + len(panel)] = panel, panel.T
    return _fold(_fold(matrix).T)


def _fold(matrix: Array) -> Array:
    """Add up the rows of each feature's digits. The last row is the bias's."""
    parts = np.split(matrix[:-1], len(DIGIT_SCALES))
    return np.vstack([sum(scale * part for scale, part in zip(DIGIT_SCALES, parts, strict=True)), matrix[-1]])
