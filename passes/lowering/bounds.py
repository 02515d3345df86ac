"""Adds the range checks that onnxruntime's own gathers and scatters would make.

A generated kernel clamps every index that it loads, so it never leaves its arrays. The check then
makes the run fail, with the state unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import Check, Constant, Dim, Graph, Node, Tensor, Trait, derived_from, transform
from gradir.ir.spans import is_at_most, is_less
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import And, Less, LessOrEqual, Where
from gradir.ops.gather import ScatterAdd, Take, TakeAlongAxis
from gradir.ops.scatter import ScatterMax
from gradir.ops.shape import Broadcast
from gradir.ops.slicing import replace_at
from gradir.passes.lowering.support import has_known_shapes


def check_indices(graph: Graph) -> Graph:
    checks = {}
    for node in graph.nodes:
        if (size := indexed_size(node)) is None:
            continue
        indices = _original(node.inputs[1])
        if (indices, size) not in checks and not _is_in_range(indices, size):
            check = bounds_check(size)
            with derived_from(node.origin):
                checks[indices, size] = check, ops.all((indices >= -size) & (indices < size))
    return transform(graph.replace(checks=[*graph.checks, *checks.values()]), _scatter_one)


def bounds_check(size: Dim) -> Check:
    cause = f"an index is out of bounds for an axis of size {size}"
    return Check(f"the graph cannot run on these inputs: {cause}")


def _scatter_one(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """A checked scatter of one update, as in cross-entropy's gradient, is a selection."""
    match node.op, operands:
        case ScatterAdd(axis, size), [updates, indices] if (
            indexed_size(node) and updates.shape[axis] == 1
        ):
            positions = ops.arange(size).reshape(replace_at([1] * updates.ndim, axis, size))
            wanted = ops.where(indices < 0, indices + size, indices)
            return [ops.where(ops.equal(positions, wanted), updates, 0)]
    return None


def indexed_size(node: Node) -> Dim | None:
    """The size of the axis, if the node's second operand holds positions along one."""
    match node.op:
        case Take(axis) | TakeAlongAxis(axis) | ScatterMax(axis) if has_known_shapes(node):
            return node.inputs[0].shape[axis]
        case ScatterAdd(_, size) if has_known_shapes(node):
            return size
    return None


def _original(indices: Tensor) -> Tensor:
    while Trait.VIEW in indices.op.traits or isinstance(indices.op, Broadcast):
        indices = indices.inputs[0]
    return indices


def _is_in_range(indices: Tensor, size: Dim) -> bool:
    match indices:
        case Tensor(Constant(value)):
            return is_at_most(-size, int(value.min())) and is_less(int(value.max()), size)
        case Tensor(  # as the lookups and losses of `nn` guard theirs
            Where(),
            [Tensor(And(), [Tensor(LessOrEqual(), [low, a]), Tensor(Less(), [b, end])]), c, other],
        ):
            bounds = scalar_value(low), scalar_value(other), scalar_value(end)
            return a is b is c and bounds == (0, 0, size)
    return False
