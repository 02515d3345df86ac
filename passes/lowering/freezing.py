"""Computes once, when a plan is made, what follows cheaply from state that never changes."""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import Array, Constant, Graph, Node, Tensor, Trait, Variable, transform
from gradir.ir.evaluate import evaluate_node
from gradir.passes.lowering.support import is_fusible


def fold_frozen_state(graph: Graph) -> Graph:
    """Such as a frozen filter in another layout, or the factors of an inference batch norm.

    The result belongs to one session: its state is only that which changes.
    """

    def fold(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        fixed = [value for x in operands if (value := _fixed_value(x, graph)) is not None]
        is_frozen = any(not isinstance(x.op, Constant) for x in node.inputs)
        if not is_frozen or len(fixed) < len(operands) or not _is_worth_folding(node):
            return None
        return [Constant(value)() for value in evaluate_node(node, fixed)]

    changing = [graph.variables[name] for name in graph.updates]
    return transform(graph, fold).replace(variables=changing)


def _fixed_value(x: Tensor, graph: Graph) -> Array | None:
    if isinstance(x.op, Variable):
        return None if x.op.name in graph.updates else x.op.value
    return x.op.value if isinstance(x.op, Constant) else None


def _is_worth_folding(node: Node) -> bool:
    if not node.op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA) or not is_fusible(node):
        return False
    if node.outputs[0].size == 1:  # as a literal, a new value would need new code
        return False
    # A gather's indices may be out of range, which a run must report.
    is_gather = Trait.MOVES_DATA in node.op.traits and len(node.inputs) > 1
    return not is_gather and int(node.outputs[0].size) <= max(int(x.size) for x in node.inputs)
