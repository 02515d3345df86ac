"""What becomes of the elements that an anchor's schedule computes."""

from __future__ import annotations

from functools import reduce
from operator import add

from gradir.ir import FLOAT32, Dim, Index, Scalar
from gradir.ir.indices import IndexLike
from gradir.passes.fusion.nests import Level
from gradir.runtime.codegen.evaluation import Evaluator, Routine
from gradir.runtime.codegen.loops import Address, Builder
from gradir.runtime.cpu.pointwise import schedule_pointwise
from gradir.runtime.cpu.prefetching import loads_in, prefetch
from gradir.runtime.cpu.sums import Sums
from gradir.runtime.cpu.vectors import Block, Vectors


class Epilogue:
    """The other members of the nest, computed from each element while it is in a register."""

    def __init__(
        self,
        routine: Routine,
        vectors: Vectors,
        code: Builder,
        shares: Dim,
        columns: Block,
        ahead: Dim,
    ) -> None:
        """`ahead` is how far to prefetch, in elements."""
        self._routine, self._code, self._ahead = routine, code, ahead
        self._sums = Sums(routine, vectors, code, shares, columns)

    def take(self, offset: Index, column: Index, value: Scalar) -> None:
        """The anchor's element at `offset`, which is in this column of the task's block."""
        routine, code = self._routine, self._code
        nest, values = routine.nest, Evaluator(routine)
        anchor, *others = nest.at_level(Level.ELEMENT)
        values.give(code, anchor, offset, value)
        for member in others:
            values.compute(code, member, offset)
        reductions = nest.reductions(Level.COLUMN, Level.TOTAL)
        self._sums.add(values, offset, column, reductions)
        read = loads_in([*values.members.values(), *(values.term(y, offset) for y in reductions)])
        written = (Address(buffer, offset) for buffer in routine.results.values())
        prefetch(code, [*read, *written], nest.domain.size, self._ahead)

    def finish(self, share: Index, first_column: IndexLike = 0) -> None:
        self._sums.finish(share, first_column)


class SplitEpilogue:
    """For tasks that each compute one of `parts` terms of the elements. A later stage adds them."""

    def __init__(
        self, routine: Routine, vectors: Vectors, code: Builder, parts: int, part: Index
    ) -> None:
        self._routine, self._vectors, self._code = routine, vectors, code
        self._parts, self._part, self._size = parts, part, routine.nest.domain.size
        self._terms = routine.temporary(FLOAT32, parts * self._size)

    def take(self, offset: Index, column: Index, value: Scalar) -> None:
        self._code.store(self._terms, self._part * self._size + offset, value)

    def finish(self, share: Index, first_column: IndexLike = 0) -> None:
        def total(offset: Index) -> Scalar:
            terms = (self._terms[offset + part * self._size] for part in range(self._parts))
            result: Scalar = reduce(add, terms)
            return result

        schedule_pointwise(self._routine, self._vectors, total)
