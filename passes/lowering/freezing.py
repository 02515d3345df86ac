"""Computes once what follows cheaply from state that never changes."""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from gradir.ir import (
    Array,
    Constant,
    Graph,
    Node,
    Tensor,
    Trait,
    Variable,
    transform,
    upstream,
)
from gradir.ir.arrays import Memory, freeze, release
from gradir.ir.evaluate import evaluate_tensors
from gradir.passes.lowering.support import is_fusible

_LARGE_MATRIX = 1 << 16
"""Elements. A product reads such a matrix in any layout and type, so no copy is worth keeping."""
_folded: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
"""By how each was computed, so that plans share them."""


def fold_frozen_state(graph: Graph) -> Graph:
    """Such as a frozen filter in another layout, or the factors of an inference batch norm.

    The result belongs to one session: its state is only that which changes.
    """
    leaves = {y for n in graph.nodes if fixed_value(y := n.outputs[0], graph) is not None}
    fixed, folded = set(leaves), set[Node]()
    for node in graph.nodes:
        is_frozen = any(not isinstance(x.op, Constant) for x in node.inputs)
        if is_frozen and fixed.issuperset(node.inputs) and _is_worth_folding(node, leaves):
            fixed.update(node.outputs)
            folded.add(node)
    read = {x for node in graph.nodes if node not in folded for x in node.inputs}
    ends = {x.node for x in (*read, *graph.results)} & folded
    changing = [graph.variables[name] for name in graph.updates]
    result = transform(
        graph, lambda node, _: [Constant(_value(node.outputs[0]))()] if node in ends else None
    )
    return result.replace(variables=changing)


def fixed_value(x: Tensor, graph: Graph) -> Array | None:
    """That of a constant, or of state that the graph does not update."""
    if isinstance(x.op, Variable):
        return None if x.op.name in graph.updates else x.op.value
    return x.op.value if isinstance(x.op, Constant) else None


def is_filter(leaf: Tensor) -> bool:
    return leaf.type.is_float and leaf.ndim > 2


def _is_worth_folding(node: Node, leaves: set[Tensor]) -> bool:
    if not node.op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA) or not is_fusible(node):
        return False
    y = node.outputs[0]
    if not node.op.foldable or not y.type.is_static or node.op.size_names:
        return False
    if y.size == 1:  # as a literal, a new value would need new code
        return False
    if any(x in leaves and int(x.size) > _LARGE_MATRIX and not is_filter(x) for x in node.inputs):
        return False
    # A gather's indices may be out of range, which a run must report.
    is_gather = Trait.MOVES_DATA in node.op.traits and len(node.inputs) > 1
    return not is_gather and int(y.size) <= max(int(x.size) for x in node.inputs)


def _value(y: Tensor) -> Array:
    nodes = upstream([y])
    numbers = {node: number for number, node in enumerate(nodes)}
    stored = {n: n.op.value for n in nodes if isinstance(n.op, Constant | Variable)}
    key = tuple(
        (_identity(stored[n]) if n in stored else n.op, *(numbers[x.node] for x in n.inputs))
        for n in nodes
    )
    if (value := _folded.get(key)) is None:
        value = np.asarray(evaluate_tensors([y], {})[0], order="C")
        if not any(np.may_share_memory(value, array) for array in stored.values()):
            _folded[key] = value = freeze(value)
            for array in stored.values():
                release(array)
    return value


def _identity(array: Array) -> Hashable:
    """Each plan makes its own small constants."""
    return Memory(array) if array.size > 1 else Constant(array)
