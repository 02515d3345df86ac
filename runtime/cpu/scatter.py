"""The schedule of a scatter-add, such as an embedding's gradient.

A task owns some lines along the axis, and adds their updates in order, so it needs no atomics.
"""

from __future__ import annotations

from gradir.ir import product
from gradir.ir.indices import unravel
from gradir.ir.scalars import Scalar
from gradir.ir.spans import estimate
from gradir.ops.gather import ScatterAdd
from gradir.runtime.codegen.evaluation import Evaluator, Routine
from gradir.runtime.cpu.vectors import Block, Vectors, ceiling

_TASK_ELEMENTS, _WIDTH = 1 << 14, 64


def schedule_scatter(routine: Routine, vectors: Vectors) -> None:
    ((y, result),) = routine.results.items()
    assert isinstance(y.op, ScatterAdd)
    axis, shape = y.op.axis, y.inputs[0].shape
    size, count = y.shape[axis], shape[axis]
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    width = min(_WIDTH, inner) if isinstance(inner, int) else _WIDTH
    height = min(ceiling(_TASK_ELEMENTS, width * estimate(size + count)), estimate(outer))
    grid = ceiling(outer, height), ceiling(inner, width)
    code = routine.stage(grid[0] * grid[1])
    down, along = unravel(code.task, grid)
    rows, columns = Block(down, height, outer), Block(along, width, inner)
    for row in code.loop(rows.length):
        line = rows.at(row)
        for place in code.loop(size):
            for column in vectors.across(code, columns):
                code.store(result, (line * size + place) * inner + columns.at(column), 0)
        for number in code.loop(count):
            for column in vectors.across(code, columns):
                indices = unravel((line * count + number) * inner + columns.at(column), shape)
                update, position = (Evaluator(routine).read(x, indices) for x in y.inputs)
                offset = (line * size + position.as_index(size)) * inner + columns.at(column)
                total: Scalar = code.load(result, offset) + update
                code.store(result, offset, total)
