"""Moves broadcasts down the graph, so that work is done on the small tensor, or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradir import ops
from gradir.ir import Tensor, product, rewrites
from gradir.ops.elementwise import Elementwise
from gradir.ops.products import MatMul
from gradir.ops.reduction import Sum
from gradir.ops.shape import Broadcast, Reshape, Transpose
from gradir.ops.slicing import Pad, Slice, replace_at


def before_broadcast(x: Tensor) -> Tensor:
    """The tensor that `x` repeats, or else `x`."""
    return x.inputs[0] if isinstance(x.op, Broadcast) and not x.op.uncertain else x


@rewrites(Broadcast)
def settle_broadcast(tensor: Tensor) -> Tensor | None:
    """Once the sizes are known a broadcast is certain, and two certain ones merge."""
    (x,) = tensor.inputs
    fits = all(old in (1, new) for old, new in zip(x.shape, tensor.shape, strict=True))
    if fits and (before_broadcast(tensor) is tensor or before_broadcast(x) is not x):
        return ops.broadcast_to(before_broadcast(x), tensor.shape)
    return None


@rewrites(Elementwise, Transpose)
def broadcast_afterwards(tensor: Tensor) -> Tensor | None:
    operands = tuple(map(before_broadcast, tensor.inputs))
    if operands == tensor.inputs:
        return None
    return ops.broadcast_to(tensor.op(*operands), tensor.shape)


@rewrites(Reshape)
def refill(tensor: Tensor) -> Tensor | None:
    """A repeated scalar is the same in any shape."""
    (x,) = tensor.inputs
    value = before_broadcast(x)
    if value is x or value.size != 1:
        return None
    return ops.broadcast_to(value.reshape(()), tensor.shape)


@rewrites(Reshape)
def reshape_before_broadcast(tensor: Tensor) -> Tensor | None:
    """For reshapes that only add or remove axes of size 1."""
    (x,) = tensor.inputs
    small = before_broadcast(x)
    if small is x or [n for n in x.shape if n != 1] != [n for n in tensor.shape if n != 1]:
        return None
    sizes = iter(n for n, whole in zip(small.shape, x.shape, strict=True) if whole != 1)
    shape = [1 if whole == 1 else next(sizes) for whole in tensor.shape]
    return ops.broadcast_to(small.reshape(shape), tensor.shape)


@rewrites(Sum)
def count_repeats(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Sum(axes) as total, [x]) if not x.type.is_half:  # the count may not fit
            small = before_broadcast(x)
            repeats = product(x.shape[axis] for axis in axes if small.shape[axis] == 1)
            if small is not x and repeats != 0:
                return ops.broadcast_to(total(small) * repeats, tensor.shape)
    return None


@rewrites(Pad, Slice)
def resize_before_broadcast(tensor: Tensor) -> Tensor | None:
    """The repeated axes that the op leaves alone can be repeated afterwards."""
    (x,) = tensor.inputs
    small = before_broadcast(x)
    op = tensor.op
    idle = [pair == (0, 0) for pair in op.pads] if isinstance(op, Pad) else [True] * x.ndim
    later = [
        skip and n == 1 != whole for skip, n, whole in zip(idle, small.shape, x.shape, strict=True)
    ]
    if not any(later):
        return None

    def reduced(values: Sequence[Any], repeated: int) -> tuple[Any, ...]:
        return tuple(repeated if skip else value for skip, value in zip(later, values, strict=True))

    if isinstance(op, Slice):
        op = Slice(reduced(op.starts, 0), reduced(op.sizes, 1), op.steps)
    return ops.broadcast_to(op(ops.broadcast_to(small, reduced(x.shape, 1))), tensor.shape)


@rewrites(MatMul)
def multiply_one_row(tensor: Tensor) -> Tensor | None:
    """Equal rows have equal products. The basis vectors of a Laplacian are such rows."""
    match tensor:
        case Tensor(MatMul(transpose_a=False) as multiply, [a, b]):
            small = before_broadcast(a)
            if small.shape[-2] != a.shape[-2]:
                row = ops.broadcast_to(small, replace_at(a.shape, a.ndim - 2, 1))
                return ops.broadcast_to(multiply(row, b), tensor.shape)
    return None


RULES = (
    resize_before_broadcast,
    multiply_one_row,
    settle_broadcast,
    broadcast_afterwards,
    refill,
    reshape_before_broadcast,
    count_repeats,
)
