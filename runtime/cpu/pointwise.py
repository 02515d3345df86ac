"""The schedule of a nest without an anchor: tasks take blocks of rows, and sweep along each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradir.ir import Dim, Index, Scalar, Tensor
from gradir.ir.indices import unravel
from gradir.ir.spans import estimate
from gradir.passes.fusion.nests import Level, Nest, is_reduction
from gradir.runtime.codegen.evaluation import Evaluator, Routine, combined, identity_of
from gradir.runtime.codegen.loops import Builder
from gradir.runtime.cpu.sums import Sums
from gradir.runtime.cpu.vectors import Block, Vectors, ceiling, even_block

_TASK_WORK = 1 << 16
"""Elements times ops. Less would not pay for waking a thread."""
_MOST_TASKS = 256
_WIDEST_SUMS, _LEAST_SUMMED_ROWS = 1024, 32


def schedule_pointwise(
    routine: Routine, vectors: Vectors, anchor: Callable[[Index], Scalar] | None = None
) -> None:
    """`anchor` gives the anchor's element at an offset, if an earlier stage has computed it."""
    nest = routine.nest
    groups, rows, columns = nest.domain
    height, width = _block_shape(nest, vectors)
    grid = groups, ceiling(rows, height), ceiling(columns, width)
    code = routine.stage(grid[0] * grid[1] * grid[2])
    group, down, along = unravel(code.task, grid)
    row_block, column_block = Block(down, height, rows), Block(along, width, columns)
    sums = Sums(routine, vectors, code, grid[1], column_block)
    sweeper = _Sweeper(routine, vectors, code, column_block, sums, anchor)
    for row in code.loop(row_block.length):
        sweeper.visit(group * rows + row_block.at(row))
    sums.finish(group * grid[1] + down)


def _block_shape(nest: Nest, vectors: Vectors) -> tuple[int, Dim]:
    domain, ops = nest.domain, sum(bool(node.inputs) for node in nest.body.nodes)
    elements = max(_TASK_WORK // min(ops + 2, 16), ceiling(estimate(domain.size), _MOST_TASKS))
    widest = _WIDEST_SUMS if nest.at_level(Level.COLUMN) else elements
    width = domain.columns
    if not nest.at_level(Level.ROW) and estimate(width) > widest:
        width = even_block(domain.columns, widest, 16)
    least = _LEAST_SUMMED_ROWS if nest.at_level(Level.COLUMN) else 1
    return even_block(domain.rows, max(elements // estimate(width), least)), width


class _Sweeper:
    """Visits a row once, and once more after each round of reductions along it."""

    def __init__(
        self,
        routine: Routine,
        vectors: Vectors,
        code: Builder,
        columns: Block,
        sums: Sums,
        anchor: Callable[[Index], Scalar] | None,
    ) -> None:
        self._routine, self._vectors, self._code = routine, vectors, code
        self._columns, self._sums, self._anchor = columns, sums, anchor
        nest = self._nest = routine.nest
        later = (
            x for y, reads in nest.reads.items() for x in reads if nest.sweeps[x] < nest.sweeps[y]
        )
        self._kept = {
            x: code.local(x.dtype, columns.size)
            for x in dict.fromkeys(later)
            if nest.members[x] is Level.ELEMENT
        }
        """The row's elements that a later sweep needs."""

    def visit(self, row: Index) -> None:
        nest, code, values = self._nest, self._code, Evaluator(self._routine)
        for sweep in range(max(nest.sweeps.values()) + 1):
            due = [y for y in nest.members if nest.sweeps[y] == sweep]
            for y in due:
                if nest.members[y] is Level.ROW and not is_reduction(y):
                    values.compute(code, y, row)
            if visiting := [y for y in due if is_reduction(y) or nest.members[y] is Level.ELEMENT]:
                self._sweep(row, visiting, values)

    def _sweep(self, row: Index, members: list[Tensor], outer: Evaluator) -> None:
        nest, code, vectors = self._nest, self._code, self._vectors
        totals = {
            y: code.variable(identity_of(y), vectors.lanes)
            for y in members
            if nest.members[y] is Level.ROW
        }
        needed = dict.fromkeys(x for y in members for x in nest.reads[y] if x not in members)
        for column in vectors.across(code, self._columns):
            values, offset = (
                outer.nested(),
                row * nest.domain.columns + self._columns.at(column),
            )
            values.members |= {
                x: code.load(self._kept[x], column) for x in needed if x in self._kept
            }
            for y in members:
                if y in totals:
                    term = vectors.masked(values.term(y, offset), column, identity_of(y))
                    code.assign(totals[y], combined(y, code.read(totals[y]), term))
                elif is_reduction(y):
                    self._sums.add(values, offset, column, [y])
                elif self._anchor and y is next(iter(nest.members)):
                    values.give(code, y, offset, self._anchor(offset))
                else:
                    values.compute(code, y, offset)
                if y in self._kept:
                    code.store(self._kept[y], column, values.members[y])
        for y, total in totals.items():
            outer.give(code, y, row, vectors.fold(code.read(total), partial(combined, y)))
