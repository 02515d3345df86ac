"""The ops that do not care in which order their axes lie, and how to say the same in another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradir.ir import Op
from gradir.ops.activation import AlongAxis
from gradir.ops.batch_norm import OverBatch
from gradir.ops.blocking import Reblock
from gradir.ops.elementwise import Elementwise
from gradir.ops.normalization import Normalization
from gradir.ops.reduction import ArgMax, Reduction
from gradir.ops.shape import Broadcast, pick
from gradir.ops.slicing import Concat, Flip, Pad, Slice
from gradir.ops.stencils import Stencil


def reordered(op: Op, order: Sequence[int]) -> Op | None:
    """The op that does the same to operands transposed by `order`, if there is one."""
    match op:
        case Elementwise():
            return op
        case Reduction() | Normalization() | OverBatch() | Flip():
            return replace(op, axes=tuple(sorted(map(order.index, op.axes))))
        case AlongAxis() | ArgMax() | Concat():
            return replace(op, axis=order.index(op.axis))
        case Broadcast(shape):
            return replace(op, shape=pick(shape, order))
        case Pad(pads):
            return Pad(pick(pads, order))
        case Slice(starts, sizes, steps):
            return Slice(pick(starts, order), pick(sizes, order), pick(steps, order))
        case Stencil():
            return op.transposed(order)
        case Reblock():
            axes = tuple(map(order.index, op.axes))
            return replace(op, axes=axes, batch_axis=order.index(op.batch_axis))
    return None
