"""Packs a block of a product's operand: reads its tiles, and transforms them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from gradir.ir import FLOAT32, INT64, Dim, Index, Indices, Scalar
from gradir.ir.indices import Counter, IndexLike, ravel
from gradir.ir.scalars import index_value, literal
from gradir.ir.spans import estimate
from gradir.runtime.codegen.evaluation import Evaluator, Routine
from gradir.runtime.codegen.loops import AnyLane, Builder
from gradir.runtime.cpu.factors import Factor
from gradir.runtime.cpu.prefetching import loads_in, prefetch
from gradir.runtime.cpu.transforms import TileTransform
from gradir.runtime.cpu.vectors import Block, Vectors, odd_lines

Put: TypeAlias = Callable[[Index, Index, Index, Scalar], None]
"""Takes a position, a row and a channel within the block, and the value there."""
Mark: TypeAlias = Callable[[Index, Index, Scalar], None]
"""Takes a row, a line of its tile, and a bit for each cell of the line that is not all zeros."""


class Packer:
    """Reads a block of a factor, computing whatever was fused into it, and transforms its tiles."""

    def __init__(self, routine: Routine, vectors: Vectors, code: Builder, factor: Factor) -> None:
        self._routine, self._vectors, self._code, self._factor = routine, vectors, code, factor

    def pack(
        self, batch: Index, rows: Block, channels: Block, put: Put, mark: Mark | None = None
    ) -> None:
        """The lanes beyond the last channel get any finite value."""
        code, vectors, factor = self._code, self._vectors, self._factor
        turns = mark is None and runs_along_rows(self._routine, vectors, factor)
        cells, width = math.prod(factor.cells), odd_lines(int(channels.size))
        patch = code.local(FLOAT32, cells * width * (vectors.lanes if turns else 1))
        transform = TileTransform(code, vectors, factor.matrices)

        def stage(first: Index, row: IndexLike, cell: Index, channel: Index, value: Scalar) -> None:
            if factor.is_plain:
                put(Index(), first + row, channel, value)
            else:
                code.store(patch, (cell + row * cells) * width + channel, value)

        def spread(first: Index, row: Index) -> None:
            for channel in vectors.covering(code, channels.length):
                transform.apply(
                    lambda cell: code.load(patch, (cell + row * cells) * width + channel),
                    lambda position, value: put(position, first + row, channel, value),
                )

        if turns:
            for lanes in vectors.across(code, rows):
                self._stage_turned(batch, rows, lanes, channels, stage)
                for row in code.loop(0 if factor.is_plain else lanes.lanes):
                    spread(lanes.uniform_part, row)
        else:
            for row in code.loop(rows.length):
                self._stage(batch, rows, row, channels, stage, mark)
                if not factor.is_plain:
                    spread(row, Index())

    def _stage(
        self,
        batch: Index,
        rows: Block,
        row: Index,
        channels: Block,
        stage: Callable[..., None],
        mark: Mark | None,
    ) -> None:
        code, vectors, factor = self._code, self._vectors, self._factor
        ahead = factor.lookahead(channels.size)
        zero, lines = literal(0, FLOAT32), factor.cells[:-1]
        for line in code.loops(lines):
            bits = code.variable(literal(0, INT64))
            for last in code.loops(factor.cells[-1:]):
                number = ravel(line + last, factor.cells)
                cell = factor.locate(batch, rows.at(row), line + last)
                for _ in code.when(cell.is_inside):
                    seen = code.variable(zero.equals(1), vectors.lanes)
                    for channel in vectors.across(code, channels):
                        value = self._read(cell.indices(channels.at(channel)), ahead)
                        value = vectors.masked(value, channel, zero)
                        stage(row, 0, number, channel.uniform_part + vectors.lane, value)
                        if mark:
                            code.assign(seen, code.read(seen) | ~value.equals(0))
                    if mark:
                        bit = AnyLane(seen.dtype, (code.read(seen),)).astype(INT64)
                        code.assign(bits, code.read(bits) | bit << index_value(last[0]))
                for _ in code.when(~cell.is_inside):
                    for channel in vectors.covering(code, channels.length):
                        stage(row, 0, number, channel, zero)
            if mark:
                mark(row, ravel(line, lines), code.read(bits))

    def _stage_turned(
        self, batch: Index, rows: Block, lanes: Index, channels: Block, stage: Callable[..., None]
    ) -> None:
        """Read vectors along the rows, a square at a time, and transpose it in registers."""
        code, vectors, factor = self._code, self._vectors, self._factor
        for position in code.loops(factor.cells):
            cell = factor.locate(batch, rows.at(lanes), position)
            for channel in vectors.covering(code, channels.length):
                first = channels.start + channel.uniform_part
                square = [
                    self._read(cell.indices((first + lane).at_most(channels.total - 1)), 32)
                    for lane in range(vectors.lanes)
                ]
                square = [vectors.masked(value, lanes, value.like(0)) for value in square]
                for row, value in enumerate(vectors.transposed(square)[: lanes.lanes]):
                    stage(lanes.uniform_part, row, ravel(position, factor.cells), channel, value)

    def _read(self, indices: Indices, ahead: Dim) -> Scalar:
        value = Evaluator(self._routine).read(self._factor.tensor, indices)
        prefetch(self._code, loads_in([value]), self._factor.tensor.size, ahead)
        return value


def element_of(
    routine: Routine, factor: Factor, batch: Index, row: Index, channel: Index
) -> Scalar:
    """The expression for an element of the first cell, to see how the factor lies in memory."""
    cell = factor.locate(batch, row, (Index(),) * len(factor.cells))
    return Evaluator(routine).read(factor.tensor, cell.indices(channel))


def runs_along_rows(routine: Routine, vectors: Vectors, factor: Factor) -> bool:
    """Whether vectors along the rows need fewer gathers than those along the channels."""

    def gathers(factor: Factor) -> int:
        start = Index.of(Counter(factor.channels // vectors.lanes)) * vectors.lanes
        vector = Block.whole(factor.channels).at(start + vectors.lane)
        value = element_of(routine, factor, Index(), Index.of(Counter(factor.rows)), vector)
        return sum(load.index.lane_stride not in (0, 1) for load in loads_in([value]))

    can_turn = estimate(factor.rows) >= vectors.lanes and factor.is_dense
    return can_turn and gathers(factor.transposed()) < gathers(factor)
