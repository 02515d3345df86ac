"""Settles which form of each written-out function a graph goes on with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradir.ir import Graph, Node, Tensor, transform
from gradir.ops.stabilized import Stabilized, written_pieces


def drop_written_forms(graph: Graph, keep: Iterable[str] = ()) -> Graph:
    """`graph` with the stable forms alone, except where they go around a tensor named in `keep`."""
    if not any(isinstance(node.op, Stabilized) for node in graph.nodes):
        return graph
    kept = set(map(graph.tensor, keep))

    def choose(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.op, Stabilized):
            return None
        return operands[:1] if kept.isdisjoint(written_pieces(node)) else operands[1:2]

    return transform(graph, choose)
