"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gradir.ir import (
    BOOL,
    INT64,
    Array,
    Axes,
    DType,
    Emitter,
    Op,
    Scalar,
    Shape,
    ShapeError,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    product,
    register_gradient,
)
from gradir.ir.scalars import greater_of, lesser_of, literal
from gradir.ir.types import normalize_axes, normalize_axis, require_kind
from gradir.ops.creation import as_tensor
from gradir.ops.elementwise import equal
from gradir.ops.shape import broadcast_to, squeeze
from gradir.ops.slicing import replace_at


@dataclass(frozen=True)
class Reduction(Op):
    """Reduces sorted, non-empty `axes` to size 1. The rank stays, which keeps rewrites simple."""

    function: ClassVar[Callable[..., Any]]
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require_kind(f"take the {self.kind.lower()} of", x, "fiu")
        return x.with_shape(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape))

    def evaluate(self, x: Array) -> Any:
        return type(self).function(x, self.axes, keepdims=True)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node(f"Reduce{self.kind}", x, emit.sizes(self.axes))

    def identity(self, dtype: DType) -> Scalar:
        """The result over no elements."""
        raise NotImplementedError

    def combine(self, a: Scalar, b: Scalar) -> Scalar:
        """The result over two parts, from that of each."""
        raise NotImplementedError

    @classmethod
    def over(cls, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
        x = as_tensor(x)
        axes = tuple(sorted(normalize_axes(axis, x.ndim)))
        reduced = cls(axes)(x) if axes else x
        return reduced if keepdims else squeeze(reduced, axes)


class Sum(Reduction):
    function = np.sum
    traits = Trait.REDUCES

    def identity(self, dtype: DType) -> Scalar:
        return literal(0, dtype)

    def combine(self, a: Scalar, b: Scalar) -> Scalar:
        return a + b


@register_gradient(Sum, linear=True)
def _sum_gradient(op: Sum, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (broadcast_to(g, x.shape),)


class Extreme(Reduction):
    traits = Trait.REDUCES | Trait.SELECTS

    def infer(self, x: TensorType) -> TensorType:
        if 0 in (x.shape[axis] for axis in self.axes):
            raise ShapeError(f"cannot take the {self.kind.lower()} over an empty axis of {x}")
        return super().infer(x)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if emit.type_of(x).dtype != INT64:
            return super().to_onnx(emit, x)
        for axis in self.axes:  # onnxruntime's own reduction goes wrong beyond 32 bits
            position = emit.node(f"Arg{self.kind}", x, axis=axis)
            x = emit.node("GatherElements", x, position, axis=axis)
        return x


class Max(Extreme):
    function = np.max

    def identity(self, dtype: DType) -> Scalar:
        return literal(np.iinfo(dtype).min if dtype.kind in "iu" else -math.inf, dtype)

    def combine(self, a: Scalar, b: Scalar) -> Scalar:
        return greater_of(a, b)


class Min(Extreme):
    function = np.min

    def identity(self, dtype: DType) -> Scalar:
        return literal(np.iinfo(dtype).max if dtype.kind in "iu" else math.inf, dtype)

    def combine(self, a: Scalar, b: Scalar) -> Scalar:
        return lesser_of(a, b)


@register_gradient(Extreme, linear=True)
def _extreme_gradient(op: Extreme, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    winners = equal(x, y).astype(x.dtype)
    return (winners * (g / winners.sum(op.axes, keepdims=True)),)


@dataclass(frozen=True)
class ArgMax(Op):
    """The index of the first maximum. The rank stays."""

    traits = Trait.ALONG_AXES
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require_kind("take the argmax of", x, "fiu")
        return TensorType(INT64, replace_at(x.shape, self.axis, 1))

    def evaluate(self, x: Array) -> Any:
        return x.argmax(self.axis, keepdims=True)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node("ArgMax", x, axis=self.axis)


def sum(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or over everything. That of booleans or small integers is int64."""
    x = as_tensor(x)
    is_small = not x.type.is_float and x.dtype.itemsize < 4
    return Sum.over(x.astype(INT64) if is_small else x, axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or over everything. That of integers or booleans is float32."""
    x = as_tensor(x)
    count = product(x.shape[a] for a in normalize_axes(axis, x.ndim))
    wide = x if x.type.is_float and not x.type.is_half else x.astype("float32")
    result = sum(wide, axis, keepdims=keepdims) / count
    return result.astype(x.dtype) if x.type.is_float else result


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element. Equal ones share the gradient evenly."""
    return Max.over(x, axis, keepdims)


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least element. Equal ones share the gradient evenly."""
    return Min.over(x, axis, keepdims)


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    # Counting in float32 has a kernel everywhere, and cannot round a count down to 0.
    return sum(as_tensor(x).astype(BOOL).astype("float32"), axis, keepdims=keepdims) > 0


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return ~any(~as_tensor(x).astype(BOOL), axis, keepdims=keepdims)


def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element along `axis`, or in the flattened tensor."""
    x = as_tensor(x)
    if axis is None:
        return ArgMax(0)(x.reshape(-1)).reshape([1] * x.ndim if keepdims else [])
    indices = ArgMax(normalize_axis(axis, x.ndim))(x)
    return indices if keepdims else squeeze(indices, axis)


def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first least element along `axis`, or in the flattened tensor."""
    x = as_tensor(x)
    if x.dtype.kind in "iu":  # the bitwise complement reverses the order and cannot overflow
        limits = np.iinfo(x.dtype)
        return argmax(limits.max + limits.min - x, axis, keepdims=keepdims)
    return argmax(-x, axis, keepdims=keepdims)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo the broadcasting of `shape` to the shape of `x`."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + shape
    stretched = [axis for axis, dim in enumerate(x.shape) if dim != aligned[axis]]
    if len(aligned) != x.ndim or [axis for axis in stretched if aligned[axis] != 1]:
        raise ShapeError(f"{x.type.with_shape(shape)} does not broadcast to {x.type}")
    return sum(x, stretched, keepdims=True).reshape(shape)
