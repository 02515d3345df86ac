"""Resizing by a large factor, as one small matrix product for each run of cells.

Neighbours on the long side are tied to the same cells of the short side. A product over those cells
alone reads nothing that has no weight, and the long side is moved once, not once for each tap.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from gradir import ops
from gradir.ir import Array, Constant, Tensor, rewrites
from gradir.ops.products import MatMul
from gradir.ops.resampling import Resample, along_rows

_LEAST_FACTOR = 3
_LARGEST_MATRIX = 1 << 22


@rewrites(Resample)
def resample_by_runs(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Resample(axis), [x, Tensor(Constant(first)), Tensor(Constant(weights))]) if (
            isinstance(old := x.shape[axis], int) and 0 < old * len(first) <= _LARGEST_MATRIX
        ):
            new = len(first)
        case _:
            return None
    if max(old, new) < _LEAST_FACTOR * min(old, new):
        return None
    matrix, (rows, taps) = np.zeros((new, old), weights.dtype), weights.nonzero()
    matrix[rows, first[rows] + taps] = weights[rows, taps]
    tall = matrix if new > old else matrix.T
    if not (tall.any(0).all() and tall.any(1).all()):
        return None
    runs = [list(run) for _, run in groupby(range(len(tall)), lambda i: (tall[i] != 0).tobytes())]
    if len(runs) * max(map(len, runs)) > 2 * len(tall):
        return None
    ties = [tall[run[0]].nonzero()[0].tolist() for run in runs]
    sources, targets = (ties, runs) if new > old else (runs, ties)
    return along_rows(x, axis, new, lambda rows: _by_blocks(rows, matrix, sources, targets))


def _by_blocks(
    rows: Tensor, matrix: Array, sources: Sequence[list[int]], targets: Sequence[list[int]]
) -> Tensor:
    """`matrix` times `rows`, where block i takes the cells sources[i] to the cells targets[i]."""
    (cells, shares), (results, _) = _table(sources), _table(targets)
    blocks = matrix[results[:, :, None], cells[:, None, :]] * shares[:, None, :]
    parts = MatMul()(ops.constant(blocks, rows.dtype), ops.take(rows, cells, 1))
    parts = parts.reshape(rows.shape[0], results.size, rows.shape[2])
    terms: list[list[int]] = [[] for _ in matrix]
    for block, listed in enumerate(targets):
        for place, target in enumerate(listed):
            terms[target].append(block * results.shape[1] + place)
    places, shares = _table(terms)
    if places.shape[1] == 1:
        return ops.take(parts, places[:, 0], 1)
    return MatMul()(ops.constant(shares[:, None], rows.dtype), ops.take(parts, places, 1))


def _table(lists: Sequence[list[int]]) -> tuple[Array, Array]:
    """The lists as rows, filled up with their last item, and each entry's share of its item.

    Repeats share a weight, because a weight of 0 would make an infinity NaN.
    """
    width = max(map(len, lists))
    items = np.array([listed + listed[-1:] * (width - len(listed)) for listed in lists])
    return items, 1 / (items[:, :, None] == items[:, None, :]).sum(-1)


RULES = (resample_by_runs,)
