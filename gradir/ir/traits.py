"""Traits: the properties of an op that passes rely on, declared on its class."""

from __future__ import annotations

from enum import Flag, auto


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()
    """Each element of the result depends on the same element of the broadcast operands alone."""
    MOVES_DATA = auto()
    """An index map: each element of the result is an element of an operand, or zero."""
    VIEW = auto()
    """The result is the first operand's elements in the same order, so it needs no copy."""
    REDUCES = auto()
    """It folds the axes `axes` to size 1, by `combine`, starting from `identity`."""
    ALONG_AXES = auto()
    """It works along `axis` or `axes`, and treats each position along the other axes alone."""
    CHEAP = auto()
    """An element takes a few instructions, so recomputing it costs less than storing it."""
    EXACT = auto()
    """It only moves or selects values, so its results need no rounding."""
    ORDERS = auto()
    """It holds its readers back until its other operands exist."""
    CONTRACTS = auto()
    """It sums products of its operands, as a matrix product does, and so gains most from halves."""
    NORMALIZES = auto()
    """It standardises its first operand, which may be halves, by statistics that are wider."""
    BOUNDED = auto()
    """Neither its result nor its gradient outgrows the operand's by much, so halves hold both."""
    SELECTS = auto()
    """Each element of the first result is one of the first operand's, picked by its value."""
    FINITE_AT_ZERO = auto()
    """An operand that is exactly 0 gives no infinity and no NaN."""


INDEX_MAP = Trait.MOVES_DATA | Trait.CHEAP | Trait.EXACT
