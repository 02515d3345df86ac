"""Ops that rearrange or repeat elements: reshape, transpose and broadcast."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gradir.ir import (
    INDEX_MAP,
    Array,
    Dim,
    DimLike,
    Emitter,
    Indices,
    Op,
    Operand,
    Scalar,
    Shape,
    ShapeError,
    Symbolic,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    as_shape,
    product,
    register_batching,
    register_gradient,
)
from gradir.ir.dims import is_negative
from gradir.ir.indices import Index, ravel, unravel
from gradir.ir.types import normalize_axes
from gradir.ops.creation import as_tensor, constant

Item = TypeVar("Item")


@dataclass(frozen=True)
class Reshape(Op):
    """Symbolic sizes that cannot be compared now are checked once their values are known."""

    traits = INDEX_MAP | Trait.VIEW
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        result = x.with_shape(self.shape)
        surplus = x.size - result.size
        if is_negative(surplus) or is_negative(-surplus) or any(map(is_negative, self.shape)):
            raise ShapeError(f"cannot reshape {x} to {result}: the numbers of elements differ")
        return result

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def element(self, index: Indices, x: Operand) -> Scalar:
        return x[unravel(ravel(index, self.shape), x.shape)]

    def to_onnx(self, emit: Emitter, x: str) -> str:
        shape = self.shape
        if sum(isinstance(dim, Symbolic) for dim in shape) == 1 and 0 not in shape:
            shape = tuple(-1 if isinstance(dim, Symbolic) else dim for dim in shape)
        return emit.node("Reshape", x, emit.sizes(shape), allowzero=int(-1 not in shape))


@register_gradient(Reshape, linear=True)
def _reshape_gradient(op: Reshape, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (Reshape(x.shape)(g),)


@register_batching(Reshape)
def _batch_reshape(op: Reshape, x: Tensor) -> Tensor:
    return Reshape((x.shape[0], *op.shape))(x)


@dataclass(frozen=True)
class Transpose(Op):
    """Axis i of the result is axis `order[i]` of the operand."""

    traits = INDEX_MAP
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.ndim)):
            raise ShapeError(f"cannot transpose {x} by {self.order}: name each axis once")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def element(self, index: Indices, x: Operand) -> Scalar:
        return x[pick(index, inverse_order(self.order))]

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node("Transpose", x, perm=self.order)


@register_gradient(Transpose, linear=True)
def _transpose_gradient(op: Transpose, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (transpose(g, inverse_order(op.order)),)


@register_batching(Transpose)
def _batch_transpose(op: Transpose, x: Tensor) -> Tensor:
    return Transpose((0, *(axis + 1 for axis in op.order)))(x)


@dataclass(frozen=True)
class Broadcast(Op):
    """Repeats along the axes of size 1. The rank stays.

    With `uncertain`, a symbolic size may be either 1 or the target's, as imported graphs allow.
    """

    traits = INDEX_MAP
    shape: Shape
    uncertain: bool = False

    def infer(self, x: TensorType) -> TensorType:
        def fits(old: Dim, new: Dim) -> bool:
            return old in (1, new) or (self.uncertain and isinstance(old * new, Symbolic))

        result = x.with_shape(self.shape)
        if x.ndim != result.ndim or not all(map(fits, x.shape, self.shape)):
            raise ShapeError(f"cannot broadcast {x} to {result}")
        return result

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, [int(dim) for dim in self.shape])

    def element(self, index: Indices, x: Operand) -> Scalar:
        return x[map(Index.confined, index, x.shape)] if self.uncertain else x.broadcast(index)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        pairs = zip(emit.type_of(x).shape, self.shape, strict=True)
        return emit.node("Expand", x, emit.sizes(1 if old == new else new for old, new in pairs))


@register_gradient(Broadcast, linear=True)
def _broadcast_gradient(op: Broadcast, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    pairs = list(zip(x.shape, y.shape, strict=True))
    if all(old in (1, new) for old, new in pairs):
        return (g,)
    # Splitting each axis into (copies, original) is right whether or not it was stretched.
    split = g.reshape([size for old, new in pairs for size in (new // old, old)])
    return (split.sum(range(0, split.ndim, 2)),)


@register_batching(Broadcast)
def _batch_broadcast(op: Broadcast, x: Tensor) -> Tensor:
    return Broadcast((x.shape[0], *op.shape), op.uncertain)(x)


def pick(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[index] for index in order)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def reshape(x: TensorLike, shape: DimLike | Iterable[DimLike]) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    x, dims = as_tensor(x), as_shape(shape)
    if dims.count(-1) == 1:
        known = product(dim for dim in dims if dim != -1)
        leftover = x.size % known if known != 0 else 1
        if isinstance(leftover, int) and leftover:
            raise ShapeError(f"cannot reshape {x.type} to {dims}: {known} does not divide {x.size}")
        dims = tuple(x.size // known if dim == -1 else dim for dim in dims)
    return x if dims == x.shape else Reshape(dims)(x)


def expand_dims(x: TensorLike, axis: int | Iterable[int]) -> Tensor:
    """`x` with axes of size 1 at these positions of the result."""
    x = as_tensor(x)
    listed = list(axis) if isinstance(axis, Iterable) else [axis]
    shape = list(x.shape)
    for position in sorted(normalize_axes(listed, x.ndim + len(listed))):
        shape.insert(position, 1)
    return reshape(x, shape)


def squeeze(x: TensorLike, axis: int | Iterable[int] | None = None) -> Tensor:
    """`x` without these axes of size 1, or without all of them."""
    x = as_tensor(x)
    axes = [a for a in normalize_axes(axis, x.ndim) if axis is not None or x.shape[a] == 1]
    if any(x.shape[a] != 1 for a in axes):
        raise ShapeError(f"cannot squeeze axis {axis} of {x.type}: its size is not 1")
    return reshape(x, [dim for a, dim in enumerate(x.shape) if a not in axes])


def with_rank(x: Tensor, ndim: int) -> Tensor:
    """`x` with leading axes of size 1, as broadcasting sees it."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def transpose(x: TensorLike, axes: Iterable[int] | None = None) -> Tensor:
    """`x` with its axes in this order, or reversed."""
    x = as_tensor(x)
    order = normalize_axes(reversed(range(x.ndim)) if axes is None else axes, x.ndim)
    return x if order == tuple(range(x.ndim)) else Transpose(order)(x)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    x = as_tensor(x)
    (first,), (second,) = normalize_axes(axis1, x.ndim), normalize_axes(axis2, x.ndim)
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return transpose(x, order)


def moveaxis(x: TensorLike, source: int, destination: int) -> Tensor:
    x = as_tensor(x)
    (old,), (new,) = normalize_axes(source, x.ndim), normalize_axes(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis != old]
    order.insert(new, old)
    return transpose(x, order)


def broadcast_to(x: TensorLike, shape: DimLike | Iterable[DimLike]) -> Tensor:
    x, dims = as_tensor(x), as_shape(shape)
    x = with_rank(x, len(dims))
    return x if x.shape == dims else Broadcast(dims)(x)


def full(shape: DimLike | Iterable[DimLike], value: float, dtype: DTypeLike = "float32") -> Tensor:
    return broadcast_to(constant(value, dtype), shape)


def zeros(shape: DimLike | Iterable[DimLike], dtype: DTypeLike = "float32") -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: DimLike | Iterable[DimLike], dtype: DTypeLike = "float32") -> Tensor:
    return full(shape, 1, dtype)


def zeros_like(x: Tensor) -> Tensor:
    return zeros(x.shape, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    return ones(x.shape, x.dtype)
