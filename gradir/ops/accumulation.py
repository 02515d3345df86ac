"""Running sums and products along axes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gradir.ir import (
    BOOL,
    INT64,
    Array,
    Axes,
    Emitter,
    Op,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    register_gradient,
)
from gradir.ir.types import normalize_axes, normalize_axis, require_kind
from gradir.ops.creation import as_tensor
from gradir.ops.elementwise import equal, where
from gradir.ops.reduction import Reduction
from gradir.ops.shape import squeeze
from gradir.ops.slicing import concatenate, split_by_sizes


@dataclass(frozen=True)
class CumSum(Op):
    traits = Trait.ALONG_AXES | Trait.FINITE_AT_ZERO
    axis: int
    exclusive: bool
    reverse: bool

    def infer(self, x: TensorType) -> TensorType:
        require_kind("accumulate", x, "fi")
        return x

    def evaluate(self, x: Array) -> Array:
        rows = np.moveaxis(x, self.axis, 0)[:: -1 if self.reverse else 1]
        if self.exclusive:
            rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
        return np.moveaxis(rows.cumsum(0)[:: -1 if self.reverse else 1], 0, self.axis)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        axis = emit.constant(self.axis, INT64)
        return emit.node(
            "CumSum", x, axis, exclusive=int(self.exclusive), reverse=int(self.reverse)
        )


@register_gradient(CumSum, linear=True)
def _cumsum_gradient(op: CumSum, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (replace(op, reverse=not op.reverse)(g),)


class Prod(Reduction):
    """Serves sizes that are not known yet. Others are multiplied out pairwise."""

    traits = Trait.ALONG_AXES | Trait.FINITE_AT_ZERO
    function = np.prod


@register_gradient(Prod, linear=True)
def _prod_gradient(op: Prod, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    # The product of the others, without dividing by a zero. A single other zero stays a factor,
    # which keeps second derivatives right; only third ones would need pairs of zeros.
    is_zero = equal(x, 0)
    nonzero, zeros, flags = where(is_zero, 1, x), where(is_zero, x, 0), is_zero.astype(x.dtype)
    count = flags.sum(op.axes, keepdims=True) - flags
    other_zero = zeros.sum(op.axes, keepdims=True) - zeros
    factor = where(count < 1, 1, where(count < 2, other_zero, 0))
    return (g * (op(nonzero) / nonzero * factor),)


def cumsum(
    x: TensorLike, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Running sums along `axis`, or over the flattened tensor.

    `exclusive` leaves out each element itself, and `reverse` runs from the end.
    """
    x = as_tensor(x)
    x = x.astype(INT64) if x.dtype == BOOL else x
    if axis is None:
        x, axis = x.reshape(-1), 0
    return CumSum(normalize_axis(axis, x.ndim), bool(exclusive), bool(reverse))(x)


def prod(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or over everything. Its gradient is right at zeros too."""
    x = as_tensor(x)
    axes = normalize_axes(axis, x.ndim)
    for a in axes:
        while isinstance(n := x.shape[a], int) and n > 1:
            left, right, odd = split_by_sizes(x, [n // 2, n // 2, n % 2], a)
            x = concatenate([left * right, odd], a) if n % 2 else left * right
    x = Prod.over(x, [a for a in axes if x.shape[a] != 1], keepdims=True)
    return x if keepdims else squeeze(x, axes)
