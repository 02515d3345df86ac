"""Simplifies sizes that repeat with a period, such as the padding up to a multiple of a block.

Such arithmetic, full of divisions and comparisons, doubles in length with each layer. But for
n = period * m + r it is a straight line in m for each r, and those lines give a short form.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable
from functools import lru_cache

from gradir.ir import Dim, Symbolic
from gradir.ir.dims import Name, PositivePart, Quotient, Scaled, dim_of, names_in, substitute

_LONGEST_PERIOD = 1 << 9
_SHORT = 32  # characters


@lru_cache(maxsize=4096)
def tidy(dim: Dim) -> Dim:
    """An equal expression that is at most as long."""
    if isinstance(dim, int) or len(str(dim)) < _SHORT:
        return dim
    short = by_residue(lambda dim: dim, dim)
    return short if len(str(short)) < len(str(dim)) else dim


def by_residue(function: Callable[..., Dim], *dims: Dim) -> Dim:
    """`function(*dims)`, worked out for each residue apart if that makes it simple."""
    names, period = names_in(dims), _period(dims)
    if len(names) != 1 or not 1 < period <= _LONGEST_PERIOD:
        return function(*dims)
    (name,) = names
    rounds = dim_of(Name("rounds", least=0))
    values = []
    for residue in range(name.least, name.least + period):
        size = {name.text: rounds * period + residue}
        line = function(*(substitute(dim, size) for dim in dims))
        first, second = (substitute(line, {"rounds": m}) for m in (0, 1))
        values.append((int(first), int(second - first)))
        if line != first + rounds * values[0][1]:
            return function(*dims)
    heights = [first for first, _ in values] + [sum(values[0])]
    return _staircase(dim_of(name), name.least, heights)


def _staircase(n: Symbolic, start: int, heights: list[int]) -> Dim:
    """The function of `n` with these values from `start` on, whose rises then repeat."""
    rises = [after - before for before, after in itertools.pairwise(heights)]
    period = next(p for p in range(1, len(rises) + 1) if rises == rises[p:] + rises[:p])
    slope = statistics.mode([*rises[:period], 0])
    result = heights[0] + slope * (n - start)
    for index, rise in enumerate(rises[:period]):
        result += (rise - slope) * ((n - start - index - 1 + period) // period)
    return result


def _period(dims: Iterable[Dim]) -> int:
    """A step of the name after which all divisions come out alike. 0 if there is none."""
    periods = []
    for dim in dims:
        for monomial, _ in dim.terms if isinstance(dim, Symbolic) else ():
            for atom in monomial:
                if isinstance(atom, PositivePart):
                    periods.append(_period([atom.operand]))
                elif isinstance(atom, Quotient):
                    divisor = atom.denominator if isinstance(atom.denominator, int) else 0
                    periods.append(_period([atom.numerator]) * divisor)
                elif isinstance(atom, Scaled):
                    return 0
    return math.lcm(*periods)
