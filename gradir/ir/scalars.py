"""Scalar expressions, in which an op says what one element of its result is.

They are the pure part of the loop IR. A value that depends on a vector lane stands for all lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from typing import TypeAlias

from gradir.ir.dims import Dim, Shape, Symbolic
from gradir.ir.indices import Computed, Index, IndexLike, Indices
from gradir.ir.spans import is_at_most, is_less
from gradir.ir.types import BOOL, INT64, DType


@dataclass(frozen=True, eq=False)
class Scalar:
    """A typed value, with Python's operators. Both operands of one have the same type."""

    dtype: DType
    operands: tuple[Scalar, ...]

    @cached_property
    def lanes(self) -> int:
        """Over how many vector lanes its value varies; 1 if all lanes agree."""
        return max((operand.lanes for operand in self.operands), default=1)

    def astype(self, dtype: DType) -> Scalar:
        return self if dtype == self.dtype else Convert(dtype, (self,))

    def like(self, value: ScalarLike) -> Scalar:
        """`value` itself, or a literal or a size of this one's type."""
        if isinstance(value, Symbolic):
            return index_value(Index(value)).astype(self.dtype)
        return value if isinstance(value, Scalar) else literal(value, self.dtype)

    def equals(self, other: ScalarLike) -> Scalar:
        return Binary(BOOL, (self, self.like(other)), "==")

    def as_index(self, size: Dim) -> Index:
        """This integer as a position along an axis, counted from the end if it is negative."""
        return Index.of(Computed(select(self < 0, self + size, self), size))

    def _binary(self, symbol: str, other: ScalarLike) -> Scalar:
        return Binary(self.dtype, (self, self.like(other)), symbol)

    def __add__(self, other: ScalarLike) -> Scalar:
        return self._binary("+", other)

    def __sub__(self, other: ScalarLike) -> Scalar:
        return self._binary("-", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: ScalarLike) -> Scalar:
        return self._binary("*", other)

    def __truediv__(self, other: ScalarLike) -> Scalar:
        return self._binary("/", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def __and__(self, other: ScalarLike) -> Scalar:
        return self._binary("&", other)

    def __or__(self, other: ScalarLike) -> Scalar:
        return self._binary("|", other)

    def __xor__(self, other: ScalarLike) -> Scalar:
        return self._binary("^", other)

    def __lshift__(self, other: ScalarLike) -> Scalar:
        return self._binary("<<", other)

    def __rshift__(self, other: ScalarLike) -> Scalar:
        return self._binary(">>", other)

    def __lt__(self, other: ScalarLike) -> Scalar:
        return Binary(BOOL, (self, self.like(other)), "<")

    def __le__(self, other: ScalarLike) -> Scalar:
        return Binary(BOOL, (self, self.like(other)), "<=")

    def __gt__(self, other: ScalarLike) -> Scalar:
        return self.like(other) < self

    def __neg__(self) -> Scalar:
        return Negate(self.dtype, (self,))

    def __invert__(self) -> Scalar:
        return literal(not self.value, BOOL) if isinstance(self, Literal) else self ^ True


ScalarLike: TypeAlias = Scalar | float | Symbolic


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    value: float


@dataclass(frozen=True, eq=False)
class Indexed(Scalar):
    """A value that depends on an index."""

    index: Index

    @cached_property
    def lanes(self) -> int:
        return self.index.lanes


class IndexValue(Indexed):
    """The index as an integer."""


class NotNegative(Indexed):
    """Whether the index is at least 0."""


class Convert(Scalar):
    """The operand in another type. A half type rounds, though a register holds it as float32."""


class Negate(Scalar):
    pass


class Select(Scalar):
    """The second operand where the first holds, else the third."""


@dataclass(frozen=True, eq=False)
class Binary(Scalar):
    symbol: str
    """C's operator."""


@dataclass(frozen=True, eq=False)
class Call(Scalar):
    function: str
    """The name of the double-precision function in C's math library."""


@dataclass(frozen=True)
class Operand:
    """A tensor as an op's `element` sees it: its elements can be asked for by index."""

    dtype: DType
    shape: Shape
    read: Callable[[Indices], Scalar]

    def __getitem__(self, indices: Iterable[IndexLike]) -> Scalar:
        return self.read(tuple(map(Index.of, indices)))

    def broadcast(self, indices: Indices) -> Scalar:
        """The element that broadcasting puts at `indices` of a larger tensor."""
        own = indices[len(indices) - len(self.shape) :]
        return self[(0 if size == 1 else i for i, size in zip(own, self.shape, strict=True))]

    def padded(self, indices: Iterable[Index], fill: ScalarLike = 0) -> Scalar:
        """The element at `indices`, or `fill` if they lie outside."""
        axes = list(zip(indices, self.shape, strict=True))
        inside = all_of(within(index, size) for index, size in axes)
        return select(inside, self[(index.confined(size) for index, size in axes)], fill)


def literal(value: float, dtype: DType) -> Scalar:
    return Literal(dtype, (), dtype.type(value).item())


def index_value(index: Index) -> Scalar:
    if index.terms or isinstance(index.constant, Symbolic):
        return IndexValue(INT64, (), index)
    return literal(index.constant, INT64)


def select(condition: Scalar, a: Scalar, b: ScalarLike) -> Scalar:
    if isinstance(condition, Literal):
        return a if condition.value else a.like(b)
    return Select(a.dtype, (condition, a, a.like(b)))


def call(function: str, x: Scalar, *others: ScalarLike) -> Scalar:
    return Call(x.dtype, (x, *map(x.like, others)), function)


def library_function(name: str) -> Callable[..., Scalar]:
    """The `expression` method of an op that C's math library has under this name."""
    return lambda op, *operands: call(name, *operands)


def greater_of(a: Scalar, b: ScalarLike) -> Scalar:
    """The maximum, which is NaN if either is."""
    b = a.like(b)
    larger = select(a < b, b, a)
    return larger if _is_number(b) else select(b.equals(b), larger, b)


def lesser_of(a: Scalar, b: ScalarLike) -> Scalar:
    """The minimum, which is NaN if either is."""
    b = a.like(b)
    smaller = select(b < a, b, a)
    return smaller if _is_number(b) else select(b.equals(b), smaller, b)


def not_negative(index: Index) -> Scalar:
    if (always := is_at_most(0, index.low)) or is_less(index.high, 0):
        return literal(always, BOOL)
    return NotNegative(BOOL, (), index // index.vector_step())


def within(index: Index, size: Dim) -> Scalar:
    """Whether `index` is in [0, size)."""
    return all_of([not_negative(index), not_negative(size - 1 - index)])


def all_of(conditions: Iterable[Scalar]) -> Scalar:
    undecided = []
    for condition in conditions:
        if not isinstance(condition, Literal):
            undecided.append(condition)
        elif not condition.value:
            return condition
    return reduce(and_, undecided) if undecided else literal(True, BOOL)


def _is_number(x: Scalar) -> bool:
    """Whether `x` is surely not NaN."""
    return x.dtype.kind in "biu" or (isinstance(x, Literal) and x.value == x.value)
