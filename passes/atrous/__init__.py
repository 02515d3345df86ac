"""Atrous convolutions in space-to-batch form, and back."""

from __future__ import annotations

from gradir.ir import Graph, Node
from gradir.ops.convolution import Convolution
from gradir.passes.atrous.folding import fold
from gradir.passes.atrous.fusion import fuse
from gradir.passes.atrous.recognition import recognize_blocks
from gradir.passes.bodies import in_bodies
from gradir.passes.forms.choice import Chooser
from gradir.passes.forms.geometry import Geometry
from gradir.passes.report import note
from gradir.passes.simplification import simplify


def fold_atrous(graph: Graph) -> Graph:
    """Replace convolutions between space-to-batch and batch-to-space by dilated ones."""
    graph = recognize_blocks(in_bodies(graph, fold_atrous))
    folded = fold(graph, keep=lambda node: False)
    return graph if folded is graph else simplify(folded)


def fuse_atrous(graph: Graph) -> Graph:
    """Run every chain of dilated convolutions in space-to-batch form, entered and left once."""
    return fuse_where_faster(graph, None)


def fuse_where_faster(graph: Graph, chooser: Chooser | None) -> Graph:
    """Fuse the convolutions that `chooser` expects to gain, or all without one.

    Pairs that the graph came with are folded first, and so are judged like any other.
    """
    graph = recognize_blocks(in_bodies(graph, lambda body: fuse_where_faster(body, chooser)))
    folded = fold(graph, keep=lambda node: bool(node.origin.region))
    graph = graph if folded is graph else simplify(folded)
    dilated = [node for node in graph.nodes if _can_be_blocked(node)]
    if dilated and chooser:
        dilated = chooser.worth_blocking(graph, dilated)
    return simplify(fuse(graph, set(dilated))) if dilated else graph


def _can_be_blocked(node: Node) -> bool:
    if not isinstance(node.op, Convolution) or not node.op.window.is_dilated:
        return False
    geometry = Geometry.of(node)
    if geometry.blocking_obstacle:
        note(f"left dilated: the {geometry}, because {geometry.blocking_obstacle}")
    return not geometry.blocking_obstacle
