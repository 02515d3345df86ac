"""Constant folding."""

from __future__ import annotations

from gradir.ir import Constant, GraphError, Op, Tensor, rewrites
from gradir.ir.arrays import frozen_copy
from gradir.ir.evaluate import evaluate_node
from gradir.ops.shape import Broadcast

MAX_FOLDED_GROWTH = 1 << 16
"""How many more elements than its operands a folded constant may have."""


@rewrites(Op)
def fold_constant(tensor: Tensor) -> Tensor | None:
    node = tensor.node
    values = [x.op.value for x in node.inputs if isinstance(x.op, Constant)]
    if len(values) < len(node.inputs) or not node.op.foldable or node.op.size_names:
        return None
    # A broadcast stays, so that the ops that read it can absorb it.
    if isinstance(node.op, Constant | Broadcast) or not all(y.type.is_static for y in node.outputs):
        return None
    growth = sum(int(y.size) for y in node.outputs) - sum(value.size for value in values)
    if growth > MAX_FOLDED_GROWTH:
        return None
    try:
        result = evaluate_node(node, values)[tensor.index]
    except (GraphError, IndexError, ValueError):  # no evaluation, or one that a run will refuse
        return None
    return Constant(frozen_copy(result))()


RULES = (fold_constant,)
