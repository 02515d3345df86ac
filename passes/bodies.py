"""Lets a pass that works from a plan reach the bodies of If and Scan."""

from __future__ import annotations

from collections.abc import Callable

from gradir.ir import Graph, rebuild, transform


def in_bodies(graph: Graph, run: Callable[[Graph], Graph]) -> Graph:
    """`graph` with `run` applied to the bodies that its own nodes hold."""
    if not any(node.op.bodies for node in graph.nodes):
        return graph
    return transform(graph, lambda node, new: rebuild(node, new, node.op.map_bodies(run)))
