"""Local rewrites that always pay: folding, algebra, shapes, broadcasts and idle taps."""

from __future__ import annotations

from gradir.ir import Graph, rewrite
from gradir.passes.simplification import (
    algebra,
    broadcasts,
    control,
    convolutions,
    folding,
    resampling,
    shapes,
)

RULES = (
    *folding.RULES,
    *algebra.RULES,
    *shapes.RULES,
    *broadcasts.RULES,
    *control.RULES,
    *convolutions.RULES,
    *resampling.RULES,
)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Compute equal ops on equal operands once."""
    return rewrite(graph)


def fold_constants(graph: Graph) -> Graph:
    """Replace what depends only on constants by its value, unless that is much larger."""
    return rewrite(graph, folding.RULES)


def simplify(graph: Graph) -> Graph:
    """Merge equal nodes, fold constants, and simplify algebra and shapes."""
    graph = rewrite(graph, RULES)
    while (merged := control.merge_scans(graph)) is not graph:
        graph = rewrite(merged, RULES)
    return graph
