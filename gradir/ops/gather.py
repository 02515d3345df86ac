"""Reading at computed indices, and its gradient, adding at them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradir.ir import (
    INDEX_MAP,
    INT64,
    Array,
    Composite,
    Dim,
    Emitter,
    Indices,
    Op,
    Operand,
    Scalar,
    Shape,
    ShapeError,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    product,
    register_batching,
    register_gradient,
)
from gradir.ir.types import broadcast_shapes, normalize_axis, require_kind
from gradir.ops.batch_axis import along_next_axes
from gradir.ops.creation import arange, as_tensor
from gradir.ops.shape import Reshape, broadcast_to, moveaxis, transpose
from gradir.ops.slicing import replace_at


@dataclass(frozen=True)
class Take(Op):
    """Whole slices along `axis`, in the shape of the indices."""

    traits = INDEX_MAP
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.take(x, indices, self.axis)

    def element(self, index: Indices, x: Operand, indices: Operand) -> Scalar:
        end = self.axis + len(indices.shape)
        position = indices[index[self.axis : end]].as_index(x.shape[self.axis])
        return x[(*index[: self.axis], position, *index[end:])]

    def to_onnx(self, emit: Emitter, x: str, indices: str) -> str:
        return emit.node("Gather", x, indices, axis=self.axis)


@register_gradient(Take, linear=True)
def _take_gradient(
    op: Take, g: Tensor, y: Tensor, x: Tensor, indices: Tensor
) -> tuple[Tensor, None]:
    return add_slices(g, indices, x.shape, op.axis), None


def add_slices(slices: Tensor, indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """Zeros of `shape`, to which each of the slices is added at its index along `axis`."""
    rows = slices.reshape(replace_at(shape, axis, indices.size))
    column = indices.reshape(replace_at([1] * len(shape), axis, indices.size))
    return ScatterAdd(axis, shape[axis])(rows, broadcast_to(column, rows.shape))


@register_batching(Take)
def _batch_take(op: Take, x: Tensor, indices: Tensor, *, mapped: Sequence[bool]) -> Tensor:
    if not mapped[0]:
        return moveaxis(op(x, indices), op.axis, 0)
    axis = op.axis + 1
    if not mapped[1]:
        return Take(axis)(x, indices)
    count, *picks = indices.shape
    column = indices.reshape(count, *replace_at([1] * (x.ndim - 1), op.axis, product(picks)))
    found = take_along_axis(x, column, axis)
    return found.reshape(*x.shape[:axis], *picks, *x.shape[axis + 1 :])


@dataclass(frozen=True)
class TakeAlongAxis(Op):
    """One element for each index. The other axes of both operands are equal."""

    traits = INDEX_MAP
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_shape(indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, indices, self.axis)

    def element(self, index: Indices, x: Operand, indices: Operand) -> Scalar:
        return x[replace_at(index, self.axis, indices[index].as_index(x.shape[self.axis]))]

    def to_onnx(self, emit: Emitter, x: str, indices: str) -> str:
        return emit.node("GatherElements", x, indices, axis=self.axis)


@register_gradient(TakeAlongAxis, linear=True)
def _take_along_axis_gradient(
    op: TakeAlongAxis, g: Tensor, y: Tensor, x: Tensor, indices: Tensor
) -> tuple[Tensor, None]:
    return ScatterAdd(op.axis, x.shape[op.axis])(g, indices), None


@dataclass(frozen=True)
class ScatterAdd(Op):
    """Zeros of length `size` along `axis`, to which each update is added at its index."""

    traits = Trait.FINITE_AT_ZERO
    axis: int
    size: Dim

    def infer(self, updates: TensorType, indices: TensorType) -> TensorType:
        if updates.shape != indices.shape:
            raise ShapeError(f"cannot scatter {updates} by {indices}: their shapes differ")
        return updates.with_shape(replace_at(updates.shape, self.axis, self.size))

    def evaluate(self, updates: Array, indices: Array) -> Array:
        result = np.zeros(replace_at(updates.shape, self.axis, self.size), updates.dtype)
        grid = np.indices(indices.shape, sparse=True)
        np.add.at(result, replace_at(grid, self.axis, indices), updates)
        return result

    def to_onnx(self, emit: Emitter, updates: str, indices: str) -> str:
        # ScatterND would need fewer indices, but loses repeated updates on several threads.
        result = self.infer(emit.type_of(updates), emit.type_of(indices))
        zeros = emit.node("Expand", emit.constant(0, result.dtype), emit.sizes(result.shape))
        return emit.node(
            "ScatterElements", zeros, indices, updates, axis=self.axis, reduction="add"
        )


@register_gradient(ScatterAdd, linear=True)
def _scatter_add_gradient(
    op: ScatterAdd, g: Tensor, y: Tensor, updates: Tensor, indices: Tensor
) -> tuple[Tensor, None]:
    return TakeAlongAxis(op.axis)(g, indices), None


@dataclass(frozen=True)
class IndexInExample(Composite):
    """From indices into a flattened batch to indices into each flattened example of `size`.

    The examples lie along the first axis, and each one's indices point into that example.
    """

    size: Dim

    def infer(self, indices: TensorType) -> TensorType:
        return indices

    def expand(self, indices: Tensor) -> Tensor:
        count = indices.shape[0]
        return indices - (arange(count) * self.size).reshape(count, *[1] * (indices.ndim - 1))


@register_batching(TakeAlongAxis, ScatterAdd)
def _batch_by_indices(op: TakeAlongAxis | ScatterAdd, x: Tensor, indices: Tensor) -> Tensor:
    # A batched pool's flat indices serve as they are: that is the form that passes look for.
    source, size = indices, op.size if isinstance(op, ScatterAdd) else x.shape[-1]
    while isinstance(source.op, Reshape):
        (source,) = source.inputs
    count = x.shape[0]
    if x.ndim != 2 or source.op != IndexInExample(size) or source.shape[0] != count:
        return along_next_axes(op)(x, indices)
    operands = x.reshape(x.size), source.inputs[0].reshape(indices.size)
    if isinstance(op, ScatterAdd):
        return ScatterAdd(0, count * size)(*operands).reshape(count, size)
    return op(*operands).reshape(indices.shape)


def as_indices(indices: TensorLike) -> Tensor:
    tensor = as_tensor(indices)
    require_kind("index with", tensor.type, "iu")
    return tensor.astype(INT64)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or its elements if `axis` is None."""
    x = as_tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis(axis, x.ndim)
    return Take(axis)(x, checked_indices(indices, x, axis))


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """For each index, that element of `x` along `axis`. The other axes broadcast."""
    x = as_tensor(x)
    axis = normalize_axis(axis, x.ndim)
    indices = checked_indices(indices, x, axis)
    if indices.ndim != x.ndim:
        raise ShapeError(f"cannot index {x.type} along an axis by {indices.type}: ranks differ")
    others = [t.type.with_shape(replace_at(t.shape, axis, 1)) for t in (x, indices)]
    shape = broadcast_shapes(f"index along axis {axis} with", *others)
    operands = [broadcast_to(t, replace_at(shape, axis, t.shape[axis])) for t in (x, indices)]
    return TakeAlongAxis(axis)(*operands)


def checked_indices(indices: TensorLike, x: Tensor, axis: int) -> Tensor:
    """`indices` as int64. Those known now are checked against the axis now."""
    tensor, size = as_indices(indices), x.shape[axis]
    if not isinstance(indices, Tensor) and isinstance(size, int) and not tensor.op.size_names:
        values = np.asarray(indices)
        if (outside := (values < -size) | (values >= size)).any():
            first = values[outside].flat[0]
            raise ShapeError(f"index {first} is out of range for axis {axis} of {x.type}")
    return tensor


def transpose_by_rows(x: Tensor, order: Sequence[int]) -> Tensor:
    """The elements of a transposition, as a gather of the rows that stay together, in any shape.

    onnxruntime gathers on all threads, and transposes on one. It would also merge a Transpose with
    a neighbouring one, into one that moves single elements and takes five times as long as both.
    """
    count = max((index + 1 for index, axis in enumerate(order) if axis != index), default=0)
    if not x.type.is_static or not x.size or count == x.ndim:
        return transpose(x, order)
    rows = transpose(arange(product(x.shape[:count])).reshape(x.shape[:count]), order[:count])
    return Take(0)(x.reshape(rows.size, product(x.shape[count:])), rows)
