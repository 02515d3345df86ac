"""Sizes of axes: integers, or canonical expressions over names.

An expression is a polynomial with integer coefficients over a few kinds of atom, and means what
Python's integers would give. Equal sizes nearly always get equal expressions, so `==` is the shape
check.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradir.ir.errors import ShapeError

if TYPE_CHECKING:
    from gradir.ir.tensor import Tensor

EXACT_DENOMINATOR = 1 << 10
"""A size times a float with at most this denominator is taken to need no rounding."""
_MOST_TRIED = 1 << 16
"""A formula in a name with so few values is judged by trying them all."""


class Span(NamedTuple):
    """The values for which a dynamic plan is made."""

    least: int
    typical: int
    most: int


@dataclass(frozen=True)
class Name:
    """A size that an input, or a node with a data-dependent result, binds at run time."""

    text: str
    least: int = field(default=1, compare=False)
    # Lets a graph that uses the size but not the values, such as d sum(x)/dx, still find x.
    binders: list[Tensor] = field(default_factory=list, compare=False, repr=False)
    span: Span | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Quotient:
    """A floor division that does not simplify. Either operand may be negative."""

    numerator: Dim
    denominator: Dim

    @cached_property
    def is_unsigned(self) -> bool:
        """Whether both operands are provably at least 0."""
        return never_negative(self.numerator) and never_negative(self.denominator)

    def __str__(self) -> str:
        return f"({_operand_text(self.numerator)}//{_operand_text(self.denominator)})"


@dataclass(frozen=True)
class PositivePart:
    """max(operand, 0), from which every minimum and maximum is made."""

    operand: Symbolic

    def __str__(self) -> str:
        return f"max({self.operand}, 0)"


@dataclass(frozen=True)
class Scaled:
    """operand * factor, rounded to the factor's float type and then towards 0.

    The factor is positive. No fraction can stand in for it: in float32, 90 * 1.3 is below 117
    although 10 * 1.3 is 13.
    """

    operand: Symbolic
    factor: np.floating

    def __str__(self) -> str:
        return f"int({_operand_text(self.operand)}*{self.factor!s})"


Atom: TypeAlias = Name | Quotient | PositivePart | Scaled
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


@dataclass(frozen=True)
class Symbolic:
    """A size that is not known until run time. It supports +, -, *, // and %."""

    terms: tuple[Term, ...]

    @cached_property
    def names(self) -> frozenset[Name]:
        return frozenset(
            name for monomial, _ in self.terms for atom in monomial for name in _names_in(atom)
        )

    @property
    def name(self) -> Name | None:
        """The name, if the expression is nothing more."""
        match self.terms:
            case [[[Name() as name], 1]]:
                return name
        return None

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *_terms(other)]) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if isinstance(other, int) and other:  # the terms stay distinct, and in their order
            return self if other == 1 else Symbolic(tuple((m, a * other) for m, a in self.terms))
        return _collect(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __index__(self) -> int:
        raise ShapeError(f"a fixed size is needed here, but {self} is known only at run time")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Remembered, since all arithmetic sorts atoms by their text."""
        text = " + ".join(_term_text(*term) for term in self.terms).replace("+ -", "- ")
        match self.terms:
            case [[[Quotient()], 1]]:
                return text[1:-1]
        return text


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]
DimLike: TypeAlias = SupportsIndex | str


def as_dim(size: DimLike) -> Dim:
    """A string is the name of a size; anything else must be an integer or a dim."""
    if isinstance(size, Symbolic):
        return size
    if isinstance(size, str) and size:
        return dim_of(Name(size))
    try:
        return operator.index(size)  # type: ignore[arg-type]
    except TypeError:
        raise ShapeError(
            f"a size must be an integer or a name, not {size!r}",
            hint='name a size that varies, as in ("batch", 784)',
        ) from None


def as_shape(sizes: DimLike | Iterable[DimLike]) -> Shape:
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        return (as_dim(sizes),)
    return tuple(as_dim(size) for size in sizes)


def data_dependent_dim(name: str) -> Symbolic:
    """A size, possibly 0, that is bound by the first node whose result has it as an axis."""
    return dim_of(Name(name, least=0))


def static_shape(shape: Iterable[Dim]) -> tuple[int, ...]:
    """A shape that has no named sizes, as integers."""
    return tuple(map(int, shape))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_divide(numerator: Dim, denominator: Dim) -> Dim:
    return (numerator + denominator - 1) // denominator


def max_dim(a: Dim, b: Dim) -> Dim:
    return b + _positive_part(a - b)


def min_dim(a: Dim, b: Dim) -> Dim:
    return a - _positive_part(a - b)


def scale_dim(dim: Dim, factor: np.floating) -> Dim:
    """int(dim * factor), for a positive factor, with the product taken in that factor's type."""
    numerator, denominator = factor.as_integer_ratio()
    if isinstance(dim, int):
        return int(type(factor)(dim) * factor)
    if denominator <= EXACT_DENOMINATOR and never_negative(dim):
        return dim * numerator // denominator
    return dim_of(Scaled(dim, factor))


def never_negative(dim: Dim) -> bool:
    """Whether `dim` is provably at least 0."""
    if _has_positive_terms(dim):
        return True
    values = values_in_span(dim) if isinstance(dim, Symbolic) else None
    return values is not None and bool(values.min() >= 0)


def values_in_span(dim: Symbolic) -> NDArray[np.int64] | None:
    """Values among which are its least and its greatest, if its only name has a span."""
    name, *others = dim.names
    if others or not name.span:
        return None
    least, _, most = name.span
    if all(monomial in ((), (name,)) for monomial, _ in dim.terms):
        return np.asarray(evaluate_dim(dim, {name.text: np.array([least, most])}))
    if most - least > _MOST_TRIED or max(abs(factor) for _, factor in dim.terms) >= 2**31:
        return None
    return np.asarray(evaluate_dim(dim, {name.text: np.arange(least, most + 1)}))


def evaluate_dim(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """As `substitute`, but faster, where every name has an integer or an array of them."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, value in dim.terms:
        for atom in monomial:
            value = value * _evaluate_atom(atom, sizes)
        total = total + value
    return total


def atoms_in(dims: Iterable[Dim]) -> Iterator[Atom]:
    """Those inside other atoms too."""
    for dim in dims:
        for atom in (atom for monomial, _ in _terms(dim) for atom in monomial):
            yield atom
            if isinstance(atom, Quotient):
                yield from atoms_in([atom.numerator, atom.denominator])
            elif not isinstance(atom, Name):
                yield from atoms_in([atom.operand])


def _evaluate_atom(atom: Atom, sizes: Mapping[str, Any]) -> Any:
    match atom:
        case Name(text):
            return sizes[text]
        case Quotient(numerator, denominator):
            divisor = evaluate_dim(denominator, sizes)
            return evaluate_dim(numerator, sizes) // (divisor + (divisor == 0))
        case PositivePart(operand):
            value = evaluate_dim(operand, sizes)
            return value * (value > 0)
        case Scaled(operand, factor):
            return (type(factor)(evaluate_dim(operand, sizes)) * factor).astype(np.int64)


def _has_positive_terms(dim: Dim) -> bool:
    for monomial, factor in _terms(dim):
        if monomial and (factor < 0 or not all(map(_is_unsigned, monomial))):
            return False
    least = sum(
        factor * math.prod(atom.least if isinstance(atom, Name) else 0 for atom in monomial)
        for monomial, factor in _terms(dim)
    )
    return least >= 0


def is_negative(dim: Dim) -> bool:
    """Whether `dim` is provably below 0."""
    return never_negative(-dim - 1)


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """Replace the names that `sizes` has, and simplify."""
    if isinstance(dim, int):
        return dim
    total: Dim = 0
    for monomial, factor in dim.terms:
        total = total + factor * product(_substitute_atom(atom, sizes) for atom in monomial)
    return total


def names_in(dims: Iterable[Dim]) -> set[Name]:
    return {name for dim in dims if isinstance(dim, Symbolic) for name in dim.names}


def _substitute_atom(atom: Atom, sizes: Mapping[str, Dim]) -> Dim:
    match atom:
        case Name(text):
            return sizes.get(text, dim_of(atom))
        case Quotient(numerator, denominator):
            # A divisor of 0 arises only from empty tensors, whose quotient is 0 as well.
            return substitute(numerator, sizes) // (substitute(denominator, sizes) or 1)
        case PositivePart(operand):
            return _positive_part(substitute(operand, sizes))
        case Scaled(operand, factor):
            return scale_dim(substitute(operand, sizes), factor)


def _is_unsigned(atom: Atom) -> bool:
    if isinstance(atom, Scaled):
        return never_negative(atom.operand)
    return not isinstance(atom, Quotient) or atom.is_unsigned


def _names_in(atom: Atom) -> Iterator[Name]:
    match atom:
        case Name():
            yield atom
        case Quotient(numerator, denominator):
            yield from names_in([numerator, denominator])
        case PositivePart(operand) | Scaled(operand):
            yield from operand.names


def _is_dim(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def dim_of(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def _terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Symbolic) else (((), int(dim)),)


def _collect(terms: Iterable[Term]) -> Dim:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return factors.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))
    return Symbolic(tuple(kept))


def _positive_part(dim: Dim) -> Dim:
    if never_negative(dim):
        return dim
    if isinstance(dim, int) or never_negative(-dim):
        return 0
    if dim.terms[0][1] < 0:  # max(p, 0) = p + max(-p, 0) gives both signs one atom
        return dim + _positive_part(-dim)
    return dim_of(PositivePart(dim))


def _floor_divide(numerator: Dim, denominator: Dim) -> Dim:
    if isinstance(denominator, Symbolic):
        exact = exact_quotient(numerator, denominator)
        return dim_of(Quotient(numerator, denominator)) if exact is None else exact
    denominator = int(denominator)
    if denominator < 0:
        return _floor_divide(-numerator, -denominator)
    whole = _collect((monomial, factor // denominator) for monomial, factor in _terms(numerator))
    rest = numerator - whole * denominator
    if isinstance(rest, int):
        return whole
    common = math.gcd(denominator, *(factor for monomial, factor in rest.terms if monomial))
    if common > 1:
        reduced = _collect((monomial, factor // common) for monomial, factor in rest.terms)
        return whole + reduced // (denominator // common)
    for monomial, factor in rest.terms:
        match monomial, factor:
            case [Quotient(inner, int(divisor)) as nested], 1:
                return whole + (inner + (rest - dim_of(nested)) * divisor) // (
                    divisor * denominator
                )
    return whole + dim_of(Quotient(rest, denominator))


def exact_quotient(numerator: Dim, denominator: Symbolic) -> Dim | None:
    """Polynomial long division, or None if it leaves a remainder."""
    leading, leading_factor = denominator.terms[0]
    quotient: Dim = 0
    while numerator != 0:
        monomial, factor = _terms(numerator)[0]
        if factor % leading_factor or Counter(leading) - Counter(monomial):
            return None
        atoms = tuple((Counter(monomial) - Counter(leading)).elements())
        step = _collect([(atoms, factor // leading_factor)])
        quotient, numerator = quotient + step, numerator - step * denominator
    return quotient


def _term_text(monomial: Monomial, factor: int) -> str:
    if not monomial:
        return str(factor)
    prefix = {1: "", -1: "-"}.get(factor, f"{factor}*")
    return prefix + "*".join(map(str, monomial))


def _operand_text(dim: Dim) -> str:
    return f"({dim})" if isinstance(dim, Symbolic) and dim.name is None else str(dim)
