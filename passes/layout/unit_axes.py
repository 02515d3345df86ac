"""Takes the axis of size 1 out of images that vmap has batched as batches of one.

Convolutions and pools do not have that axis, so a reshape would stand on either side of each, and
end every region of one layout.
"""

from __future__ import annotations

from dataclasses import replace

from gradir import ops
from gradir.ir import Graph, Tensor, rewrite, rewrites
from gradir.ir.traversal import nested_nodes
from gradir.ops.convolution import Convolution
from gradir.ops.elementwise import Elementwise
from gradir.ops.pooling import Pool
from gradir.ops.reduction import Reduction
from gradir.ops.shape import Reshape, Transpose
from gradir.ops.slicing import Concat, Pad
from gradir.passes.simplification import RULES

_LEAST_RANK = 5
"""The examples, the batch of one, the channels, and at least two axes of space."""


def drop_unit_batches(graph: Graph) -> Graph:
    """Move each reshape to (examples, 1, ...) behind the ops that do not need its second axis."""
    if not any(_splits_images(node.outputs[0]) for node in nested_nodes(graph.nodes)):
        return graph
    return rewrite(graph, [*RULES, _reshape_afterwards])


def _splits_images(x: Tensor) -> bool:
    """Whether `x` is the result of a convolution or a pool, as batches of one."""
    if not _is_unit_batch(x) or not isinstance(x.inputs[0].op, Convolution | Pool):
        return False
    return x.inputs[0].shape == (x.shape[0], *x.shape[2:])


@rewrites(Elementwise, Transpose, Reduction, Pad, Concat)
def _reshape_afterwards(tensor: Tensor) -> Tensor | None:
    op, ndim = tensor.op, tensor.ndim
    if tensor.shape[1:2] != (1,) or not any(map(_is_unit_batch, tensor.inputs)):
        return None
    operands = [_without_axis(x, 1 - ndim) for x in tensor.inputs]
    match op:
        case Elementwise():
            y = op(*operands)
        case Transpose([0, 1, *others]):
            y = ops.transpose(operands[0], [0, *(axis - 1 for axis in others)])
        case Reduction(axes) if axes[0] > 0:
            y = op.over(operands[0], [axis - 1 for axis in axes if axis > 1], keepdims=True)
        case Pad([first, (0, 0), *others]):
            y = Pad((first, *others))(*operands)
        case Concat(axis) if axis > 1:
            y = replace(op, axis=axis - 1)(*operands)
        case _:
            return None
    return y.reshape(tensor.shape)


def _is_unit_batch(x: Tensor) -> bool:
    return isinstance(x.op, Reshape) and x.ndim >= _LEAST_RANK and x.shape[1] == 1


def _without_axis(x: Tensor, axis: int) -> Tensor:
    """`x` without the axis of size 1 at this negative position, if it has that many."""
    return ops.squeeze(x, axis) if x.ndim >= -axis and x.shape[axis] == 1 else x
