"""Reading an axis at fractional positions, from which images are resized."""

from __future__ import annotations

from gradir.ir import FLOAT32, INT64, Dim, Tensor, require_choice
from gradir.ir.dims import max_dim
from gradir.ops.activation import Relu
from gradir.ops.arithmetic import abs, clip, maximum
from gradir.ops.creation import arange, constant
from gradir.ops.gather import take
from gradir.ops.products import MatMul
from gradir.ops.shape import moveaxis

ALIGNMENTS = ("half_pixel", "align_corners", "asymmetric")


def source_positions(old: Dim, new: Dim, alignment: str, step: float | None = None) -> Tensor:
    """Where each of `new` cells lies among `old` ones, as float32. `step` replaces old / new."""
    require_choice("alignment", alignment, ALIGNMENTS)
    cells = arange(new).astype(FLOAT32)
    if alignment == "align_corners":
        return cells * (constant(old - 1, FLOAT32) / max_dim(new - 1, 1))
    stride = constant(old, FLOAT32) / new if step is None else constant(step, FLOAT32)
    return (cells + 0.5) * stride - 0.5 if alignment == "half_pixel" else cells * stride


def take_nearest(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The cells at float `positions`, which are rounded down and kept within the axis."""
    return take(x, clip(positions, 0, x.shape[axis] - 1).astype(INT64), axis)


def interpolate(x: Tensor, axis: int, positions: Tensor, *, antialias: bool = False) -> Tensor:
    """Linear interpolation along `axis`. Beyond its ends the last cells repeat.

    With `antialias`, a shrinking axis widens the triangle of weights so that every cell counts.
    """
    old, new = x.shape[axis], positions.shape[0]
    if antialias:
        reach = maximum(constant(old, FLOAT32) / new, 1)
    else:
        reach, positions = constant(1.0), clip(positions, 0, old - 1)
    weights = Relu()(1 - abs(positions[:, None] - arange(old).astype(FLOAT32)) / reach)
    return mix_along(x, axis, (weights / weights.sum(1, keepdims=True)).astype(x.dtype))


def mix_along(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Cell i of the result is the sum over j of weights[i, j] times cell j along `axis`.

    A dense product beats gathering up to sizes of hundreds, and its gradient needs no scatter.
    """
    if axis == x.ndim - 1:
        return x @ weights.T
    return moveaxis(MatMul()(weights, moveaxis(x, axis, -2)), -2, axis)
