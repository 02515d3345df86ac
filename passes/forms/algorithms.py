"""Ways to get several outputs of a short filter from fewer products than the obvious.

Each is bilinear: outputs = writes @ ((filters @ taps) * (reads @ cells)).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gradir.ir import Array

_FEW_POINTS, _POINTS = (0.0, 1.0, -1.0, 0.5), (0.0, 0.625, -0.625, 1.5, -1.5)
"""With infinity, the latter are six that round little. More of them would lose digits quickly."""


class Algorithm(NamedTuple):
    reads: Array
    """products x cells"""
    filters: Array
    """products x taps"""
    writes: Array
    """outputs x products"""

    def mirrored(self) -> Algorithm:
        """The algorithm for the reversed filter, with the same transform of its taps."""
        return Algorithm(self.reads[:, ::-1], self.filters, self.writes[::-1])


@cache
def algorithm(tile: int, kernel: int, stride: int) -> Algorithm:
    """For `tile` outputs. With a stride, each phase of the input meets taps of its own."""
    phases = [_unstrided(tile, len(range(r, kernel, stride))) for r in range(min(stride, kernel))]
    products = sum(len(phase.reads) for phase in phases)
    reads, filters = (
        np.zeros((products, (tile - 1) * stride + kernel)),
        np.zeros((products, kernel)),
    )
    row = 0
    for r, phase in enumerate(phases):
        reads[row : row + len(phase.reads), r::stride] = phase.reads
        filters[row : row + len(phase.reads), r::stride] = phase.filters
        row += len(phase.reads)
    matrices = reads, filters, np.hstack([phase.writes for phase in phases])
    return Algorithm(*(np.where(np.abs(matrix) < 1e-12, 0, matrix) for matrix in matrices))


def joint_matrix(matrices: Sequence[Array]) -> Array:
    """One matrix for all axes. The last is outermost in its rows, and innermost in its columns."""
    joint = np.ones((1, 1))
    for matrix in matrices:
        joint = np.einsum("pc,qd->qpcd", joint, matrix).reshape(len(joint) * len(matrix), -1)
    return joint


def is_winograd(tile: int, kernel: int) -> bool:
    return tile + kernel - 1 <= len(_POINTS) + 1


def _unstrided(tile: int, kernel: int) -> Algorithm:
    if kernel == 1:
        return Algorithm(np.eye(tile), np.ones((tile, 1)), np.eye(tile))
    if tile == 1:
        return Algorithm(np.eye(kernel), np.eye(kernel), np.ones((1, kernel)))
    return _winograd(tile, kernel) if is_winograd(tile, kernel) else _fourier(tile, kernel)


def _winograd(tile: int, kernel: int) -> Algorithm:
    """The transpose of multiplying two polynomials by their values at as many points as cells."""
    cells = tile + kernel - 1
    points = _POINTS if cells > len(_POINTS) else _FEW_POINTS[: cells - 1]

    def values(coefficients: int) -> Array:
        finite = np.vander(points, coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    return Algorithm(np.linalg.inv(values(cells)).T, values(kernel), values(tile).T)


def _fourier(tile: int, kernel: int) -> Algorithm:
    """The discrete Fourier transform, with three real products for each complex one.

    It needs more products than Winograd's method would, but stays accurate at any length.
    """
    cells = tile + kernel - 1
    rows = []
    for frequency in range(cells // 2 + 1):
        angles = 2 * np.pi * frequency / cells * np.arange(cells)
        cos, sin = np.cos(angles), np.sin(angles)
        if 2 * frequency % cells == 0:
            rows.append((cos, cos, cos / cells))
        else:
            rows.append((cos - sin, cos, (cos - sin) * 2 / cells))
            rows.append((cos, sin - cos, -sin * 2 / cells))
            rows.append((-sin, cos + sin, -cos * 2 / cells))
    reads, filters, writes = map(np.array, zip(*rows, strict=True))
    return Algorithm(reads, filters[:, :kernel], writes[:, :tile].T)
