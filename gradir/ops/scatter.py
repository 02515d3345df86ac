"""Writing at computed indices. The update that wins is gathered, so the gradient is a gather's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir.ir import INT64, Array, Emitter, Op, ShapeError, Tensor, TensorType, Trait
from gradir.ops.creation import arange
from gradir.ops.elementwise import equal, stop_gradient, where
from gradir.ops.gather import TakeAlongAxis
from gradir.ops.shape import broadcast_to, zeros
from gradir.ops.slicing import pad_or_crop, replace_at


@dataclass(frozen=True)
class ScatterMax(Op):
    """Each element of x, raised to the updates whose index along `axis` points at it."""

    traits = Trait.SELECTS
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
    """`x` with `updates` at `indices` along `axis`; the last wins. `only` masks the updates."""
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
