"""Which nodes a generated kernel can compute."""

from __future__ import annotations

from gradir.ir import Node


def has_fixed_shapes(node: Node) -> bool:
    """Whether all its sizes are known, and none is 0."""
    is_fixed = all(x.type.is_static and x.size != 0 for x in node.inputs + node.outputs)
    return is_fixed and not node.op.size_names


def is_fusible(node: Node) -> bool:
    return has_fixed_shapes(node) and node.op.is_fusible(*(x.type for x in node.inputs))
