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
    CHEAP = auto()
    """An element takes a few instructions, so recomputing it costs less than storing it."""
    EXACT = auto()
    """It only moves or selects values, so its results need no rounding."""
    ORDERS = auto()
    """It holds its readers back until its other operands exist."""


INDEX_MAP = Trait.MOVES_DATA | Trait.CHEAP | Trait.EXACT
