"""Tile transforms: a small matrix applied along each axis of a tile of vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradir.ir import FLOAT32, Array, Index, Scalar
from gradir.ir.scalars import literal
from gradir.passes.lowering.linear_maps import Terms, factorized
from gradir.runtime.codegen.loops import Builder
from gradir.runtime.cpu.vectors import Vectors, multiply_add


class TileTransform:
    """The cells of a tile are numbered in row-major order, before it and after."""

    def __init__(self, code: Builder, vectors: Vectors, matrices: Sequence[Array]) -> None:
        self._code, self._vectors, self._matrices = code, vectors, matrices
        largest = math.prod(max(matrix.shape) for matrix in matrices) * vectors.lanes
        self._between = [code.local(FLOAT32, largest) for _ in matrices[1:]]

    def apply(
        self, load: Callable[[Index], Scalar], store: Callable[[Index, Scalar], None]
    ) -> None:
        code, vectors = self._code, self._vectors
        sizes = [matrix.shape[1] for matrix in self._matrices]
        loads = [
            load,
            *(
                lambda at, b=b: code.load(b, at * vectors.lanes + vectors.lane)
                for b in self._between
            ),
        ]
        stores = [
            *(
                lambda at, x, b=b: code.store(b, at * vectors.lanes + vectors.lane, x)
                for b in self._between
            ),
            store,
        ]
        for axis, matrix in enumerate(self._matrices):
            outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
            for before, after in code.loops([outer, inner]):
                cells = [
                    (before * sizes[axis] + cell) * inner + after for cell in range(sizes[axis])
                ]
                for row, value in enumerate(_linear_map(matrix, list(map(loads[axis], cells)))):
                    stores[axis]((before * len(matrix) + row) * inner + after, value)
            sizes[axis] = len(matrix)


def _linear_map(matrix: Array, cells: Sequence[Scalar]) -> list[Scalar]:
    program, values = factorized(matrix), list(cells)
    for terms in program.shared:
        values.append(_weighted_sum(terms, values))
    return [_weighted_sum(terms, values) for terms in program.rows]


def _weighted_sum(terms: Terms, values: Sequence[Scalar]) -> Scalar:
    total = None
    for number, weight in sorted(terms.items(), key=lambda term: term[1] != 1):
        x = values[number]
        if total is not None and abs(weight) == 1:
            total = total + x if weight == 1 else total - x
        else:
            total = x if weight == 1 else multiply_add(x, weight, total)
    return literal(0, FLOAT32) if total is None else total
