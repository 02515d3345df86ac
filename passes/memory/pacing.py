"""Keeps forward side branches from running long before they are needed.

A dropout mask follows from the step's counter alone, so a runtime is free to make every layer's
mask first, and onnxruntime does.
"""

from __future__ import annotations

from collections.abc import Set

from gradir.ir import Node, Tensor, derived_from, rebuild
from gradir.ops.fence import Fence
from gradir.passes.memory.activations import Activations

_SLACK = 24
"""How many large results a node may overtake. A shortcut overtakes those of its own block."""


def pace(activations: Activations, dropped: Set[Tensor]) -> dict[Tensor, Tensor]:
    """New forward tensors, of which no `dropped` one can be computed far too early."""
    new: dict[Tensor, Tensor] = {}
    large: list[Tensor] = []
    earliest: dict[Node, int] = {}  # the number of large results that surely precede a node's
    for node in activations.forward:
        operands = [new.get(x, x) for x in node.inputs]
        earliest[node] = max((earliest.get(x.node, 0) for x in node.inputs), default=0)
        if len(large) - earliest[node] > _SLACK and not dropped.isdisjoint(node.outputs):
            varying = [x for x in node.inputs if x in activations.varying]
            index = node.inputs.index(min(varying, key=activations.size))
            with derived_from(node.origin):
                operands[index] = Fence()(operands[index], large[-1])
        new.update(zip(node.outputs, rebuild(node, operands), strict=True))
        if results := [new[y] for y in node.outputs if y in activations.droppable]:
            large.append(results[0])
            earliest[node] = len(large)
    return new
