"""The CUDA schedules: which thread of which block computes each member of a nest.

Nothing here depends on the GPU, so neither does the order of any sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from gradir.ir import Index, Tensor
from gradir.ir.dims import static_shape
from gradir.ir.indices import unravel
from gradir.ir.scalars import all_of, not_negative
from gradir.ops.shape import Transpose
from gradir.passes.fusion.nests import Domain, Level, Nest, is_reduction
from gradir.runtime.codegen.evaluation import Evaluator, Routine
from gradir.runtime.codegen.loops import Buffer, Builder, Variable
from gradir.runtime.cuda.blocks import (
    THREAD_INDEX,
    WARP,
    Position,
    accumulate,
    accumulators,
    across_neighbours,
    ceiling,
    down_columns,
    turns,
)
from gradir.runtime.cuda.renderer import ALIGNMENT, THREADS

LEAST_VECTORIZED = 4096
"""A smaller nest is all latency, and compiles several times faster with one lane."""
_BLOCKS = 792
"""Enough to fill a large GPU: six for each of 132 multiprocessors."""
_MOST_LANES = 8
_MOST_UNROLLED_NODES = 160
_LEAST_ROWS_PER_THREAD, _VECTORS_PER_THREAD = 8, 4
_TILE_BYTES = 256
"""Of a row, that one block of a column sum reads."""


def schedule(routine: Routine) -> int:
    """Add the nest's functions, and return how many lanes their vectors have."""
    nest = routine.nest
    if nest.reductions(Level.COLUMN):
        kind: type[_Schedule] = _Columns
    else:
        kind = _Rows if nest.reductions(Level.ROW) else _Elements
    plan = kind(routine)
    plan.visit()
    plan.finish()
    return plan.lanes


