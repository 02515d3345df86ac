"""The loop IR: functions of loops, stores and variables over the scalar expressions of the ops.

Expressions are pure, and a renderer computes each where a statement first needs it. Whatever may
change, a variable or an array that the function writes, is read by a statement of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradir.ir import Array, Dim, DType, Index, Scalar
from gradir.ir.indices import Counter, IndexLike
from gradir.ir.scalars import Indexed, Literal, literal
from gradir.ir.spans import is_at_most


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array."""

    dtype: DType
    size: Dim
    values: Array | None = None
    """The elements of a table that is part of the code."""

    @classmethod
    def table(cls, values: Array) -> Buffer:
        return cls(values.dtype, values.size, values.reshape(-1))

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: IndexLike) -> Scalar:
        """An element, if the function does not write this array. Else use `Builder.load`."""
        return Load(self.dtype, (), Index.of(index), self)


@dataclass(frozen=True, eq=False)
class Load(Indexed):
    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Variable(Scalar):
    """A register. It is pure, and may stand in expressions, only if it is never assigned to."""

    width: int

    @cached_property
    def lanes(self) -> int:
        return self.width


@dataclass(frozen=True, eq=False)
class Shuffle(Scalar):
    """Lanes of two whole vectors, which are numbered as if they were one."""

    picks: tuple[int, ...]

    @cached_property
    def lanes(self) -> int:
        return len(self.picks)


class FirstLane(Scalar):
    @cached_property
    def lanes(self) -> int:
        return 1


class AnyLane(FirstLane):
    """Whether a condition holds in some lane of a whole vector."""


class Statement:
    pass


@dataclass
class Declare(Statement):
    variable: Variable
    value: Scalar


@dataclass
class Assign(Statement):
    variable: Variable
    value: Scalar


@dataclass
class Store(Statement):
    """It writes as many lanes as the index has."""

    buffer: Buffer
    index: Index
    value: Scalar


@dataclass
class Loop(Statement):
    counter: Counter
    count: Index
    body: list[Statement]


@dataclass
class When(Statement):
    condition: Scalar
    """The same in all lanes."""
    body: list[Statement]


class Address(NamedTuple):
    buffer: Buffer
    index: Index  # type: ignore[assignment]


@dataclass
class Intrinsic(Statement):
    """A call to a routine that the renderer's prelude declares."""

    name: str
    arguments: Sequence[Address | IndexLike]


@dataclass
class Function:
    """Runs once for each task, in any order or all at once."""

    task: Counter
    body: list[Statement] = field(default_factory=list)
    locals: list[Buffer] = field(default_factory=list)
    """The arrays that each task has to itself. They start with any values."""


class Builder:
    """Appends statements to a function."""

    def __init__(self, tasks: Dim) -> None:
        self.function = Function(Counter(tasks))
        self.task = Index.of(self.function.task)
        self._block = self.function.body

    def emit(self, statement: Statement) -> None:
        self._block.append(statement)

    def local(self, dtype: DType, size: Dim) -> Buffer:
        self.function.locals.append(Buffer(dtype, size))
        return self.function.locals[-1]

    def variable(self, initial: Scalar, lanes: int | None = None) -> Variable:
        variable = Variable(initial.dtype, (), lanes or initial.lanes)
        self.emit(Declare(variable, initial))
        return variable

    def read(self, variable: Variable) -> Scalar:
        """Its present value."""
        return self.variable(variable)

    def assign(self, variable: Variable, value: Scalar) -> None:
        self.emit(Assign(variable, value))

    def load(self, buffer: Buffer, index: IndexLike) -> Scalar:
        """The present value of an element."""
        return self.variable(buffer[index])

    def store(self, buffer: Buffer, index: IndexLike, value: Scalar | float) -> None:
        scalar = value if isinstance(value, Scalar) else literal(value, buffer.dtype)
        assert scalar.dtype == buffer.dtype
        self.emit(Store(buffer, Index.of(index), scalar))

    def loop(self, count: IndexLike) -> Iterator[Index]:
        """Use it as `for i in code.loop(n)`: Python runs the body once, the function n times."""
        count = Index.of(count)
        if count == Index(1):
            yield Index()
        elif not is_at_most(count.high, 0):
            loop = Loop(Counter(count.high), count, [])
            with self.inside(loop, loop.body):
                yield Index.of(loop.counter)

    def loops(self, counts: Sequence[IndexLike]) -> Iterator[tuple[Index, ...]]:
        """Nested loops, the first outermost."""
        if not counts:
            yield ()
            return
        for first in self.loop(counts[0]):
            for others in self.loops(counts[1:]):
                yield (first, *others)

    def when(self, condition: Scalar) -> Iterator[None]:
        """Use it as `for _ in code.when(condition)`: a body that can never run is not built."""
        if not isinstance(condition, Literal):
            branch = When(condition, [])
            with self.inside(branch, branch.body):
                yield
        elif condition.value:
            yield

    @contextmanager
    def inside(self, statement: Statement, body: list[Statement]) -> Iterator[None]:
        self.emit(statement)
        outer, self._block = self._block, body
        yield
        self._block = outer
