"""The schedule of matrix products and dense convolutions.

A task packs blocks of both operands, multiplies them at every position, and restores the tiles of
its block of the result, all within the cache. Whatever was fused runs as they are read and written.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from gradir.ir import FLOAT32, INT64, Dim, Index, Scalar, dims
from gradir.ir.indices import Counter, ravel, unravel
from gradir.ir.scalars import literal, not_negative
from gradir.passes.lowering.blocking import best_blocking
from gradir.runtime.codegen.evaluation import Routine
from gradir.runtime.codegen.loops import Address, Buffer, Builder, Intrinsic, Load
from gradir.runtime.cpu.epilogue import Epilogue, SplitEpilogue
from gradir.runtime.cpu.factors import Factor, Factors, factors_of
from gradir.runtime.cpu.packing import Packer, element_of, runs_along_rows
from gradir.runtime.cpu.transforms import TileTransform
from gradir.runtime.cpu.vectors import Block, Vectors, ceiling, odd_lines


class _Layout(NamedTuple):
    """Where element (outer, depth) of a packed block lies, within the plane of one position."""

    plane: int
    offset: Callable[[Index, Index], Index]


@dataclass(frozen=True, eq=False)
class _Side:
    """An operand. Its *outer* axis is the product's rows or columns."""

    factor: Factor
    rows_are_depth: bool
    outer_size: int
    layout: _Layout
    is_shared: bool


def schedule_product(routine: Routine, vectors: Vectors) -> None:
    _Schedule(routine, vectors, factors_of(next(iter(routine.nest.members)))).build()


