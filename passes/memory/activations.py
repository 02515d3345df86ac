"""What the planners know about a differentiated graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gradir.ir import Graph, Node, Tensor
from gradir.ir.leaves import NamedLeaf
from gradir.passes.memory.selections import selection_steps
from gradir.passes.scheduling import NaturalOrder

_NEVER_SMALL = 16
"""A tensor is worth dropping if it has more than this fraction of the largest one's bytes."""


class Activations:
    """The results of the forward nodes: their sizes, their lifetimes, and which may be dropped."""

    def __init__(self, graph: Graph) -> None:
        order = NaturalOrder(graph)
        self.graph, self.forward, self.backward = graph, order.forward, order.backward
        self.size = order.size
        self.position = {node: position for position, node in enumerate(self.forward)}
        self.last_use = {x: self.position[node] for node in self.forward for x in node.inputs}
        """The position of the last forward node that reads a tensor."""
        self.saved = {x for node in self.backward for x in node.inputs}
        """What the backward nodes read."""

        self.varying = {node.outputs[0] for node in order.leaves if isinstance(node.op, NamedLeaf)}
        """The tensors that do not follow from constants and sizes alone."""
        for node in self.forward:
            if not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)

        computed = [y for node in self.forward for y in node.outputs if y in self.varying]
        self._small = _negligible_size(map(self.size, computed))
        self.droppable = {y for y in computed if self.is_large(y) and _is_repeatable(y.node)}
        self.droppable -= {*graph.results, *graph.binders.values()}

    def is_large(self, tensor: Tensor) -> bool:
        """Small tensors, such as a batch's statistics, are always kept."""
        return self.size(tensor) > self._small

    def saved_bytes(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.size(tensor) for tensor in tensors if tensor in self.saved)


def _negligible_size(sizes: Iterable[int]) -> int:
    """The size up to which all tensors together take no more room than the largest one."""
    counts = Counter(sizes)
    largest = max(counts, default=0)
    negligible = total = 0
    for size in sorted(counts):
        total += size * counts[size]
        if total > largest or size * _NEVER_SMALL > largest:
            break
        negligible = size
    return negligible


def _is_repeatable(node: Node) -> bool:
    """Whether running `node` again surely gives the same.

    A foreign op may be random, and `x == max(x)` would compare a recovered x with a kept maximum.
    """
    if selection_steps(node):
        return False
    inner = (inner for body in node.op.bodies for inner in body.nodes)
    return all(
        isinstance(part.op, NamedLeaf) or (part.op.foldable and not part.op.binds_sizes)
        for part in (node, *inner)
    )
