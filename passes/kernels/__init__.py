"""Rewrites that steer around the slow kernels of onnxruntime's CPU provider."""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import FLOAT32, Graph, Node, Tensor, rewrite, transform
from gradir.ops.activation import ReluGradient, Step
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import Less
from gradir.passes.kernels import lookups, resampling, rows
from gradir.passes.kernels.finite import singular_tensors


def choose_cpu_kernels(graph: Graph) -> Graph:
    return rewrite(_multiply_by_steps(graph), (*lookups.RULES, *resampling.RULES, *rows.RULES))


def _multiply_by_steps(graph: Graph) -> Graph:
    """ReLU's gradient as a product, which is five times faster than selecting.

    Unlike a selection it would let an infinite slope through, so it is kept away from those.
    """
    if not any(isinstance(node.op, ReluGradient) for node in graph.nodes):
        return graph
    singular = singular_tensors(graph)

    def replace(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        match node.op, operands:
            case ReluGradient(), [Tensor(Less(), [threshold, y]), g, otherwise] if (
                scalar_value(threshold) == scalar_value(otherwise) == 0
                and y.type == node.outputs[0].type
                and y.dtype == FLOAT32
                and node.inputs[1] not in singular
            ):
                return [g * Step()(y)]
        return None

    return transform(graph, replace)
