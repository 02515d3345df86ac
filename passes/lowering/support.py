"""Which nodes a generated kernel can compute."""

from __future__ import annotations

from gradir.ir import Node
from gradir.ir.spans import is_at_most, is_known_at_launch


def has_fixed_shapes(node: Node) -> bool:
    """Whether all its sizes are integers, and none is 0."""
    is_fixed = all(x.type.is_static and x.size != 0 for x in node.inputs + node.outputs)
    return is_fixed and not node.op.size_names


def has_known_shapes(node: Node) -> bool:
    """Whether all its sizes are known when it is launched, and none can be 0."""
    dims = (dim for x in node.inputs + node.outputs for dim in x.shape)
    is_known = all(is_known_at_launch(dim) and is_at_most(1, dim) for dim in dims)
    return is_known and all(name.span for name in node.op.size_names)


def is_fusible(node: Node) -> bool:
    return has_known_shapes(node) and node.op.is_fusible(*(x.type for x in node.inputs))
