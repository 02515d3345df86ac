"""Sorting, and the greatest or least elements along an axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir.ir import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    Dim,
    DimLike,
    Emitter,
    Op,
    ShapeError,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    as_dim,
    register_gradient,
)
from gradir.ir.dims import is_negative
from gradir.ir.types import is_float, normalize_axis, require_kind
from gradir.ops.arithmetic import minimum
from gradir.ops.creation import as_tensor
from gradir.ops.elementwise import isnan, where
from gradir.ops.gather import ScatterAdd, TakeAlongAxis
from gradir.ops.slicing import replace_at
from gradir.ops.statistics import widened


@dataclass(frozen=True)
class TopK(Op):
    """Values and their indices, best first. Among equals the lower index comes first."""

    traits = Trait.ALONG_AXES | Trait.SELECTS
    k: Dim
    axis: int
    largest: bool

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require_kind("rank", x, "fi")
        if is_negative(self.k) or is_negative(x.shape[self.axis] - self.k):
            raise ShapeError(f"cannot take the top {self.k} along axis {self.axis} of {x}")
        values = x.with_shape(replace_at(x.shape, self.axis, self.k))
        return values, values.with_dtype(INT64)

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        descending = -x if is_float(x.dtype) else ~x  # the least integer has no negative
        order = np.argsort(descending if self.largest else x, self.axis, kind="stable")
        indices = np.take(order, np.arange(int(self.k)), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def to_onnx(self, emit: Emitter, x: str) -> tuple[str, ...]:
        k = emit.sizes([self.k])
        return emit.multi_node("TopK", 2, x, k, axis=self.axis, largest=int(self.largest))


@register_gradient(TopK, linear=True)
def _top_k_gradient(
    op: TopK, g: tuple[Tensor, None], y: tuple[Tensor, Tensor], x: Tensor
) -> tuple[Tensor]:
    return (ScatterAdd(op.axis, x.shape[op.axis])(g[0], y[1]),)


def top_k(
    x: TensorLike, k: DimLike, axis: int = -1, *, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` greatest elements along `axis`, or the least, in order, and their indices."""
    x = as_tensor(x)
    values, indices = TopK(as_dim(k), normalize_axis(axis, x.ndim), largest).apply(x)
    return values, indices


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The elements in order along `axis`, or all of them if it is None. NaN counts as greatest."""
    x, axis = _along(x, axis)
    return TakeAlongAxis(axis)(x, argsort(x, axis, descending=descending))


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The int64 indices that sort `x`. Equal elements keep their order."""
    x, axis = _along(x, axis)
    return top_k(_sort_key(x), x.shape[axis], axis, largest=bool(descending))[1]


def _along(x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (x.reshape(-1), 0) if axis is None else (x, normalize_axis(axis, x.ndim))


def _sort_key(x: Tensor) -> Tensor:
    """Values in the same order, of a type that onnxruntime's TopK takes. A NaN would derail it."""
    if x.type.is_float:
        # In a wider type there is room above the infinity. float64 gives up its second greatest.
        wide = x.astype(FLOAT64) if x.dtype == FLOAT32 else widened(x)
        top = np.finfo(wide.dtype).max
        finite = minimum(wide, np.nextafter(top, 0, dtype=wide.dtype))
        return where(isnan(wide), np.inf, where(wide > top, top, finite))
    return (x + 2**63 if x.dtype == np.uint64 else x).astype(INT64)
