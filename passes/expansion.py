"""Replaces composite ops by their expansions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradir.ir import Composite, Graph, Node, Op, Tensor, rebuild, transform, upstream
from gradir.ops.attention import AttentionOp
from gradir.ops.batch_norm import OverBatch

Selection: TypeAlias = type[Op] | tuple[type[Op], ...] | Callable[[Node], bool]


def expand_composites(graph: Graph, selection: Selection = Composite) -> Graph:
    """`graph` with the composites of these classes, or that pass this test, expanded. Bodies too.

    Equal nodes of different expansions are merged, so a gradient shares what its forward op has
    computed. The graph's own nodes stay apart, and in their order. Without a match, `graph`
    itself is returned.
    """

    def is_selected(node: Node) -> bool:
        if not isinstance(node.op, Composite):
            return False
        if isinstance(selection, type | tuple):
            return isinstance(node.op, selection)
        return selection(node)

    return _expand(graph, is_selected)


def expand_for_onnx(graph: Graph) -> Graph:
    """Expand the ops that have no ONNX kernel, and whose parts other passes should see."""
    return expand_composites(graph, (OverBatch, AttentionOp))


def _expand(graph: Graph, is_selected: Callable[[Node], bool]) -> Graph:
    if not _contains(graph, is_selected):
        return graph
    built: dict[tuple[Op, tuple[Tensor, ...]], Sequence[Tensor]] = {}
    order: list[Node] = []

    def replace(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if not is_selected(node):
            op = node.op.map_bodies(lambda body: _expand(body, is_selected))
            order.append(rebuild(node, operands, op)[0].node)
            return order[-1].outputs
        assert isinstance(node.op, Composite)
        results = node.op.expansion(*operands)
        merged = {operand: operand for operand in operands}
        for part in upstream(results, stop=merged):
            key = part.op, tuple(merged[x] for x in part.inputs)
            if key not in built:
                built[key] = replace(part, key[1])
            merged.update(zip(part.outputs, built[key], strict=True))
        return [merged[result] for result in results]

    return transform(graph, replace).replace(order=order)


def _contains(graph: Graph, test: Callable[[Node], bool]) -> bool:
    return any(
        test(node) or any(_contains(body, test) for body in node.op.bodies) for node in graph.nodes
    )