class _Schedule:
    """A first launch visits the domain. A second one finishes the blocks' partial reductions."""

    def __init__(self, routine: Routine) -> None:
        self.routine, self.nest = routine, routine.nest
        self.domain = Domain(*static_shape(routine.nest.domain))
        self.lanes = math.gcd(_widest_vector(self.nest), self.vectorized_length())
        self.unroll = max(min(_MOST_UNROLLED_NODES // len(self.nest.body.nodes), 4), 1)
        self.partials: dict[Tensor, Buffer] = {}

    def vectorized_length(self) -> int:
        """That of the runs of elements which a vector must not leave."""
        return self.domain.columns

    def visit(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        if self.nest.reductions(Level.TOTAL):
            self.finish_totals(self.routine.stage(1))

    def visit_element(
        self,
        code: Builder,
        values: Evaluator,
        at: Position,
        totals: Mapping[Tensor, Variable],
        sweep: int = 0,
    ) -> None:
        """Members of earlier sweeps are computed again where they are needed, but not stored."""
        for y in self.nest.at_level(Level.ELEMENT):
            if self.nest.sweeps[y] == sweep:
                values.compute(code, y, at.index)
            elif self.nest.sweeps[y] < sweep:
                values.recompute(y, at.index)
        for y, total in totals.items():
            if self.nest.sweeps[y] == sweep:
                accumulate(code, y, total, values.term(y, at.index), at.is_own)

    def store_totals(self, code: Builder, totals: Mapping[Tensor, Variable]) -> None:
        for y, total in totals.items():
            self.partials[y] = self.routine.temporary(y.dtype, code.function.task.extent)
            value = across_neighbours(code, y, total, THREADS)
            for _ in code.when(not_negative(0 - THREAD_INDEX)):
                code.store(self.partials[y], code.task, value)

    def finish_totals(self, code: Builder) -> None:
        reductions, values = self.nest.reductions(Level.TOTAL), Evaluator(self.routine)
        totals, count = accumulators(code, reductions, 1), int(self.partials[reductions[0]].size)
        for turn in turns(code, ceiling(count, THREADS), 8):
            at = Position.within(turn * THREADS + THREAD_INDEX, count)
            for y, total in totals.items():
                accumulate(code, y, total, self.partials[y][at.index], at.is_own)
        for y, total in totals.items():
            values.give(code, y, Index(), across_neighbours(code, y, total, THREADS))
        _compute_all(code, values, self.nest.at_level(Level.TOTAL), Index())


class _Elements(_Schedule):
    """Each thread takes a few vectors, and neighbouring threads take neighbouring ones."""

    def vectorized_length(self) -> int:
        return self.domain.size

    def visit(self) -> None:
        vectors = self.domain.size // self.lanes
        tiled = _transposed_axes(self.nest, self.lanes)
        if tiled:
            outer, height, width = tiled
            tiles = outer, ceiling(height, WARP), ceiling(width, THREADS // WARP)
            code, count = self.routine.stage(math.prod(tiles)), 1
        else:
            count = max(min(vectors // (THREADS * _BLOCKS), self.unroll), 1)
            code = self.routine.stage(ceiling(vectors, THREADS * count))
        totals = accumulators(code, self.nest.reductions(Level.TOTAL), self.lanes)
        for turn in turns(code, count, count):
            if tiled:
                at = _in_tile(unravel(code.task, tiles), height, width)
            else:
                at = Position.within((code.task * count + turn) * THREADS + THREAD_INDEX, vectors)
            self.visit_element(code, Evaluator(self.routine), at.lanes(self.lanes), totals)
        self.store_totals(code, totals)


class _Rows(_Schedule):
    """Up to a block of threads shares a row, and sweeps it once for each reduction in a chain.

    Later sweeps read the row again, from the cache.
    """

    def visit(self) -> None:
        nest, rows = self.nest, self.domain.groups * self.domain.rows
        vectors = self.domain.columns // self.lanes
        threads = _threads_for_row(rows, vectors)
        code, values = self.routine.stage(ceiling(rows * threads, THREADS)), Evaluator(self.routine)
        place, first = divmod(THREAD_INDEX, threads)
        row = Position.within(code.task * (THREADS // threads) + place, rows)
        totals = accumulators(code, nest.reductions(Level.TOTAL), self.lanes)
        for sweep in range(max(nest.sweeps.values()) + 1):
            due = [y for y in nest.at_level(Level.ROW) if nest.sweeps[y] == sweep]
            _compute_all(code, values, due, row.index)
            sums = accumulators(code, [y for y in due if is_reduction(y)], self.lanes)
            for turn in turns(
                code, ceiling(vectors, threads), 4 * self.unroll // min(self.lanes, 4)
            ):
                column, inner = Position.within(turn * threads + first, vectors), values.nested()
                at = row.then(column, vectors).lanes(self.lanes)
                self.visit_element(code, inner, at, totals, sweep)
                for y, total in sums.items():  # a repeated row must come to the same results
                    accumulate(code, y, total, inner.term(y, at.index), column.is_own)
            for y, total in sums.items():
                values.give(code, y, row.index, across_neighbours(code, y, total, threads))
        self.store_totals(code, totals)


class _Columns(_Schedule):
    """A thread keeps to one vector of columns, and a block takes a share of their rows."""

    def visit(self) -> None:
        (groups, rows, columns), lanes = self.domain, self.lanes
        vectors = columns // lanes
        width = _tile_width(vectors, _TILE_BYTES // lanes // _narrowest_element(self.nest))
        height, tiles = THREADS // width, ceiling(vectors, width)
        most_parts = ceiling(rows, height * _LEAST_ROWS_PER_THREAD)
        count = ceiling(rows, height * max(min(_BLOCKS // (groups * tiles), most_parts), 1))
        self.parts = ceiling(rows, height * count)
        code = self.routine.stage(groups * self.parts * tiles)
        group, part, tile = unravel(code.task, (groups, self.parts, tiles))
        down, across = divmod(THREAD_INDEX, width)
        place, column = (
            Position.within(down, height),
            Position.within(tile * width + across, vectors),
        )
        sums = accumulators(code, self.nest.reductions(Level.COLUMN), lanes)
        totals = accumulators(code, self.nest.reductions(Level.TOTAL), lanes)
        for turn in turns(code, count, self.unroll):
            row = Position.within((turn * self.parts + part) * height + place.index, rows)
            at = Position(group, place.is_own).then(row, rows).then(column, vectors)
            self.visit_element(code, Evaluator(self.routine), at.lanes(lanes), sums | totals)
        first = tile * (width * lanes)
        is_column = [not_negative(n - 1 - THREAD_INDEX) for n in (width * lanes, columns - first)]
        for y, value in down_columns(code, sums, width, lanes).items():
            self.partials[y] = self.routine.temporary(y.dtype, groups * self.parts * columns)
            for _ in code.when(all_of(is_column)):
                offset = (group * self.parts + part) * columns + first + THREAD_INDEX
                code.store(self.partials[y], offset, value)
        self.store_totals(code, totals)

    def finish(self) -> None:
        (groups, _, columns), parts = self.domain, self.parts
        height = min(_power_of_two(ceiling(parts, 8)), 64)
        width = THREADS // height
        code, values = self.routine.stage(ceiling(groups * columns, width)), Evaluator(self.routine)
        down, across = divmod(THREAD_INDEX, width)
        place = Position.within(code.task * width + across, groups * columns)
        group, column = divmod(place.index, columns)
        sums = accumulators(code, self.nest.reductions(Level.COLUMN), 1)
        for turn in turns(code, ceiling(parts, height), 16):
            part = Position.within(turn * height + down, parts)
            offset = (group * parts + part.index) * columns + column
            for y, total in sums.items():
                accumulate(code, y, total, self.partials[y][offset], part.is_own)
        finished = down_columns(code, sums, width, 1)
        for _ in code.when(not_negative(width - 1 - THREAD_INDEX)):
            for y, value in finished.items():
                values.give(code, y, place.index, value)
            _compute_all(code, values, self.nest.at_level(Level.COLUMN), place.index)
        if self.nest.reductions(Level.TOTAL):
            for _ in code.when(not_negative(0 - code.task)):
                self.finish_totals(code)


def _compute_all(code: Builder, values: Evaluator, members: Iterable[Tensor], at: Index) -> None:
    for y in members:
        if not is_reduction(y):
            values.compute(code, y, at)


def _narrowest_element(nest: Nest) -> int:
    """The bytes of an element, in the narrowest of the nest's large arrays."""
    arrays = [*nest.body.inputs.values(), *nest.results]
    large = (x for x in arrays if 4 * int(x.size) >= int(nest.domain.size))
    return max(min((x.dtype.itemsize for x in large), default=4), ALIGNMENT // _MOST_LANES)


def _widest_vector(nest: Nest) -> int:
    return ALIGNMENT // _narrowest_element(nest) if int(nest.domain.size) >= LEAST_VECTORIZED else 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _threads_for_row(rows: int, vectors: int) -> int:
    """A thread takes several vectors, unless there are too few rows to fill the GPU then."""
    filling = min(_BLOCKS * THREADS // rows, vectors // 2)
    return min(_power_of_two(max(ceiling(vectors, _VECTORS_PER_THREAD), filling)), THREADS)


def _tile_width(vectors: int, ideal: int) -> int:
    """How many threads stand side by side: a whole short row, or an even share of a long one."""
    return ceiling(vectors, max(vectors // ideal, 1))


def _transposed_axes(nest: Nest, lanes: int) -> tuple[int, int, int] | None:
    """The domain as (outer, height, vectors), if a source is contiguous along the height."""
    for node in nest.body.nodes:
        if isinstance(node.op, Transpose) and node.outputs[0].size == nest.domain.size:
            shape, order = static_shape(node.outputs[0].shape), node.op.order
            axis = order.index(len(order) - 1)
            vectors, rest = divmod(math.prod(shape[axis + 1 :]), lanes)
            if shape[axis] >= WARP and vectors >= THREADS // WARP and not rest:
                return math.prod(shape[:axis]), shape[axis], vectors
    return None


def _in_tile(tile: tuple[Index, ...], height: int, width: int) -> Position:
    """A block covers 32 x 8 vectors, and a warp 8 x 4, so both layouts move in whole sectors."""
    (outer, down, across), (top, left, row, column) = tile, unravel(THREAD_INDEX, (4, 2, 8, 4))
    vertical = Position.within(down * 32 + top * 8 + row, height)
    horizontal = Position.within(across * 8 + left * 4 + column, width)
    return Position(outer * height + vertical.index, vertical.is_own).then(horizontal, width)
