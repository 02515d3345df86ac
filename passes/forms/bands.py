"""A small matrix that slides along an axis, as matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradir import ops
from gradir.ir import Array, Dim, Tensor, ceil_divide
from gradir.ops.gather import Take
from gradir.ops.slicing import pad_or_crop

_LONGEST_WHOLE_AXIS = 64
"""One product over a whole axis multiplies by more zeros the longer that is."""
_CELLS_PER_CHUNK = 16


@dataclass(frozen=True)
class Band:
    """Block t of the result is `matrix` times the cells from t * step - before on.

    Cells beyond the operand are zero, and the result is cut to `length`.
    """

    matrix: Array
    step: int
    before: int
    length: Dim

    def transposed(self, length: Dim) -> Band:
        """The adjoint, where `length` is that of this band's operand."""
        rows, columns = self.matrix.shape
        reach = ceil_divide(columns + abs(self.before), self.step)
        shifts = np.arange(-int(reach), int(reach) + 1)
        cells = np.arange(self.step)[:, None] + self.before - shifts * self.step
        met = (cells >= 0) & (cells < columns)
        matrix = (self.matrix.T[cells.clip(0, columns - 1)] * met[..., None]).reshape(self.step, -1)
        used = np.flatnonzero(matrix.any(axis=0))
        return Band(matrix[:, used[0] : used[-1] + 1], rows, int(reach * rows - used[0]), length)

    def whole_matrix(self, cells: Dim) -> Array | None:
        """The band as one matrix, if the axis is fixed and short."""
        if not isinstance(cells, int) or not isinstance(self.length, int):
            return None
        if cells > _LONGEST_WHOLE_AXIS:
            return None
        margin = abs(self.before) + cells
        whole = self._unrolled(int(ceil_divide(self.length, len(self.matrix))))
        start = margin + self.before
        return np.pad(whole, [(0, 0), (margin, margin)])[: self.length, start : start + cells]

    def apply(self, lines: Tensor) -> Tensor:
        """Along the middle one of three axes."""
        matrix = self.whole_matrix(lines.shape[1])
        return self._apply_in_chunks(lines) if matrix is None else multiply_lines(matrix, lines)

    def _unrolled(self, blocks: int) -> Array:
        rows, columns = self.matrix.shape
        result = np.zeros((blocks * rows, (blocks - 1) * self.step + columns))
        for block in range(blocks):
            result[block * rows :, block * self.step :][:rows, :columns] = self.matrix
        return result

    def _apply_in_chunks(self, lines: Tensor) -> Tensor:
        """Gather overlapping chunks, each of which has its own matrix with zeros past the ends."""
        outer, cells, inner = lines.shape
        blocks = max(_CELLS_PER_CHUNK // self.step, 1)
        matrix = self._unrolled(blocks).astype(lines.dtype)
        count = ceil_divide(self.length, len(matrix))
        # NumPy and the graph share these operators, so fixed sizes give plain constants.
        library: Any = np if isinstance(cells, int) and isinstance(count, int) else ops
        starts = library.arange(count)[:, None] * (blocks * self.step) - self.before
        wanted = starts + np.arange(matrix.shape[1])
        inside = ((wanted >= 0) & (wanted < cells)).astype(lines.dtype)
        chunks = Take(1)(lines, ops.as_tensor(library.clip(wanted, 0, cells - 1)))
        whole = ops.matmul(inside[:, None] * matrix, chunks)
        whole = whole.reshape(outer, count * len(matrix), inner)
        return pad_or_crop(whole, [(0, 0), (0, self.length - whole.shape[1]), (0, 0)])


def multiply_lines(matrix: Array, lines: Tensor) -> Tensor:
    """`matrix` along the middle one of three axes."""
    rows, columns = matrix.shape
    if rows == columns and np.array_equal(matrix, np.eye(rows)):
        return lines
    return ops.matmul(matrix, lines)
