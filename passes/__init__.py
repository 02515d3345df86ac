"""Passes: functions from a graph to a graph, which keep its values and gradients."""

from gradir.passes.differentiation import differentiate
from gradir.passes.footprint import peak_memory
from gradir.passes.memory import reduce_memory
from gradir.passes.precision import (
    AdaptiveScale,
    DynamicScale,
    StaticScale,
    mixed_precision,
    plot_loss_scales,
)
from gradir.passes.scheduling import schedule
from gradir.passes.simplification import (
    eliminate_common_subexpressions,
    fold_constants,
    simplify,
)

__all__ = [
    "AdaptiveScale",
    "DynamicScale",
    "StaticScale",
    "differentiate",
    "eliminate_common_subexpressions",
    "fold_constants",
    "mixed_precision",
    "peak_memory",
    "plot_loss_scales",
    "reduce_memory",
    "schedule",
    "simplify",
]
