"""Index arithmetic for generated kernels: affine forms that know their range.

Ranges let most quotients and remainders cancel, so that a chain of reshapes and transposes comes
out as plain strides. In a dynamic plan, coefficients and ranges are formulas in its sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from gradir.ir.dims import Dim, Symbolic, max_dim
from gradir.ir.spans import common_divisor, content, divided, estimate, is_at_most, is_less

if TYPE_CHECKING:
    from gradir.ir.scalars import Scalar


class Atom:
    """A term of an index that is not affine in others. It lies in [0, extent)."""

    extent: Dim

    @property
    def lanes(self) -> int:
        """Over how many vector lanes its value varies; 1 if all lanes agree."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Counter(Atom):
    """A loop's variable, or the number of a task or a thread."""

    extent: Dim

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
class PartialLane(Atom):
    """The same where only a run knows `extent`. The other lanes repeat the last one in use."""

    extent: Dim
    width: int

    @property
    def lanes(self) -> int:
        return self.width


@dataclass(frozen=True)
class Derived(Atom):
    operand: Index
    extent: Dim

    @property
    def lanes(self) -> int:
        return self.operand.lanes


@dataclass(frozen=True)
class Quotient(Derived):
    divisor: Dim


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
    extent: Dim

    @property
    def lanes(self) -> int:
        return self.value.lanes


class Index:
    """A constant plus integer multiples of atoms."""

    def __init__(self, constant: Dim = 0, terms: Mapping[Atom, Dim] | None = None) -> None:
        self.constant = constant if isinstance(constant, Symbolic) else int(constant)
        self.terms = {a: n for a, n in (terms or {}).items() if n and not is_at_most(a.extent, 1)}

    @classmethod
    def of(cls, value: IndexLike | Atom) -> Index:
        if isinstance(value, Index):
            return value
        return cls(0, {value: 1}) if isinstance(value, Atom) else cls(value)

    @cached_property
    def low(self) -> Dim:
        return self.constant + sum(_below_zero(n) * (a.extent - 1) for a, n in self.terms.items())

    @cached_property
    def high(self) -> Dim:
        """The greatest value that it may take."""
        return self.constant + sum(_above_zero(n) * (a.extent - 1) for a, n in self.terms.items())

    def lies_within(self, size: Dim) -> bool:
        """Whether it is surely in [0, size)."""
        return is_at_most(0, self.low) and is_less(self.high, size)

    @cached_property
    def lanes(self) -> int:
        return max((atom.lanes for atom in self.terms), default=1)

    @property
    def lane_stride(self) -> Dim | None:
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

    def __mul__(self, factor: Dim) -> Index:
        if factor == 1:
            return self
        return Index(self.constant * factor, {a: n * factor for a, n in self.terms.items()})

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: Dim) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: Dim) -> Index:
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: Dim) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if is_less(rest.high, divisor):
            return whole, rest
        factors = dict.fromkeys(common_divisor(factor, divisor) for factor in rest.terms.values())
        for factor in sorted((n for n in factors if n != 1), key=estimate, reverse=True):
            coarse, fine = rest._split(factor)
            if is_less(fine.high, factor):
                quotient, remainder = divmod(coarse, divisor // factor)
                return whole + quotient, remainder * factor + fine
        return whole + Index.of(_quotient(rest, divisor)), Index.of(Remainder(rest, divisor))

    def _split(self, divisor: Dim) -> tuple[Index, Index]:
        """`whole` and `rest` of `whole * divisor + rest`, with `rest` small but never negative."""
        parts = {atom: divided(n, divisor) for atom, n in self.terms.items()}
        whole = {atom: part for atom, part in parts.items() if part is not None}
        rest = Index(self.constant, {a: n for a, n in self.terms.items() if a not in whole})
        carry = _carry(rest.low, divisor)
        return Index(carry, whole), rest + -carry * divisor

    def vector_step(self, size: Dim = 0) -> int:
        """The largest divisor of `size` whose quotient all lanes share, or else 1."""
        step = math.gcd(*map(content, (size, *self.uniform_part.terms.values())))
        return step if self.lanes > 1 and step > 1 and (self // step).lanes == 1 else 1

    def confined(self, size: Dim) -> Index:
        """This index where it is in [0, size), and elsewhere some index that is."""
        if self.lies_within(size):
            return self
        if is_less(self.high, 0) or is_at_most(size, self.low):
            return Index()
        step = self.vector_step(size)
        if step > 1:  # moving whole vectors keeps their lanes adjacent
            vector, lane = divmod(self, step)
            return vector.confined(size // step) * step + lane
        return Index.of(Clamped(self, size))

    def assumed(self, size: Dim) -> Index:
        """This index, for code that runs only where it is in [0, size)."""
        return self if self.lies_within(size) else Index.of(Assumed(self, size))

    def at_most(self, limit: Dim) -> Index:
        """The lesser of `limit` and this index, which must not be negative."""
        if is_at_most(self.high, limit):
            return self
        return Index(limit) if is_at_most(limit, self.low) else Index.of(Clamped(self, limit + 1))

    @cached_property
    def _key(self) -> tuple[Dim, frozenset[tuple[Atom, Dim]]]:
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


IndexLike: TypeAlias = Index | Dim
Indices: TypeAlias = tuple[Index, ...]


def ravel(indices: Iterable[IndexLike], shape: Sequence[Dim]) -> Index:
    """The offset of an element in row-major order."""
    offset = Index()
    for index, size in zip(indices, shape, strict=True):
        offset = offset * size + index
    return _recombined(offset)


def unravel(offset: Index, shape: Sequence[Dim]) -> Indices:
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
            quotient = _quotient(atom.operand, atom.extent)
            if index.terms.get(quotient) == factor * atom.extent:
                others = {a: n for a, n in index.terms.items() if a not in (atom, quotient)}
                return _recombined(Index(index.constant, others) + atom.operand * factor)
    return index


def _quotient(operand: Index, divisor: Dim) -> Quotient:
    extent = divided(operand.high + 1, divisor) or operand.high // divisor + 1
    return Quotient(operand, extent, divisor)


def _carry(low: Dim, divisor: Dim) -> Dim:
    """At most `low // divisor`, and no formula that would hide a simpler one."""
    if isinstance(low, int) and isinstance(divisor, int):
        return low // divisor
    if (exact := divided(low, divisor)) is not None:
        return exact
    terms = (
        [Symbolic((term,)) for term in low.terms if term[0]] if isinstance(low, Symbolic) else []
    )
    for carry in (sum(divided(term, divisor) or 0 for term in terms), 0):
        if is_at_most(carry * divisor, low):
            return carry
    return low // divisor


def _above_zero(factor: Dim) -> Dim:
    if is_at_most(0, factor):
        return factor
    return 0 if is_at_most(factor, 0) else max_dim(factor, 0)


def _below_zero(factor: Dim) -> Dim:
    return factor - _above_zero(factor)
