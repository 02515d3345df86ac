"""Finds the axes along which a tensor holds the examples of the batch.

A named batch size shows in every shape. A fixed one is followed from the inputs' first axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from gradir.ir import Graph, Input, Node, Tensor, Trait
from gradir.ir.binding import recurrent_states
from gradir.ir.dims import names_in
from gradir.ir.effects import value_operands
from gradir.ops.products import MatMul
from gradir.ops.reduction import Reduction, Sum
from gradir.ops.shape import Reshape, Transpose
from gradir.passes.batch_growth import batch_sizes, selections

_ANY_SIZE = 7919  # stands for a named size: a prime, so that no fixed batch size divides it


class BatchAxes:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        states = recurrent_states(graph.inputs)
        first_axes = [x.shape[0] for k, x in graph.inputs.items() if x.ndim and k not in states]
        self.fixed = next((size for size in first_axes if isinstance(size, int)), 0)
        """The batch size, or 0 if it has a name."""
        self.names = batch_sizes(graph)
        """The named sizes that add up over shards."""
        self._axes: dict[Tensor, set[int]] = {}
        """Has every tensor that is computed from a fixed batch, with no axes if they are lost."""
        if self.fixed:
            self.names.update(name for node in selections(graph) for name in node.bound_sizes())
            for node in nodes:
                if isinstance(node.op, Input) or any(x in self._axes for x in node.inputs):
                    self._axes |= {y: self._follow(node, y) for y in node.outputs}

    def of(self, x: Tensor) -> set[int]:
        named = {i for i, dim in enumerate(x.shape) if not self.names.isdisjoint(names_in([dim]))}
        return named or self._axes.get(x, set())

    def is_summed_by(self, node: Node) -> bool:
        """Whether the node adds up the examples, and leaves no axis of them."""
        match node.op, node.inputs:
            case Sum(axes), [x] if not self.of(x) and x in self._axes:
                return self._must_hold_batch(x, axes)
            case Sum(axes), [x]:
                return bool(self.of(x)) and self.of(x) <= set(axes)
            case MatMul(), operands if not self.of(node.outputs[0]):
                return any(self.of(x) for x in operands)
        return False

    def is_mixed_by(self, node: Node) -> bool:
        """Whether an example's result depends on other examples in a way that no sum expresses."""
        op, y = node.op, node.outputs[0]
        if isinstance(op, Reduction) and not isinstance(op, Sum):
            return not self.of(node.inputs[0]).isdisjoint(op.axes)
        if self.fixed == 1:  # an axis of size 1 cannot be told from the one that it was merged into
            return False
        if Trait.ALONG_AXES in op.traits and Trait.MOVES_DATA not in op.traits:
            along = op.attributes().get("axes") or [op.attributes().get("axis")]
            return not self.of(node.inputs[0]).isdisjoint(along)
        return len(self.of(y)) > 1

    def _must_hold_batch(self, x: Tensor, axes: Sequence[int]) -> bool:
        if self.fixed == 1:
            return 0 in axes and len(axes) == x.ndim
        fitting = {i for i, size in enumerate(_sizes(x)) if size % self.fixed == 0}
        return bool(fitting) and fitting <= set(axes)

    def _follow(self, node: Node, y: Tensor) -> set[int]:
        op = node.op
        pairs = [(x, axis) for x in value_operands(node) for axis in self._axes.get(x, ())]
        match op:
            case Input():
                return {0} if y.shape[:1] == (self.fixed,) else set()
            case Transpose(order):
                return {order.index(axis) for _, axis in pairs}
            case Reshape():
                return {i for x, axis in pairs for i in self._reshaped(x, axis, y)}
            case Reduction(axes):
                return {axis for _, axis in pairs if axis not in axes}
            case MatMul():
                return self._multiplied(op, node)
        if Trait.ELEMENTWISE in op.traits:
            return {axis + y.ndim - x.ndim for x, axis in pairs}
        for x, axis in pairs:
            if y.shape[axis : axis + 1] == (x.shape[axis],):
                return {axis}
        fitting = {i for i, size in enumerate(y.shape) if size == self.fixed}
        return fitting if pairs and len(fitting) == 1 else set()

    def _reshaped(self, x: Tensor, axis: int, y: Tensor) -> list[int]:
        """The result's axis that the examples go to, alone or merged with others."""
        old, new = _sizes(x), _sizes(y)
        start, end = math.prod(old[:axis]), math.prod(old[: axis + 1])
        starts = list(accumulate(new, mul, initial=1))
        within = [i for i in range(y.ndim) if start <= starts[i] < max(end, start + 1)]
        alone = [i for i in within if new[i] == self.fixed and starts[i + 1] <= end]
        merged = [i for i in range(y.ndim) if starts[i] <= start < starts[i + 1]]
        return (alone or merged)[:1]

    def _multiplied(self, op: MatMul, node: Node) -> set[int]:
        (a, b), (y,), found = node.inputs, node.outputs, set[int]()
        for x, kept, place in [(a, op.transpose_a - 2, -2), (b, -1 - op.transpose_b, -1)]:
            from_end = {axis - x.ndim for axis in self._axes.get(x, ())}
            if from_end & {-2, -1} - {kept}:  # the examples are added up
                return set()
            found |= {place if axis == kept else axis for axis in from_end}
        return {axis + y.ndim for axis in found}


def _sizes(x: Tensor) -> list[int]:
    return [size if isinstance(size, int) else _ANY_SIZE for size in x.shape]
