"""Passes: functions from a graph to a graph, which keep its values and gradients."""

from gradir.passes.differentiation import differentiate
from gradir.passes.footprint import peak_memory
from gradir.passes.memory import reduce_memory
from gradir.passes.scheduling import schedule
from gradir.passes.simplification import (
    eliminate_common_subexpressions,
    fold_constants,
    simplify,
)

__all__ = [
    "differentiate",
    "eliminate_common_subexpressions",
    "fold_constants",
    "peak_memory",
    "reduce_memory",
    "schedule",
    "simplify",
]
