"""Dequantises a weight anew for each of its readers, so that no float copy of it is kept."""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import Graph, Node, Tensor, Variable, rebuild, transform, upstream
from gradir.ops.fence import Fence
from gradir.ops.quantization import Dequantize, Unpack


def dequantize_at_readers(graph: Graph) -> Graph:
    """A product and its gradient would otherwise share the floats, from one pass to the other.

    The codes wait behind a fence for the reader's other operand. So neither a later pass nor
    onnxruntime can fold the copies, merge them, or compute them early.
    """
    fixed, decoded = _fixed_and_decoded(graph)
    if not decoded:
        return graph

    def give_copies(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node.outputs[0] in fixed or decoded.isdisjoint(node.inputs):
            return None
        pairs = list(zip(node.inputs, operands, strict=True))
        awaited = [new for old, new in pairs if old not in fixed][:1]
        copies = {x: _copy(x, decoded, awaited) for x in dict.fromkeys(node.inputs) if x in decoded}
        return rebuild(node, [copies.get(old, new) for old, new in pairs])

    return transform(graph, give_copies)


def _fixed_and_decoded(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that are the same in every run, and those of them that are made from codes."""
    fixed: set[Tensor] = set()
    decoded: set[Tensor] = set()
    for node in graph.nodes:
        decodes = isinstance(node.op, Dequantize | Unpack)
        if isinstance(node.op, Variable):
            is_fixed = node.op.name not in graph.updates
        else:
            is_fixed = (node.op.foldable or decodes) and fixed.issuperset(node.inputs)
        if is_fixed:
            fixed.update(node.outputs)
            is_matrix = decodes and sum(size != 1 for size in node.outputs[0].shape) > 1
            if is_matrix or not decoded.isdisjoint(node.inputs):
                decoded.update(node.outputs)
    return fixed, decoded


def _copy(weight: Tensor, decoded: set[Tensor], awaited: Sequence[Tensor]) -> Tensor:
    """New nodes from the codes to `weight`. They take the origin of the reader that is built."""
    new: dict[Tensor, Tensor] = {}
    for node in upstream([weight], operands=lambda n: [x for x in n.inputs if x in decoded]):
        operands = [new.get(x, x) for x in node.inputs]
        if awaited and isinstance(node.op, Dequantize | Unpack) and node.inputs[0] not in decoded:
            operands[0] = Fence()(operands[0], *awaited)
        new.update(zip(node.outputs, node.op.apply(*operands), strict=True))
    return new[weight]
