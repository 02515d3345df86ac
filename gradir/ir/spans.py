"""Arithmetic on the sizes of a dynamic plan, each of which is known to lie in a span.

A comparison holds only if it is proved for the whole span. Costs are judged by estimates.
"""

from __future__ import annotations

import math
from functools import lru_cache

from gradir.ir.dims import (
    Atom,
    Dim,
    Name,
    Symbolic,
    dim_of,
    evaluate_dim,
    exact_quotient,
    never_negative,
    product,
    values_in_span,
)

_cached = lru_cache(maxsize=1 << 12)


def is_known_at_launch(dim: Dim) -> bool:
    """Whether it follows from the inputs' shapes, and not from data."""
    return isinstance(dim, int) or all(name.span for name in dim.names)


def estimate(dim: Dim) -> int:
    """Its value at the typical sizes."""
    return dim if isinstance(dim, int) else _estimate(dim)


def is_at_most(a: Dim, b: Dim) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return _is_at_most(a, b)


def is_less(a: Dim, b: Dim) -> bool:
    return is_at_most(a + 1, b)


def divided(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the division is exact for all sizes."""
    if isinstance(divisor, Symbolic):
        return _exact_quotient(dim, divisor)
    return None if content(dim) % divisor else dim // divisor


def content(dim: Dim) -> int:
    """The greatest integer that divides it for all sizes, as far as its coefficients show."""
    return abs(dim) if isinstance(dim, int) else math.gcd(*(factor for _, factor in dim.terms))


def common_divisor(a: Dim, b: Dim) -> Dim:
    """Of integers, the greatest. Of formulas, a great one that is never negative."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    integer = math.gcd(content(a), content(b))
    for own, other in [(a, b), (b, a)]:
        part = own // content(own) if isinstance(own, Symbolic) else 0
        if is_at_most(1, part) and divided(other, part) is not None:
            return part * integer
    return integer


@_cached
def _estimate(dim: Symbolic) -> int:
    return int(evaluate_dim(dim, {name.text: name.span.typical for name in dim.names if name.span}))


_exact_quotient = _cached(exact_quotient)


@_cached
def _is_at_most(a: Dim, b: Dim) -> bool:
    slack = b - a
    if isinstance(slack, int) or estimate(slack) < 0:
        return estimate(slack) >= 0
    return never_negative(slack) or _has_no_negative_terms(slack)


def _has_no_negative_terms(dim: Symbolic) -> bool:
    """With each atom as its least value plus an excess, as `a*b - a` is `(a + 1)*b`."""
    shifted: dict[Atom, Dim] = {}
    for atom in {atom for monomial, _ in dim.terms for atom in monomial}:
        values = values_in_span(dim_of(atom))
        if values is None and not never_negative(dim_of(atom)):
            return False
        least = 0 if values is None else int(values.min())
        shifted[atom] = dim_of(Name(str(len(shifted)), least=0)) + least
    terms = (factor * product(map(shifted.__getitem__, monomial)) for monomial, factor in dim.terms)
    return never_negative(sum(terms))
