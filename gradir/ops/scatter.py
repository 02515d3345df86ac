"""Adding and writing at computed indices."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir.ir import INT64, Array, Emitter, Op, ShapeError, Tensor, TensorLike, TensorType, Trait
from gradir.ir.types import common_dtype, normalize_axis, require_kind
from gradir.ops.creation import arange, as_operands
from gradir.ops.elementwise import equal, stop_gradient, where
from gradir.ops.gather import ScatterAdd, TakeAlongAxis, add_slices, checked_indices
from gradir.ops.shape import broadcast_to, zeros
from gradir.ops.slicing import pad_or_crop, replace_at


@dataclass(frozen=True)
class ScatterMax(Op):
    """Each element of x, raised to the updates whose index along `axis` points at it."""

    traits = Trait.ALONG_AXES | Trait.SELECTS
    axis: int

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        if updates.shape != indices.shape:
            raise ShapeError(f"cannot scatter {updates} by {indices}: their shapes differ")
        return x

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result, grid = x.copy(), np.indices(indices.shape, sparse=True)
        np.maximum.at(result, replace_at(grid, self.axis, indices), updates)
        return result

    def to_onnx(self, emit: Emitter, x: str, indices: str, updates: str) -> str:
        return emit.node("ScatterElements", x, indices, updates, axis=self.axis, reduction="max")


def overwrite(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, only: Tensor | None = None
) -> Tensor:
    """`x` with `updates` at `indices` along `axis`; the last wins. `only` masks the updates.

    The update that wins is gathered, so the gradient is a gather's.
    """
    count = updates.shape[axis]
    numbers = arange(count).reshape(replace_at([1] * x.ndim, axis, count)) + 1
    numbers = broadcast_to(numbers if only is None else where(only, numbers, 0), updates.shape)
    winners = ScatterMax(axis)(zeros(x.shape, INT64), indices, numbers)
    numbered = pad_or_crop(updates, replace_at([(0, 0)] * x.ndim, axis, (1, 0)))
    return where(winners > 0, TakeAlongAxis(axis)(numbered, winners), x)


def scatter_max(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`x`, raised to `updates` at `indices` along `axis`."""
    greatest = ScatterMax(axis)(stop_gradient(x), indices, stop_gradient(updates))
    return overwrite(
        x, indices, updates, axis, equal(updates, TakeAlongAxis(axis)(greatest, indices))
    )


def scatter_add(x: TensorLike, indices: TensorLike, updates: TensorLike, axis: int = 0) -> Tensor:
    """`x` with `updates` added at `indices` along `axis`. Updates at one index add up.

    `updates` broadcast to the shape of `take(x, indices, axis)`. If `indices` has as many axes as
    `x`, and `updates` no more, each index names one element instead, as in `take_along_axis`.
    """
    x, updates = as_operands(x, updates)
    common_dtype("scatter", x.type, updates.type)
    require_kind("scatter into", x.type, "fiu")
    axis = normalize_axis(axis, x.ndim)
    indices = checked_indices(indices, x, axis)
    by_element = updates.ndim <= indices.ndim == x.ndim
    picked = indices.shape[axis : axis + 1] if by_element else indices.shape
    shape = x.shape[:axis] + picked + x.shape[axis + 1 :]
    try:
        updates = broadcast_to(updates, shape)
        indices = broadcast_to(indices, shape) if by_element else indices
    except ShapeError:
        raise ShapeError(
            f"cannot add {updates.type} to {x.type} at {indices.type} along axis {axis}",
            hint=f"the updates must broadcast to {x.type.with_shape(shape)}",
        ) from None
    if by_element:
        return x + ScatterAdd(axis, x.shape[axis])(updates, indices)
    return x + add_slices(updates, indices, x.shape, axis)
