"""The processor's vectors, and loops over ranges in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

from gradir.ir import Dim, Index, Scalar
from gradir.ir.dims import ceil_divide
from gradir.ir.indices import IndexLike, Lane, PartialLane
from gradir.ir.scalars import all_of, call, not_negative, select
from gradir.ir.spans import content, estimate, is_at_most
from gradir.runtime.codegen.loops import Builder, FirstLane, Shuffle


class Block(NamedTuple):
    """One of the ranges of `size` that [0, total) is cut into. The last may be shorter."""

    number: Index
    size: Dim
    total: Dim

    @classmethod
    def whole(cls, total: Dim) -> Block:
        return cls(Index(), total, total)

    @property
    def start(self) -> Index:
        return self.number * self.size

    def at(self, position: Index) -> Index:
        """A position within the block, counted from the start of all."""
        index = self.start + position
        if isinstance(self.total, int):
            return index
        # Only its range can tell a reshape that the position stays within a row.
        first, lanes = index.uniform_part, index - index.uniform_part
        step = math.gcd(*map(content, (self.total, first.constant, *first.terms.values())))
        return (first // step).assumed(ceiling(self.total - lanes.high, step)) * step + lanes

    @property
    def length(self) -> Index:
        return (self.total - self.start).at_most(self.size)


@dataclass(frozen=True)
class Vectors:
    """The vector unit of a processor."""

    lanes: int
    """Of float32."""
    panel: int
    """How many vectors across a product's tile of sums fit the registers."""

    @property
    def lane(self) -> Index:
        return Index.of(Lane(self.lanes))

    def padded(self, count: Dim) -> Dim:
        return ceiling(count, self.lanes) * self.lanes

    def across(self, code: Builder, block: Block) -> Iterator[Index]:
        """The positions within a block, a vector at a time. Only the last block has a rest."""
        is_whole = is_at_most(block.total, block.size)
        assert is_whole or block.size % self.lanes == 0
        for vector in code.loop(block.length // self.lanes):
            yield vector * self.lanes + self.lane
        if rest := block.total % self.lanes:
            last = 0 if is_whole else (block.total - rest) // block.size
            is_due = all_of([not_negative(block.number - last), not_negative(Index(rest - 1))])
            for _ in code.when(is_due):
                lane = Lane(rest) if isinstance(rest, int) else PartialLane(rest, self.lanes)
                yield Index.of(lane) + (block.total - rest - last * block.size)

    def covering(self, code: Builder, length: IndexLike) -> Iterator[Index]:
        """Whole vectors, for arrays that are padded to them."""
        for vector in code.loop((Index.of(length) + (self.lanes - 1)) // self.lanes):
            yield vector * self.lanes + self.lane

    def masked(self, value: Scalar, position: Index, fill: Scalar) -> Scalar:
        """`value` in the lanes that `position` uses, and `fill` in the others."""
        last = (position - position.uniform_part).high
        return select(not_negative(last - self.lane), value, fill)

    def fold(self, vector: Scalar, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
        """All lanes as one value."""
        for distance in self._distances():
            partners = tuple(lane ^ distance for lane in range(self.lanes))
            vector = combine(vector, Shuffle(vector.dtype, (vector, vector), partners))
        return FirstLane(vector.dtype, (vector,))

    def transposed(self, vectors: Sequence[Scalar]) -> list[Scalar]:
        """A square of vectors, with lane j of vector i in lane i of vector j."""
        rows, n = list(vectors), self.lanes
        for distance in self._distances():  # swap the blocks of this size off the diagonal
            upper = tuple(n + lane - distance if lane & distance else lane for lane in range(n))
            lower = tuple(n + lane if lane & distance else lane + distance for lane in range(n))
            for first in (row for row in range(n) if not row & distance):
                pair = rows[first], rows[first + distance]
                rows[first] = Shuffle(pair[0].dtype, pair, upper)
                rows[first + distance] = Shuffle(pair[0].dtype, pair, lower)
        return rows

    def _distances(self) -> list[int]:
        return [self.lanes >> step for step in range(1, self.lanes.bit_length())]


def multiply_add(a: Scalar, b: Scalar | float, total: Scalar | None) -> Scalar:
    return a * b if total is None else call("fma", a, b, total)


@overload
def ceiling(total: int, size: int) -> int: ...
@overload
def ceiling(total: Dim, size: Dim) -> Dim: ...
def ceiling(total: Dim, size: Dim) -> Dim:
    """How many blocks of `size` cover `total`."""
    return 1 if total == size else ceil_divide(total, size)


def even_block(total: Dim, limit: int, step: int = 1) -> int:
    """A size of at most about `limit` that cuts `total` into nearly equal blocks."""
    typical = estimate(total)
    size = ceiling(ceiling(typical, ceiling(typical, limit)), step) * step
    return min(size, total) if isinstance(total, int) else size


def odd_lines(count: int) -> int:
    """Room for `count` floats in an odd number of cache lines, so that strides spread over sets."""
    return (ceiling(count, 16) | 1) * 16
