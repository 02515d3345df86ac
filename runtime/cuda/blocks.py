"""What the threads of a block do together: share out positions, and combine their values.

A thread that is past the end repeats the last position, and adds nothing to any sum. So there are
no branches, the compiler can start all loads early, and every thread reaches every barrier.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gradir.ir import Index, Scalar, Tensor
from gradir.ir.indices import Counter, Lane
from gradir.ir.scalars import all_of, not_negative, select
from gradir.runtime.codegen.evaluation import combined, identity_of
from gradir.runtime.codegen.loops import Builder, Intrinsic, Variable
from gradir.runtime.cuda.renderer import THREAD, THREADS, FromPartner, OneLane, Unrolled

WARP = 32
THREAD_INDEX = Index.of(THREAD)


class Position(NamedTuple):
    index: Index  # type: ignore[assignment]
    is_own: Scalar
    """False for a thread that only repeats another's position."""

    @classmethod
    def within(cls, index: Index, count: int) -> Position:
        return cls(index.at_most(count - 1), not_negative(count - 1 - index))

    def then(self, inner: Position, count: int) -> Position:
        """In row-major order, with an inner axis of this size."""
        return Position(self.index * count + inner.index, all_of([self.is_own, inner.is_own]))

    def lanes(self, lanes: int) -> Position:
        """From the number of a vector to those of its elements."""
        return Position(self.index * lanes + Index.of(Lane(lanes)), self.is_own)


def ceiling(count: int, step: int) -> int:
    return -(-count // step)


def turns(code: Builder, count: int, unroll: int) -> Iterator[Index]:
    """As `code.loop`, with up to `unroll` turns in flight."""
    if count == 1:
        yield Index()
        return
    loop = Unrolled(Counter(count), Index(count), [], min(unroll, count))
    with code.inside(loop, loop.body):
        yield Index.of(loop.counter)


def synchronize(code: Builder) -> None:
    code.emit(Intrinsic("__syncthreads", []))


def accumulators(code: Builder, reductions: Sequence[Tensor], lanes: int) -> dict[Tensor, Variable]:
    return {y: code.variable(identity_of(y), lanes) for y in reductions}


def accumulate(code: Builder, y: Tensor, total: Variable, term: Scalar, is_own: Scalar) -> None:
    code.assign(total, combined(y, code.read(total), select(is_own, term, identity_of(y))))


def across_neighbours(code: Builder, y: Tensor, total: Variable, threads: int) -> Scalar:
    """The reduction over the lanes of each run of `threads`, a power of two. All of them get it."""
    combine, own = partial(combined, y), code.read(total)
    lanes: list[Scalar] = [OneLane(y.dtype, (own,), lane) for lane in range(own.lanes)]
    value = reduce(combine, lanes)
    for bit in (1, 2, 4, 8, 16):
        if bit < threads:
            value = combine(value, code.variable(FromPartner(y.dtype, (value,), bit)))
    if threads <= WARP:
        return value
    by_warp, warps = code.local(y.dtype, THREADS // WARP), threads // WARP
    for _ in code.when(not_negative(0 - THREAD_INDEX % WARP)):
        code.store(by_warp, THREAD_INDEX // WARP, value)
    synchronize(code)
    return reduce(
        combine, [code.load(by_warp, THREAD_INDEX // threads * warps + n) for n in range(warps)]
    )


def down_columns(
    code: Builder, totals: Mapping[Tensor, Variable], width: int, lanes: int
) -> dict[Tensor, Scalar]:
    """With the threads in rows of `width`, reduces each column of lanes. Thread i gets column i."""
    results: dict[Tensor, Scalar] = {}
    columns, height = width * lanes, THREADS // width
    tiles = {
        dtype: code.local(dtype, THREADS * lanes)
        for dtype in dict.fromkeys(y.dtype for y in totals)
    }
    for y, total in totals.items():
        if results:
            synchronize(code)
        code.store(tiles[y.dtype], THREAD_INDEX * lanes + Index.of(Lane(lanes)), code.read(total))
        synchronize(code)
        column = code.variable(identity_of(y))
        for _ in code.when(not_negative(columns - 1 - THREAD_INDEX)):
            for row in turns(code, height, 16):
                term = code.load(tiles[y.dtype], row * columns + THREAD_INDEX)
                code.assign(column, combined(y, code.read(column), term))
        results[y] = code.read(column)
    return results
