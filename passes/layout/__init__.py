"""Layouts: the order in which a tensor's elements lie in memory."""

from __future__ import annotations

from gradir.ir import Graph
from gradir.passes.bodies import in_bodies
from gradir.passes.layout.transposes import move_transposes
from gradir.passes.simplification import simplify


def choose_layouts(graph: Graph) -> Graph:
    """Cancel transpositions across the ops that do not care about the order of their axes."""
    graph = in_bodies(graph, choose_layouts)
    moved = move_transposes(graph)
    return graph if moved is graph else simplify(moved)
