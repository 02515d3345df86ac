"""True rounding to float16 and bfloat16 on the CPU.

Given an op without a float16 kernel, onnxruntime computes it in float32 and then drops the casts
between such ops, the graph's own too, so nothing underflows or overflows. It keeps the casts of a
graph in which it found nothing to convert. For bfloat16 it has no arithmetic at all.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import FLOAT32, Graph, Node, Tensor, Trait, rebuild, transform
from gradir.ir.effects import Effect
from gradir.onnx.opaque import Opaque
from gradir.ops.elementwise import Cast


def round_explicitly(graph: Graph) -> Graph:
    """`graph` with each op on halves computed in float32, and its result rounded by a cast.

    Nodes that another program's file had in float16 are not rounded, except at the graph's results.
    """
    if not _has_halves(graph):
        return graph
    widened: dict[Tensor, Tensor] = {}

    def widen(x: Tensor) -> Tensor:
        if x.type.is_half and x not in widened:
            widened[x] = x.astype(FLOAT32)
        return widened.get(x, x)

    def lower(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        op = node.op
        if op.bodies:
            return rebuild(node, operands, op.map_bodies(round_explicitly))
        if isinstance(op, Cast) and operands[0].type.is_float:
            wide = widen(operands[0])
            result = wide.astype(op.dtype)
            if result.type.is_half and not node.origin.rounds:
                widened[result] = wide.astype(FLOAT32)
            return None if wide is operands[0] and result not in widened else [result]
        if isinstance(op, Effect | Opaque) or not any(x.type.is_half for x in operands):
            return None
        computed = op.apply(*map(widen, operands))
        results = [new.astype(old.dtype) for new, old in zip(computed, node.outputs, strict=True)]
        if Trait.EXACT in op.traits or not node.origin.rounds:
            widened.update(zip(results, computed, strict=True))
        return results

    return transform(graph, lower)


def _has_halves(graph: Graph) -> bool:
    return any(
        any(y.type.is_half for y in node.outputs) or any(map(_has_halves, node.op.bodies))
        for node in graph.nodes
    )
