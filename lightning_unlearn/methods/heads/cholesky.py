"""Positive definite systems, solved in bits that no number of threads changes.

BLAS's bits depend on how many threads share a call, and launchers give a rank fewer threads the more ranks there are.
So each call gets one thread, and the threads share out pieces of work that the matrix's width alone decides.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.linalg import LinAlgError
from numpy.typing import NDArray
from scipy.linalg import get_lapack_funcs
from threadpoolctl import ThreadpoolController

from lightning_unlearn.errors import UnlearningError

Array = NDArray[Any]

_TILE = 384
_GROUP = 256  # right-hand sides that one thread takes at a time
_SHARES = 4  # of a product with the matrix
_NARROW = 1025  # up to this width, float64 is about as quick as float32 with its corrections
_TOLERANCE = 2.0**-16  # of a solution's relative error: half a step of the features' own rounding
_CORRECTIONS = 6


@contextmanager
def single_threaded_pool() -> Iterator[Executor]:
    """As many threads as torch has, each of which calls BLAS without any others."""
    limit = partial(_controller().limit, limits=1, user_api="blas")
    with limit(), ThreadPoolExecutor(torch.get_num_threads(), initializer=limit) as pool:
        yield pool


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@dataclass(frozen=True)
class Symmetric:
    """`scale` times a matrix whose `panels` are runs of its rows, each from the diagonal on, plus `diagonal`."""

    panels: Sequence[Array]
    scale: float
    diagonal: Array

    @property
    def width(self) -> int:
        """Its number of columns."""
        return len(self.diagonal)

    def placed(self) -> list[tuple[int, Array]]:
        """Each panel after the number of its first row."""
        return [(self.width - panel.shape[1], panel) for panel in self.panels]

    def times(self, columns: Array, pool: Executor) -> Array:
        """Its product with `columns`, in float64."""

        def share(number: int) -> Array:
            product = np.zeros_like(columns)
            for start, panel in self.placed()[number::_SHARES]:
                rows = slice(start, start + len(panel))
                for first in range(0, panel.shape[1], 4 * len(panel)):  # a piece stays in the cache for both products
                    piece = panel[:, first : first + 4 * len(panel)].astype(np.float64, copy=False)
                    others = slice(start + first, start + first + piece.shape[1])
                    product[rows] += piece @ columns[others]
                    own = 0 if first else len(panel)
                    product[others][own:] += piece[:, own:].T @ columns[rows]
            return product

        total: Array = sum(pool.map(share, range(_SHARES)), np.zeros_like(columns)) * self.scale
        total += self.diagonal[:, None] * columns
        return total


def panels_of(matrix: Array) -> list[Array]:
    """The panels of a dense matrix, of which only the upper triangle is read."""
    upper = np.triu(matrix)
    whole = upper + np.triu(upper, 1).T
    return [whole[start : start + _TILE, start:] for start in range(0, len(whole), _TILE)]


class Factor:
    """U with UᵀU = `matrix`, in columns of tiles whose last tile, on the diagonal, is stored inverted.

    Raises:
        LinAlgError: if the matrix is not positive definite in `dtype`.
    """

    def __init__(self, matrix: Symmetric, dtype: type[np.floating[Any]], pool: Executor) -> None:
        self.matrix, self.dtype, self._pool = matrix, dtype, pool
        # The last columns cost the most. They are narrower, so that the threads finish together.
        late = max(matrix.width // _TILE - 2, 0) * _TILE
        spans = list(pairwise([*range(0, late, _TILE), *range(late, matrix.width, _TILE // 2), matrix.width]))
        ends = np.cumsum([end * (end - start) for start, end in spans])
        rooms = np.split(np.empty(ends[-1], dtype), ends[:-1])  # one large block gets large pages
        # A column needs each earlier one a step later than the one before, so the threads seldom wait.
        self._columns: list[Future[Array]] = []
        for (_, end), room in zip(spans, rooms, strict=True):
            self._columns.append(pool.submit(self._column, room.reshape(end, -1), list(self._columns)))
        self._columns[-1].result()

    def solve(self, right: Array) -> Array:
        """`inverse(matrix) @ right`, to the factor's precision."""
        groups = [right[:, start : start + _GROUP] for start in range(0, right.shape[1], _GROUP)]
        return np.concatenate(list(self._pool.map(self._substitute, groups)), axis=1, dtype=np.float64)

    def _column(self, column: Array, earlier: list[Future[Array]]) -> Array:
        (end, width), matrix = column.shape, self.matrix
        start = end - width
        column[start:] = 0
        for first, panel in matrix.placed():
            if first < end:
                part = panel[: end - first, max(start - first, 0) : end - first]
                column[first : first + len(part), width - part.shape[1] :] = part
        column *= matrix.scale
        for done in earlier:
            _forward(done.result(), column)
        corner = column[start:] - column[:start].T @ column[:start]
        corner[np.diag_indices(width)] += matrix.diagonal[start:end]
        factorise, invert = get_lapack_funcs(("potrf", "trtri"), (corner,))
        lower, failed = factorise(corner.T, lower=True, overwrite_a=True)
        if failed:
            raise LinAlgError
        column[start:] = invert(lower, lower=True, overwrite_c=True)[0].T
        return column

    def _substitute(self, right: Array) -> Array:
        columns, values = [done.result() for done in self._columns], np.array(right, self.dtype, order="C")
        for column in columns:
            _forward(column, values)
        for column in reversed(columns):
            end, start = len(column), len(column) - column.shape[1]
            values[start:end] = column[start:] @ values[start:end]
            values[:start] -= column[:start] @ values[start:end]
        return values


def _forward(column: Array, values: Array) -> None:
    """One tile's step of Uᵀ x = `values`, in place."""
    end, start = len(column), len(column) - column.shape[1]
    np.matmul(column[start:].T, values[start:end] - column[:start].T @ values[:start], out=values[start:end])


@dataclass(frozen=True)
class Solution:
    """`inverse(matrix) @ right`, each column's inner product with `right`, and the factor that gave them."""

    columns: Array
    energies: Array
    factor: Factor


def solve(matrix: Symmetric, right: Array, pool: Executor) -> Solution:
    """A wide matrix is factorised in float32, at twice the speed, if corrections in float64 then converge."""
    if matrix.width > max(_NARROW, 32 * right.shape[1]):
        with suppress(LinAlgError), np.errstate(all="ignore"):
            return _corrected(Factor(matrix, np.float32, pool), right, pool)
    try:
        factor = Factor(matrix, np.float64, pool)
    except LinAlgError:
        raise UnlearningError("The ridge system is singular in float64. Fit with a larger `weight_decay`.") from None
    columns = factor.solve(right)
    return Solution(columns, (columns * right).sum(axis=0), factor)


def _corrected(factor: Factor, right: Array, pool: Executor) -> Solution:
    columns = factor.solve(right)
    last = sizes = np.linalg.norm(columns, axis=0) + np.finfo(float).tiny
    for _ in range(_CORRECTIONS):
        residual = right - factor.matrix.times(columns, pool)
        correction = factor.solve(residual)
        steps = np.linalg.norm(correction, axis=0)
        rate = (steps / last).max()  # by which each correction shrinks the error
        if not rate < 0.5:
            break
        if (steps * rate <= _TOLERANCE * sizes).all():
            energies = (columns * right + (columns + correction) * residual).sum(axis=0)  # right to the second order
            return Solution(columns + correction, energies, factor)
        columns, last = columns + correction, np.maximum(steps, _TOLERANCE * sizes)
    raise LinAlgError
