"""Passes: functions from a graph to a graph, which keep its values and gradients."""

from gradir.passes.atrous import fold_atrous, fuse_atrous
from gradir.passes.differentiation import differentiate
from gradir.passes.footprint import peak_memory
from gradir.passes.forms import choose_forms
from gradir.passes.layout import choose_layouts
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
    "choose_forms",
    "choose_layouts",
    "differentiate",
    "eliminate_common_subexpressions",
    "fold_atrous",
    "fold_constants",
    "fuse_atrous",
    "mixed_precision",
    "peak_memory",
    "plot_loss_scales",
    "reduce_memory",
    "schedule",
    "simplify",
]
