"""Integer sums over feature rows (Cao and Yang, 2015). Subtracting a row's share leaves no trace of it."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.fixed_point import DIGIT_SCALES, MAX_VALUE, UNIT, digits
from lightning_unlearn.methods.heads import cholesky
from lightning_unlearn.methods.heads.features import FeatureRows

Sums = dict[str, Tensor]
Terms = Iterator[tuple[str, Tensor]]

MAX_ROWS = 2**33 - 1  # a product of two entries is at most 2^30, and int64 ends at 2^63
TARGET_STEP, MAX_TARGET = DIGIT_SCALES[0], MAX_VALUE
_ROOM = 2**23  # entries that are allocated at a time
_BLOCK = 2048  # rows whose products BLAS adds in float64, which is exact for up to 2^23
_PANEL = 128  # rows of XᵀX in one tensor; only the part from the diagonal on is computed and kept


def check_capacity(rows: int) -> None:
    """Refuse more rows than int64 can sum."""
    if rows > MAX_ROWS:
        raise UnlearningError(f"Sums over {rows:,} rows would overflow. A head takes at most {MAX_ROWS:,}.")


def accumulate(sums: Sums, rows: FeatureRows, terms: Callable[[Tensor, Tensor], Terms], sign: int = 1) -> Sums:
    """Add `terms(features, targets)` of every block to `sums`, in place and on the CPU, or subtract them."""
    count = int(sums.get("rows", 0)) + sign * len(rows)
    check_capacity(count)
    totals: Sums = {}
    room = _Room()
    for features, targets in rows.blocks(_BLOCK):
        for name, term in terms(features, targets):
            if name in totals:
                totals[name].add_(term.long(), alpha=sign)
            else:
                total = (
                    room.hold(term) if term.is_cpu and term.numel() > _ROOM // 32 else term.to(torch.int64, copy=True)
                )
                old = sums[name].to(total.device) if name in sums else total.new_zeros(())
                totals[name] = torch.add(old, total, alpha=sign, out=total)
    sums.update({name: total.cpu() for name, total in totals.items()}, rows=torch.tensor(count))
    return sums


class _Room:
    """Memory in large blocks. NumPy asks the system for large pages for them, which are far quicker to touch first."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.int64)

    def hold(self, term: Tensor) -> Tensor:
        if len(self._free) < term.numel():
            self._free = np.empty(max(_ROOM, term.numel()), np.int64)
        taken, self._free = np.split(self._free, [term.numel()])
        return torch.from_numpy(taken).view(term.shape).copy_(term)


def gram_terms(features: Tensor, targets: Tensor, name: str = "gram") -> Terms:
    """The upper triangle of XᵀX, in panels."""
    for start in range(0, features.shape[1], _PANEL):
        yield f"{name}.{start}", features[:, start : start + _PANEL].T @ features[:, start:]


def gram_panels(sums: Sums, name: str = "gram") -> list[Tensor]:
    """The panels that `gram_terms` were summed into."""
    return [sums[f"{name}.{start}"] for start in range(0, sums[f"{name}.0"].shape[1], _PANEL)]


def gram_matrix(sums: Sums) -> Tensor:
    """XᵀX of the unit rows, of which only the lower triangle is to be read."""
    width = sums["gram.0"].shape[1]
    matrix = torch.zeros(width, width, dtype=torch.float64)
    for start in range(0, width, _PANEL):
        matrix[start : start + _PANEL, start:].copy_(sums[f"gram.{start}"]).div_(UNIT**2)
    return matrix.T


def by_class(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The sum of each class's rows of `values`."""
    return values.new_zeros(classes, *values.shape[1:]).index_add_(0, labels, values)


def target_terms(features: Tensor, targets: Tensor) -> Terms:
    """YᵀX for real targets, digit by digit."""
    for place, digit in enumerate(digits(targets)):
        yield f"targets.{place}", digit.T @ features


def target_matrix(sums: Sums) -> Tensor:
    """YᵀX of the unit rows, from `target_terms`."""
    total = torch.zeros(sums["targets.0"].shape, dtype=torch.float64)
    for place, scale in enumerate(DIGIT_SCALES):
        total += sums[f"targets.{place}"].double() * (scale / UNIT)
    return total


def energy_terms(features: Tensor, targets: Tensor) -> Terms:
    """Each real target's sum of squares, for each pair of its digits."""
    parts = torch.stack(digits(targets))
    yield "energy", torch.einsum("aro,bro->abo", parts, parts)


def target_energies(sums: Sums) -> Tensor:
    """Each target's sum of squares, from `energy_terms`."""
    total = torch.zeros(sums["energy"].shape[-1], dtype=torch.float64)
    for (a, first), (b, second) in product(enumerate(DIGIT_SCALES), repeat=2):
        total += sums["energy"][a, b].double() * (first * second)
    return total


def solve_reproducibly(matrix: Tensor, right: Tensor) -> Tensor:
    """`right @ inverse(matrix)`, for a positive definite lower triangle, in bits that no thread count changes."""
    system = cholesky.Symmetric(cholesky.panels_of(matrix.numpy().T), 1.0, np.zeros(len(matrix)))
    with cholesky.single_threaded_pool() as pool:
        return torch.from_numpy(cholesky.solve(system, right.numpy().T, pool).columns.T)
