"""Index arithmetic for generated kernels: affine forms that know their range.

Ranges let most quotients and remainders cancel, so that a chain of reshapes and transposes comes
out as plain strides.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from gradir.ir.scalars import Scalar


class Atom:
    """A term of an index that is not affine in others. It lies in [0, extent)."""

    extent: int

    @property
    def lanes(self) -> int:
        """Over how many vector lanes its value varies; 1 if all lanes agree."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Counter(Atom):
    """A loop's variable, or the number of a task or a thread."""

    extent: int

    @property
    def lanes(self) -> int:
        return 1


@dataclass(frozen=True)
class Lane(Atom):
    """The position within a vector that has `extent` lanes in use."""

    extent: int

    @property
    def lanes(self) -> int:
        return self.extent


@dataclass(frozen=True)
class Derived(Atom):
    operand: Index
    extent: int

    @property
    def lanes(self) -> int:
        return self.operand.lanes


@dataclass(frozen=True)
class Quotient(Derived):
    divisor: int


class Remainder(Derived):
    """The operand modulo the extent."""


class Clamped(Derived):
    """The operand, or the nearest value in range."""


class Assumed(Derived):
    """The operand, which the code around has checked to be in range."""


@dataclass(frozen=True, eq=False)
class Computed(Atom):
    """An integer that was loaded or computed, clamped into range."""

    value: Scalar
    extent: int

    @property
    def lanes(self) -> int:
        return self.value.lanes


class Index:
    """A constant plus integer multiples of atoms."""

    def __init__(self, constant: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.constant = int(constant)
        self.terms = {a: n for a, n in (terms or {}).items() if n and a.extent > 1}

    @classmethod
    def of(cls, value: IndexLike | Atom) -> Index:
        if isinstance(value, Index):
            return value
        return cls(0, {value: 1}) if isinstance(value, Atom) else cls(value)

    @cached_property
    def low(self) -> int:
        return self.constant + sum(n * (a.extent - 1) for a, n in self.terms.items() if n < 0)

    @cached_property
    def high(self) -> int:
        """The greatest value that it may take."""
        return self.constant + sum(n * (a.extent - 1) for a, n in self.terms.items() if n > 0)

    @cached_property
    def lanes(self) -> int:
        return max((atom.lanes for atom in self.terms), default=1)

    @property
    def lane_stride(self) -> int | None:
        """The step from one lane to the next, if it is constant."""
        varying = [atom for atom in self.terms if atom.lanes > 1]
        if any(not isinstance(atom, Lane) for atom in varying):
            return None
        return sum(self.terms[atom] for atom in varying)

    @property
    def uniform_part(self) -> Index:
        """The terms that are the same in all lanes."""
        return Index(self.constant, {a: n for a, n in self.terms.items() if a.lanes == 1})

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Index(self.constant + other.constant, terms)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(self.constant * factor, {a: n * factor for a, n in self.terms.items()})

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        factors = {math.gcd(factor, divisor) for factor in rest.terms.values()}
        for factor in sorted(factors - {1}, reverse=True):
            coarse, fine = rest._split(factor)
            if fine.high < factor:
                quotient, remainder = divmod(coarse, divisor // factor)
                return whole + quotient, remainder * factor + fine
        quotient = Index.of(Quotient(rest, rest.high // divisor + 1, divisor))
        return whole + quotient, Index.of(Remainder(rest, divisor))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` of `whole * divisor + rest`, with `rest.low` in [0, divisor)."""
        whole = {a: n // divisor for a, n in self.terms.items() if n % divisor == 0}
        rest = Index(self.constant, {a: n for a, n in self.terms.items() if a not in whole})
        carry = rest.low // divisor
        return Index(carry, whole), rest + -carry * divisor

    def vector_step(self, size: int = 0) -> int:
        """The largest divisor of `size` whose quotient all lanes share, or else 1."""
        step = math.gcd(size, *self.uniform_part.terms.values())
        return step if self.lanes > 1 and step > 1 and (self // step).lanes == 1 else 1

    def confined(self, size: int) -> Index:
        """This index where it is in [0, size), and elsewhere some index that is."""
        if self.low >= 0 and self.high < size:
            return self
        if self.high < 0 or self.low >= size:
            return Index()
        step = self.vector_step(size)
        if step > 1:  # moving whole vectors keeps their lanes adjacent
            vector, lane = divmod(self, step)
            return vector.confined(size // step) * step + lane
        return Index.of(Clamped(self, size))

    def assumed(self, size: int) -> Index:
        """This index, for code that runs only where it is in [0, size)."""
        return self if self.low >= 0 and self.high < size else Index.of(Assumed(self, size))

    def at_most(self, limit: int) -> Index:
        """The lesser of `limit` and this index, which must not be negative."""
        if self.high <= limit:
            return self
        return Index(limit) if self.low >= limit else Index.of(Clamped(self, limit + 1))

    @cached_property
    def _key(self) -> tuple[int, frozenset[tuple[Atom, int]]]:
        return self.constant, frozenset(self.terms.items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index) or self._key != other._key:
            return False
        # Atoms share operands, so comparing each pair anew would take exponential time.
        other._key = self._key
        return True

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return " + ".join([*(f"{n} * {a}" for a, n in self.terms.items()), str(self.constant)])


IndexLike: TypeAlias = Index | int
Indices: TypeAlias = tuple[Index, ...]


def ravel(indices: Iterable[IndexLike], shape: Sequence[int]) -> Index:
    """The offset of an element in row-major order."""
    offset = Index()
    for index, size in zip(indices, shape, strict=True):
        offset = offset * size + index
    return _recombined(offset)


def unravel(offset: Index, shape: Sequence[int]) -> Indices:
    """The element at a row-major offset."""
    indices = []
    for size in reversed(shape[1:]):
        offset, index = divmod(offset, size)
        indices.append(index)
    return (offset, *reversed(indices)) if shape else ()


def _recombined(index: Index) -> Index:
    """`index` with each `x // d * d + x % d` replaced by `x`."""
    for atom, factor in index.terms.items():
        if isinstance(atom, Remainder):
            quotient = Quotient(atom.operand, atom.operand.high // atom.extent + 1, atom.extent)
            if index.terms.get(quotient) == factor * atom.extent:
                others = {a: n for a, n in index.terms.items() if a not in (atom, quotient)}
                return _recombined(Index(index.constant, others) + atom.operand * factor)
    return index
