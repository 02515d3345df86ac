"""Rebuilds a node whose operands have changed size, with the sizes in its attributes updated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradir.ir import Dim, Node, Shape, ShapeError, Tensor, Trait, product, rebuild
from gradir.ir.effects import Effect
from gradir.onnx.importer.matching import always_agree, broadcastable
from gradir.ops.activation import AlongAxis
from gradir.ops.arithmetic import Div, Mul
from gradir.ops.batch_norm import OverBatch
from gradir.ops.convolution import Convolution
from gradir.ops.creation import DimValue, constant, scalar_value
from gradir.ops.gather import Take
from gradir.ops.normalization import Normalization
from gradir.ops.pooling import Pool, Upsample
from gradir.ops.products import MatMul
from gradir.ops.reduction import ArgMax, Reduction, Sum
from gradir.ops.resampling import Resample
from gradir.ops.shape import Broadcast, Reshape, Transpose
from gradir.ops.slicing import Concat, Pad, Slice
from gradir.ops.sorting import TopK

_FOR_ANY_SIZE = (
    AlongAxis | ArgMax | Concat | Effect | MatMul | Normalization | OverBatch | Pad | Reduction
) | (TopK | Transpose)


def resized(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of `node` on `operands`. It raises if the node depends on a size that changed."""
    op = node.op
    if isinstance(op, Div | Mul) and (divisor := _new_divisor(node, operands[0])) is not None:
        return rebuild(node, [operands[0], divisor])
    if all(old.shape == new.shape for old, new in zip(node.inputs, operands, strict=True)):
        return rebuild(node, operands)
    if Trait.ELEMENTWISE in op.traits:
        return rebuild(node, broadcastable(*_unstretched(node, operands)))
    old, new = node.inputs[0].shape, operands[0].shape
    changed = [axis for axis, dim in enumerate(old) if new[axis] != dim]
    match op:
        case Reshape(shape):
            return rebuild(node, operands, Reshape(_reshaped(old, new, shape)))
        case Broadcast(shape):
            sizes = tuple(new[axis] if axis in changed else dim for axis, dim in enumerate(shape))
            return rebuild(node, operands, Broadcast(sizes, op.uncertain))
        case Slice(starts, shape, steps) if all(shape[axis] == old[axis] for axis in changed):
            sizes = tuple(new[axis] if axis in changed else dim for axis, dim in enumerate(shape))
            return rebuild(node, operands, Slice(starts, sizes, steps))
        case Take(axis=axis) | Resample(axis=axis) if axis not in changed:
            return rebuild(node, operands)
        case Convolution() | Pool() | Upsample() if max(changed, default=0) < 2:
            return rebuild(node, operands)
    if not isinstance(op, _FOR_ANY_SIZE):
        raise ShapeError(f"this {op.kind} was built for {node.inputs[0].type}")
    return rebuild(node, operands)


def axis_after_reshape(old: Shape, axis: int, new: Shape) -> int | None:
    """The axis of `new` that holds all of `axis` of `old`, if there is one."""
    if len(old) == len(new) and all(map(always_agree, old, new)):
        return axis
    before = product(old[:axis])
    if old[axis] == 1:
        # Axes of size 1 that stand side by side are told apart by their order.
        ahead, candidates = (
            [a for a, dim in enumerate(shape) if dim == 1 and product(shape[:a]) == before]
            for shape in (old, new)
        )
        return candidates[min(ahead.index(axis), len(candidates) - 1)] if candidates else None
    for candidate in range(len(new)):
        start, end = product(new[:candidate]), product(new[: candidate + 1])
        if before % start == 0 and end % (before * old[axis]) == 0:
            return candidate
    return None


def _reshaped(old: Shape, new: Shape, target: Shape) -> Shape:
    if len(old) == len(target) and all(map(always_agree, old, target)):
        return new
    sizes = list(target)
    for axis, (was, now) in enumerate(zip(old, new, strict=True)):
        if was != now:
            if (place := axis_after_reshape(old, axis, target)) is None:
                raise ShapeError(f"this Reshape splits or drops axis {axis} of {old}, for {target}")
            sizes[place] = sizes[place] // was * now
    return tuple(sizes)


def _unstretched(node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    """An operand that was expanded to the old shape broadcasts to the new one by itself."""
    return [
        new.inputs[0] if isinstance(new.op, Broadcast) and new.shape == old.shape else new
        for old, new in zip(node.inputs, operands, strict=True)
    ]


def _new_divisor(node: Node, total: Tensor) -> Tensor | None:
    """If `node` turns a sum into a mean, and the sum now has other terms: its second operand."""
    old, new, divisor = _term_count(node.inputs[0]), _term_count(total), node.inputs[1]
    if old is None or new is None or old == new:
        return None
    if isinstance(divisor.op, DimValue) and isinstance(node.op, Div):
        return constant(new, divisor.dtype) if divisor.op.dim == old else None
    if (value := scalar_value(divisor)) is None or not isinstance(old, int):
        return None
    if isinstance(node.op, Div):
        return constant(new, divisor.dtype) if value == old else None
    return 1 / constant(new, divisor.dtype) if np.isclose(value * old, 1) else None


def _term_count(total: Tensor) -> Dim | None:
    while isinstance(total.op, Reshape):
        (total,) = total.inputs
    if not isinstance(total.op, Sum):
        return None
    return product(total.inputs[0].shape[axis] for axis in total.op.axes)