class _Schedule:
    def __init__(self, routine: Routine, vectors: Vectors, factors: Factors) -> None:
        self._routine, self._vectors, self._factors = routine, vectors, factors
        left, by_depth = factors.left, factors.left_is_transposed
        if left.is_plain and runs_along_rows(routine, vectors, left):
            left, by_depth = left.transposed(), not by_depth  # its elements are read one by one
        self._row_stride = None if by_depth else self._stride_in_place(left)
        product = replace(
            factors.product, left_is_transposed=by_depth, packs_left=not self._row_stride
        )
        self._product, blocking = product, best_blocking(product)
        self._blocking, self._depth_blocks = blocking, ceiling(product.depth, blocking.depth)

        line = odd_lines(blocking.rows if by_depth else blocking.depth)
        self._left_strides = row, step = (1, line) if by_depth else (line, 1)
        plane = odd_lines(line * (blocking.depth if by_depth else blocking.rows))
        layout = _Layout(plane, lambda outer, depth: outer * row + depth * step)
        self._left = _Side(left, by_depth, blocking.rows, layout, blocking.shares_left)

        across = vectors.panel * vectors.lanes
        self._panel = panel = blocking.depth * across
        layout = _Layout(
            odd_lines(ceiling(blocking.columns, across) * panel),
            lambda outer, depth: outer // across * panel + depth * across + outer % across,
        )
        self._right = _Side(factors.right, True, blocking.columns, layout, blocking.shares_right)
        self._lines = math.prod(left.cells[:-1]) if factors.windows else 0
        """How many integers say which cells of a left tile are all zeros."""

    def _stride_in_place(self, factor: Factor) -> Dim | None:
        """The step from row to row, if the factor is a stored matrix that needs no packing."""
        if not factor.is_plain or not factor.is_dense:
            return None
        sizes = self._factors.product.batch, factor.rows, factor.channels
        batch, row, channel = (Index.of(Counter(size)) for size in sizes)
        value = element_of(self._routine, factor, batch, row, channel)
        first = element_of(self._routine, factor, batch, Index(), Index())
        if not isinstance(value, Load) or not isinstance(first, Load):
            return None
        across = value.index - first.index - channel
        step = next(iter(across.terms.values()), 1)
        return step if across == row * step else None

    def build(self) -> None:
        routine, vectors, product, blocking = (
            self._routine,
            self._vectors,
            self._product,
            self._blocking,
        )
        shared = {
            side: self._pack_all(side) for side in (self._left, self._right) if side.is_shared
        }
        row_blocks = ceiling(product.rows, blocking.rows)
        grid = product.batch, blocking.parts, ceiling(product.columns, blocking.columns), row_blocks
        code = routine.stage(dims.product(grid))
        batch, part, along, down = unravel(code.task, grid)
        rows = Block(down, blocking.rows, product.rows)
        columns = Block(along, blocking.columns, product.columns)
        packed = {
            side: shared.get(side) or self._space(side, code.local, 1)
            for side in (self._left, self._right)
        }
        line = odd_lines(blocking.columns)
        sums = _Layout(odd_lines(blocking.rows * line), lambda row, column: row * line + column)
        held = code.local(FLOAT32, product.positions * sums.plane)

        turns = Block(part, ceiling(self._depth_blocks, blocking.parts), self._depth_blocks)
        for _ in code.when(not_negative(turns.start - turns.total)):  # too short for all parts
            for cell in vectors.covering(code, held.size):
                code.store(held, cell, 0)
        for turn in code.loop(turns.length):
            depth = Block(turns.start + turn, blocking.depth, product.depth)
            b = self._block(code, self._right, packed[self._right], batch, columns, depth)
            if self._row_stride:
                first = element_of(
                    routine, self._left.factor, batch, rows.at(Index()), depth.at(Index())
                )
                assert isinstance(first, Load)
                a, strides = Address(first.buffer, first.index), (self._row_stride, 1)
            else:
                a = self._block(code, self._left, packed[self._left], batch, rows, depth)
                strides = self._left_strides
            for position in code.loop(product.positions):
                arguments = (
                    *(Address(a.buffer, a.index + position * self._left.layout.plane), *strides),
                    *(
                        Address(b.buffer, b.index + position * self._right.layout.plane),
                        self._panel,
                    ),
                    *(Address(held, position * sums.plane), line),
                    *(
                        rows.length,
                        depth.length,
                        (columns.length + (vectors.lanes - 1)) // vectors.lanes,
                    ),
                    turn,
                )
                code.emit(Intrinsic("multiply", arguments))

        is_grouped = self._factors.batch_is_groups
        shares = row_blocks * (1 if is_grouped else product.batch)
        epilogue = (
            Epilogue(
                routine,
                vectors,
                code,
                shares,
                columns,
                self._factors.result.lookahead(columns.size),
            )
            if blocking.parts == 1
            else SplitEpilogue(routine, vectors, code, blocking.parts, part)
        )
        marks = packed[self._left][1], self._first_block(self._left, batch, rows)
        self._restore(code, batch, rows, columns, held, sums, marks, epilogue)
        if is_grouped:
            epilogue.finish(down, batch * product.columns)
        else:
            epilogue.finish(batch * row_blocks + down)

    def _space(
        self, side: _Side, allocate: Callable[..., Buffer], outer_blocks: Dim
    ) -> tuple[Buffer, Buffer]:
        """For packed blocks, and for the marks of their cells. A task packs one block at a time."""
        blocks = outer_blocks * self._depth_blocks
        size = self._product.positions * side.layout.plane * (blocks if side.is_shared else 1)
        return allocate(FLOAT32, size), allocate(INT64, blocks * side.outer_size * self._lines)

    def _outer_total(self, side: _Side) -> Dim:
        return self._product.rows if side is self._left else self._product.columns

    def _first_block(self, side: _Side, batch: Index, outer: Block) -> Index:
        """The number, within its arrays, of the first block along the depth."""
        count = ceiling(outer.total, outer.size)
        return (batch * count + outer.number) * self._depth_blocks if side.is_shared else Index()

    def _pack_all(self, side: _Side) -> tuple[Buffer, Buffer]:
        total, product = self._outer_total(side), self._product
        grid = product.batch, ceiling(total, side.outer_size), self._depth_blocks
        space = self._space(side, self._routine.temporary, grid[0] * grid[1])
        code = self._routine.stage(dims.product(grid))
        batch, outer, turn = unravel(code.task, grid)
        depth = Block(turn, self._blocking.depth, product.depth)
        self._pack(code, side, space, batch, Block(outer, side.outer_size, total), depth)
        return space

    def _block(
        self,
        code: Builder,
        side: _Side,
        space: tuple[Buffer, Buffer],
        batch: Index,
        outer: Block,
        depth: Block,
    ) -> Address:
        """Where a packed block is, after packing it unless an earlier stage has."""
        if not side.is_shared:
            self._pack(code, side, space, batch, outer, depth)
        return Address(space[0], self._start(side, batch, outer, depth))

    def _start(self, side: _Side, batch: Index, outer: Block, depth: Block) -> Index:
        number = self._first_block(side, batch, outer) + depth.number
        return number * (self._product.positions * side.layout.plane) if side.is_shared else Index()

    def _pack(
        self,
        code: Builder,
        side: _Side,
        space: tuple[Buffer, Buffer],
        batch: Index,
        outer: Block,
        depth: Block,
    ) -> None:
        start, (plane, offset) = self._start(side, batch, outer, depth), side.layout
        first_mark = (self._first_block(side, batch, outer) + depth.number) * outer.size

        def put(position: Index, row: Index, channel: Index, value: Scalar) -> None:
            place = offset(channel, row) if side.rows_are_depth else offset(row, channel)
            code.store(space[0], start + position * plane + place, value)

        def mark(row: Index, line: Index, bits: Scalar) -> None:
            code.store(space[1], (first_mark + row) * self._lines + line, bits)

        blocks = (depth, outer) if side.rows_are_depth else (outer, depth)
        packer = Packer(self._routine, self._vectors, code, side.factor)
        packer.pack(batch, *blocks, put, mark if side is self._left and self._lines else None)

    def _restore(
        self,
        code: Builder,
        batch: Index,
        rows: Block,
        columns: Block,
        held: Buffer,
        sums: _Layout,
        marks: tuple[Buffer, Index],
        epilogue: Epilogue | SplitEpilogue,
    ) -> None:
        vectors, result = self._vectors, self._factors.result
        shape, width = result.tensor.shape, odd_lines(int(columns.size))
        transform = TileTransform(code, vectors, [matrix.T for matrix in result.matrices])
        patch = code.local(FLOAT32, math.prod(result.cells) * width)
        for row in code.loop(rows.length):
            for column in vectors.covering(code, 0 if result.is_plain else columns.length):
                transform.apply(
                    lambda position: code.load(
                        held, position * sums.plane + sums.offset(row, column)
                    ),
                    lambda cell, value: code.store(patch, cell * width + column, value),
                )
            for line in code.loops(result.cells[:-1]):
                seen = self._cells_seen(code, *marks, row, line) if self._lines else None
                for last in code.loops(result.cells[-1:]):
                    cell = result.locate(batch, rows.at(row), line + last)
                    start = (
                        sums.offset(row, Index())
                        if result.is_plain
                        else ravel(line + last, result.cells) * width
                    )
                    for _ in code.when(cell.is_inside):
                        if seen is not None:
                            self._clear_unless(code, seen, last[0], Address(patch, start), columns)
                        for column in vectors.across(code, columns):
                            value = code.load(held if result.is_plain else patch, start + column)
                            offset = ravel(cell.indices(columns.at(column)), shape)
                            epilogue.take(offset, column, value)

    def _cells_seen(
        self, code: Builder, marks: Buffer, first_block: Index, row: Index, line: tuple[Index, ...]
    ) -> Scalar:
        """The marks of all lines of cells that the windows of one line of outputs cross."""
        crossed = np.ones((1, 1), INT64)
        for windows in self._factors.windows[:-1]:
            crossed = np.kron(crossed, windows)
        table, outputs = Buffer.table(-crossed), self._factors.result.cells[:-1]
        seen = code.variable(literal(0, INT64))
        for turn in code.loop(self._depth_blocks):
            start = ((first_block + turn) * self._blocking.rows + row) * self._lines
            lines = [
                code.load(marks, start + n) & table[ravel(line, outputs) * self._lines + n]
                for n in range(self._lines)
            ]
            code.assign(seen, reduce(or_, lines, code.read(seen)))
        return code.read(seen)

    def _clear_unless(
        self, code: Builder, seen: Scalar, output: Index, cell: Address, columns: Block
    ) -> None:
        """An output whose window is all zeros holds only what cancelling the other cells left."""
        windows = self._factors.windows[-1]
        table = Buffer.table(windows.astype(INT64) @ (1 << np.arange(windows.shape[1])))
        for _ in code.when((seen & table[output]).equals(0)):
            for column in self._vectors.covering(code, columns.length):
                code.store(cell.buffer, cell.index + column, 0)
