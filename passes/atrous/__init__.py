"""Atrous convolutions in space-to-batch form, and back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from gradir.ir import Graph, Node
from gradir.ops.batch_norm import OverBatch
from gradir.ops.blocking import Reblock
from gradir.ops.convolution import Convolution
from gradir.passes.atrous.folding import fold
from gradir.passes.atrous.fusion import fuse
from gradir.passes.atrous.recognition import recognize_blocks
from gradir.passes.bodies import in_bodies
from gradir.passes.expansion import expand_composites
from gradir.passes.forms.geometry import Geometry
from gradir.passes.report import note
from gradir.passes.simplification import simplify


class BlockingChooser(Protocol):
    def worth_blocking(self, graph: Graph, dilated: Collection[Node]) -> list[Node]:
        """Those of the nodes that are faster on blocked images."""


def fold_atrous(graph: Graph) -> Graph:
    """Replace convolutions between space-to-batch and batch-to-space by dilated ones."""
    return _folded(recognize_blocks(in_bodies(graph, fold_atrous)), keep_settled=False)


def fuse_atrous(graph: Graph) -> Graph:
    """Run every chain of dilated convolutions in space-to-batch form, entered and left once."""
    return fuse_where_faster(graph, None)


def fuse_where_faster(graph: Graph, chooser: BlockingChooser | None) -> Graph:
    """Fuse the convolutions that `chooser` expects to gain, or all without one.

    Pairs that the graph came with are folded first, and so are judged like any other, unless this
    pass made them.
    """
    graph = recognize_blocks(in_bodies(graph, lambda body: fuse_where_faster(body, chooser)))
    graph = _folded(graph, keep_settled=True)
    if chooser is None and any(map(_is_dilated, graph.nodes)):
        graph = expand_composites(graph, OverBatch)  # its sums must skip the alignment padding
    dilated = [node for node in graph.nodes if _can_be_blocked(node)]
    if dilated and chooser:
        dilated = chooser.worth_blocking(graph, dilated)
    return simplify(fuse(graph, set(dilated))) if dilated else graph


def _folded(graph: Graph, *, keep_settled: bool) -> Graph:
    if not any(isinstance(node.op, Reblock) for node in graph.nodes):
        return graph
    expanded = expand_composites(graph, OverBatch)
    folded = fold(expanded, keep_settled=keep_settled)
    return graph if folded is expanded else simplify(folded)


def _is_dilated(node: Node) -> bool:
    return isinstance(node.op, Convolution) and node.op.window.is_dilated


def _can_be_blocked(node: Node) -> bool:
    if not _is_dilated(node):
        return False
    geometry = Geometry.of(node)
    if geometry.blocking_obstacle:
        note(f"left dilated: the {geometry}, because {geometry.blocking_obstacle}")
    return not geometry.blocking_obstacle
