"""Integer sums over feature rows (Cao and Yang, 2015). Subtracting a row's share leaves no trace of it."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.fixed_point import UNIT
from lightning_unlearn.methods.heads.features import FeatureRows

Sums = dict[str, Tensor]
Terms = Iterator[tuple[str, Tensor]]

MAX_ROWS = 2**33 - 1  # a product of two entries is at most 2^30, and int64 ends at 2^63
TARGET_STEP = 2.0**-28
MAX_TARGET = 2.0**34
_DIGITS = 4  # of 16 bits each, for a target in steps of TARGET_STEP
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
    change: Sums = {}
    for features, targets in rows.blocks(_BLOCK):
        for name, term in terms(features, targets):
            change[name] = change[name].add_(term.long()) if name in change else term.long()
    for name, total in change.items():
        total = total.cpu().mul_(sign)
        sums[name] = total.add_(sums[name]) if name in sums else total
    sums["rows"] = torch.tensor(count)
    return sums


def gram_terms(features: Tensor, targets: Tensor) -> Terms:
    """The upper triangle of XᵀX, in panels."""
    for start in range(0, features.shape[1], _PANEL):
        yield f"gram.{start}", features[:, start : start + _PANEL].T @ features[:, start:]


def gram_panels(sums: Sums) -> list[Tensor]:
    """The panels that `gram_terms` were summed into."""
    return [sums[f"gram.{start}"] for start in range(0, sums["gram.0"].shape[1], _PANEL)]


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
    """YᵀX for real targets, which are split into 16-bit digits so that no scale has to be guessed."""
    rest = (targets / TARGET_STEP).round()
    for digit in range(_DIGITS):
        carry = (rest / 2**16).round()
        yield f"targets.{digit}", (rest - carry * 2**16).T @ features
        rest = carry


def target_matrix(sums: Sums) -> Tensor:
    """YᵀX of the unit rows, from `target_terms`."""
    total = torch.zeros(sums["targets.0"].shape, dtype=torch.float64)
    for digit in range(_DIGITS):
        total += sums[f"targets.{digit}"].double() * (2.0 ** (16 * digit) * TARGET_STEP / UNIT)
    return total


def solve_reproducibly(matrix: Tensor, right: Tensor) -> Tensor:
    """`right @ inverse(matrix)`, for a positive definite lower triangle, in bits that no thread count changes.

    LAPACK's bits depend on how many threads share a call, and launchers give a rank fewer threads the more ranks
    there are. So each call gets one thread, and the threads share out fixed groups of rows.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise UnlearningError("The ridge system is singular in float64. Fit with a larger `weight_decay`.")

        def solve(group: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, group.clone().T, upper=False)
            return torch.linalg.solve_triangular(factor.T, half, upper=True).T  # type: ignore[no-any-return]

        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return torch.cat(list(pool.map(solve, right.split(256))))
    finally:
        torch.set_num_threads(threads)
