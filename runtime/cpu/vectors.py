"""The processor's vectors, and loops over ranges in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradir.ir import Index, Scalar
from gradir.ir.indices import IndexLike, Lane
from gradir.ir.scalars import call, not_negative, select
from gradir.runtime.codegen.loops import Builder, FirstLane, Shuffle


class Block(NamedTuple):
    """One of the ranges of `size` that [0, total) is cut into. The last may be shorter."""

    number: Index
    size: int
    total: int

    @classmethod
    def whole(cls, total: int) -> Block:
        return cls(Index(), total, total)

    @property
    def start(self) -> Index:
        return self.number * self.size

    def at(self, position: Index) -> Index:
        """A position within the block, counted from the start of all."""
        return self.start + position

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

    def padded(self, count: int) -> int:
        return ceiling(count, self.lanes) * self.lanes

    def across(self, code: Builder, block: Block) -> Iterator[Index]:
        """The positions within a block, a vector at a time. Only the last block has a rest."""
        assert block.size % self.lanes == 0 or block.size >= block.total
        for vector in code.loop(block.length // self.lanes):
            yield vector * self.lanes + self.lane
        if rest := block.total % self.lanes:
            last, start = divmod(block.total - rest, block.size)
            for _ in code.when(not_negative(block.number - last)):
                yield Index.of(Lane(rest)) + start

    def covering(self, code: Builder, length: IndexLike) -> Iterator[Index]:
        """Whole vectors, for arrays that are padded to them."""
        for vector in code.loop((Index.of(length) + (self.lanes - 1)) // self.lanes):
            yield vector * self.lanes + self.lane

    def masked(self, value: Scalar, position: Index, fill: Scalar) -> Scalar:
        """`value` in the lanes that `position` uses, and `fill` in the others."""
        return select(not_negative(position.lanes - 1 - self.lane), value, fill)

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


def ceiling(total: int, size: int) -> int:
    """How many blocks of `size` cover `total`."""
    return -(-total // size)


def odd_lines(count: int) -> int:
    """Room for `count` floats in an odd number of cache lines, so that strides spread over sets."""
    return (ceiling(count, 16) | 1) * 16
