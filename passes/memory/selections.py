"""Keeps exact comparisons right when an operand comes back with other rounding.

The gradient of a maximum goes where `x == max(x)`. A kept maximum may equal no element of a
recovered `x`: inverting rounds, and a runtime may pick other kernels for a recomputation.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from gradir.ir import Constant, Graph, Node, Role, Tensor, Trait, derived_from, transform, upstream
from gradir.ops.elementwise import Cast, Predicate


def selection_steps(node: Node) -> list[Node]:
    """If `node` compares two selections of the same values, the steps that set them apart."""
    if not isinstance(node.op, Predicate) or len(_values(node)) != 2:
        return []
    first, second = (upstream([x], operands=_selected_from) for x in node.inputs)
    shared = set(first) & set(second)
    steps: dict[Node, None] = {}
    for step in [*first, *second]:
        sources = (x.node for x in _selected_from(step))
        if step not in shared and any(source in shared or source in steps for source in sources):
            steps[step] = None
    return list(steps)


def select_again(graph: Graph, backward: Sequence[Node], dropped: Set[Tensor]) -> Graph:
    """Give each backward comparison that needs it its own selection, from the recovered values."""
    plans = {
        node: steps
        for node in backward
        if (steps := selection_steps(node))
        and any(not dropped.isdisjoint(step.inputs) for step in steps)
    }
    if not plans:
        return graph
    new: dict[Tensor, Tensor] = {}

    def replace(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        new.update(zip(node.inputs, operands, strict=True))
        if node not in plans:
            return None
        own: dict[Tensor, Tensor] = {}
        with derived_from(node.origin.as_role(Role.GRADIENT)):
            for step in [*plans[node], node]:
                results = step.op.apply(*(own.get(x, new[x]) for x in step.inputs))
                own.update(zip(step.outputs, results, strict=True))
        return results

    return transform(graph, replace)


def _values(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if x.type.is_float and not isinstance(x.op, Constant)]


def _selected_from(node: Node) -> list[Tensor]:
    selects = node.op.traits & (Trait.EXACT | Trait.SELECTS) or isinstance(node.op, Cast)
    return _values(node) if selects else []
