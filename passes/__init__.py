"""Passes: functions from a graph to a graph, which keep its values and gradients."""

from gradir.passes.differentiation import differentiate
from gradir.passes.simplification import (
    eliminate_common_subexpressions,
    fold_constants,
    simplify,
)

__all__ = [
    "differentiate",
    "eliminate_common_subexpressions",
    "fold_constants",
    "simplify",
]
