"""Reductions down the columns or over everything: each task's share, and the stage that ends them.

Shares depend on the shapes alone and are combined in order, so threads do not change a sum.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from gradir.ir import Dim, Index, Tensor
from gradir.ir.indices import IndexLike, unravel
from gradir.ir.spans import estimate
from gradir.passes.fusion.nests import Level, is_reduction
from gradir.runtime.codegen.evaluation import Evaluator, Routine, combined, identity_of
from gradir.runtime.codegen.loops import Builder
from gradir.runtime.cpu.vectors import Block, Vectors, ceiling

_FINISHED_BY_TASK = 1 << 14
"""Partial results."""


class Sums:
    """The reductions of the tasks of `code`, which visit the `columns` of one of `shares` each."""

    def __init__(
        self, routine: Routine, vectors: Vectors, code: Builder, shares: Dim, columns: Block
    ) -> None:
        nest = routine.nest
        self._routine, self._vectors, self._code = routine, vectors, code
        self._shares, self._columns = shares, columns
        groups, _, width = nest.domain
        self._down = {
            y: (
                code.local(y.dtype, vectors.padded(columns.size)),
                routine.temporary(y.dtype, groups * shares * width),
            )
            for y in nest.reductions(Level.COLUMN)
        }
        self._overall = {
            y: (
                code.variable(identity_of(y), vectors.lanes),
                routine.temporary(y.dtype, code.function.task.extent * vectors.lanes),
            )
            for y in nest.reductions(Level.TOTAL)
        }
        if self._down:
            for column in vectors.covering(code, columns.size):
                for y, (held, _) in self._down.items():
                    code.store(held, column, identity_of(y))

    def add(self, values: Evaluator, offset: Index, column: Index, ys: Iterable[Tensor]) -> None:
        """Count the elements at `offset`, which are in this column of the task's block."""
        code = self._code
        for y in ys:
            term = values.term(y, offset)
            if y in self._down:
                held = self._down[y][0]
                code.store(held, column, combined(y, code.load(held, column), term))
            else:
                total = self._overall[y][0]
                term = self._vectors.masked(term, column, identity_of(y))
                code.assign(total, combined(y, code.read(total), term))

    def finish(self, share: Index, first_column: IndexLike = 0) -> None:
        """End the task, whose share is counted through all groups, and add the last stages."""
        code, vectors, width = self._code, self._vectors, self._routine.nest.domain.columns
        if self._down:
            start = share * width + self._columns.start + first_column
            for column in vectors.across(code, self._columns):
                for held, shares in self._down.values():
                    code.store(shares, start + column, code.load(held, column))
            self._finish_columns()
        if self._overall:
            for total, shares in self._overall.values():
                code.store(shares, code.task * vectors.lanes + vectors.lane, code.read(total))
            self._finish_totals()

    def _finish_columns(self) -> None:
        routine, vectors = self._routine, self._vectors
        groups, _, width = routine.nest.domain
        size = vectors.padded(ceiling(_FINISHED_BY_TASK, estimate(self._shares)))
        grid = groups, ceiling(width, size)
        code = routine.stage(grid[0] * grid[1])
        group, number = unravel(code.task, grid)
        block = Block(number, size, width)
        for position in vectors.across(code, block):
            column = block.at(position)
            totals = {y: code.variable(identity_of(y), column.lanes) for y in self._down}
            for share in code.loop(self._shares):
                for y, total in totals.items():
                    term = self._down[y][1][(group * self._shares + share) * width + column]
                    code.assign(total, combined(y, code.read(total), term))
            values = Evaluator(routine)
            for y in routine.nest.at_level(Level.COLUMN):
                if is_reduction(y):
                    values.give(code, y, group * width + column, code.read(totals[y]))
                else:
                    values.compute(code, y, group * width + column)

    def _finish_totals(self) -> None:
        routine, vectors = self._routine, self._vectors
        code, values = routine.stage(1), Evaluator(routine)
        for y in routine.nest.at_level(Level.TOTAL):
            if not is_reduction(y):
                values.compute(code, y, Index())
                continue
            total, shares = code.variable(identity_of(y), vectors.lanes), self._overall[y][1]
            for position in vectors.covering(code, shares.size):
                code.assign(total, combined(y, code.read(total), shares[position]))
            values.give(code, y, Index(), vectors.fold(code.read(total), partial(combined, y)))
