"""How well a ridge head would do on new rows, from its sums alone: generalised cross-validation (Golub et al., 1979).

With M the inverse of the system at λ, the system at λ + δ has the inverse M (I + δM)⁻¹. So a few Lanczos steps on one
factor give the error and the degrees of freedom at every λ nearby, by Gauss quadrature.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import islice

import numpy as np

from lightning_unlearn.methods.heads import cholesky
from lightning_unlearn.methods.heads.cholesky import Array, Solution
from lightning_unlearn.methods.heads.least_squares import System, scatters

_RATIOS = 2.0 ** np.arange(-3, 4)  # of the values of λ that one factor speaks for
# The shares by which the estimated error may exceed the least. Accuracy is best at a far smaller λ than the squared
# error is, unless the rows are few: by a point and a factor of 16, on text with 26 classes.
_REAL_SLACK, _LABEL_SLACK = 0.002, 0.065
_MIXTURES = 16
_LEAST_STEPS, _MOST_STEPS, _ROUNDS = 2, 6, 8


def chosen(system: System, labels: bool, pool: Executor) -> tuple[float, Solution]:
    """A small λ whose estimated error is near the least, and the solution there."""
    spread = scatters(list(system.gram.panels)) * system.gram.scale / np.where(system.penalty, system.penalty, np.inf)
    # With fewer rows than weights the error is flat at a small λ, and would not show the way up.
    crowding = system.unknowns / system.rows
    share = max(crowding / 8, 1 / 64) if labels and crowding < 1 else 1 / 4
    weight_decay = float(f"{max(share * spread.sum() / system.rows, 1e-9):.2g}")
    solution = cholesky.solve(system.matrix(weight_decay), system.right, pool)
    slack, here = 1 + (_LABEL_SLACK if labels else _REAL_SLACK), len(_RATIOS) // 2
    for _ in range(_ROUNDS):
        for errors in islice(_errors(system, weight_decay, solution), _LEAST_STEPS - 1, _MOST_STEPS):
            good = np.flatnonzero(np.isfinite(errors) & (errors <= slack * errors.min()))
            if here in good:
                return weight_decay, solution
        weight_decay *= float(_RATIOS[good[np.abs(good - here).argmin()] if len(good) else -1])
        del solution  # its factor is as large as the next
        solution = cholesky.solve(system.matrix(weight_decay), system.right, pool)
    return weight_decay, solution


def expected_errors(system: System, weight_decay: float, solution: Solution) -> Array:
    """Each output's summed squared error on as many new rows."""
    freedom: float = system.unknowns
    if system.rows < 8 * freedom:  # with more rows, the difference is not worth a solve
        nodes, masses = next(_quadrature(system, solution, _probes(system)))
        freedom = system.unknowns - weight_decay * (nodes * masses).sum(axis=1).mean()
    taken = solution.energies + weight_decay * system.penalty @ solution.columns**2
    residuals = system.energies - taken[: len(system.energies)]
    return residuals / max(1 - freedom / system.rows, 1e-6) ** 2  # type: ignore[no-any-return]


def _errors(system: System, weight_decay: float, solution: Solution) -> Iterator[Array]:
    """Estimates of the error at each of `_RATIOS` times that λ, which get better with each solve."""
    outputs, probes = len(system.energies), _probes(system)
    weights, count = np.sqrt(system.penalty)[:, None] * solution.columns[:, :outputs], probes.shape[1]
    if outputs > _MIXTURES:  # only sums over the outputs matter, and random mixtures have the same
        weights = weights @ _signs(outputs, _MIXTURES) / np.sqrt(_MIXTURES)
    least, values = (system.energies - solution.energies[:outputs]).sum(), weight_decay * _RATIOS
    for nodes, masses in _quadrature(system, solution, np.hstack([probes, weights])):
        nodes = nodes.clip(0, 1 / weight_decay)
        shifts = 1 / (1 + (values - weight_decay)[:, None, None] * nodes)
        own, again = ((masses * shifts**power)[:, count:].sum(axis=(1, 2)) for power in (1, 2))
        residuals = least + (values - weight_decay) * own - values * again
        freedoms = system.unknowns - values[:, None] * (masses * nodes * shifts)[:, :count].sum(axis=2)
        # Where the head nearly interpolates, the probes' noise could pass for rows to spare.
        spare = system.rows - freedoms.mean(axis=1) - 2 * freedoms.std(axis=1) / np.sqrt(count)
        yield np.where(spare > 0, residuals.clip(min=0) / spare.clip(min=1e-9) ** 2, np.inf)


def _quadrature(system: System, solution: Solution, starts: Array) -> Iterator[tuple[Array, Array]]:
    """After each Lanczos step, nodes and masses with Σ mass · f(node) ≈ vᵀ f(M) v, for each column v of `starts`."""
    root = np.sqrt(system.penalty)[:, None]  # in whose units the penalty is λI
    starts = starts * (root > 0)
    sizes = np.linalg.norm(starts, axis=0)
    basis, small = [starts / np.where(sizes, sizes, 1)], np.zeros((len(sizes), _MOST_STEPS, _MOST_STEPS))
    for step in range(_MOST_STEPS):
        image = root * solution.factor.solve(root * basis[-1])
        size = np.linalg.norm(image, axis=0)
        for earlier, vector in enumerate(basis):
            small[:, step, earlier] = (vector * image).sum(axis=0)
            image -= small[:, step, earlier] * vector
        nodes, vectors = np.linalg.eigh(small[:, : step + 1, : step + 1])
        yield nodes, (sizes[:, None] * vectors[:, 0]) ** 2
        left = np.linalg.norm(image, axis=0)
        basis.append(image / np.where(left > 1e-6 * size, left, np.inf))  # a narrow head runs out of directions


def _probes(system: System) -> Array:
    """Vectors whose quadratic forms average to a trace. The fewer the rows, the more its error matters."""
    return _signs(system.gram.width, min(max(2**15 // system.rows, 8), 256))


def _signs(rows: int, columns: int) -> Array:
    """The same random signs in every process and release: a bit generator's stream never changes."""
    return 2.0 * (np.random.PCG64(0).random_raw((rows, columns)) & 1) - 1
