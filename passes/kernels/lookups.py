"""The gradient of a lookup in a small table, as a matrix product."""

from __future__ import annotations

from gradir import ops
from gradir.ir import FLOAT32, Tensor, rewrites
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.ops.shape import Broadcast

_MOST_ROWS = 1024
"""Scattering one element takes about as long as 1,500 multiply-adds within a product."""
_LEAST_WIDTH = 16


@rewrites(ScatterAdd)
def add_rows_by_product(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(ScatterAdd(0, int(rows)), [updates, Tensor(Broadcast(), [ids])]) if (
            tensor.dtype == FLOAT32 and ids.shape == (updates.shape[0], 1) and rows <= _MOST_ROWS
        ):
            width = updates.shape[1]
            if isinstance(width, int) and width >= _LEAST_WIDTH:
                hits = ops.equal(ids % rows, ops.arange(rows)).astype(FLOAT32)
                return MatMul(transpose_a=True)(hits, updates)
    return None


RULES = (add_rows_by_product,)
