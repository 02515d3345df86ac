"""Reductions that are made of others: moments, norms and log-sum-exp."""

from __future__ import annotations

import math

from gradir.ir import FLOAT32, Axes, OptionError, Tensor, TensorLike, TensorType, product
from gradir.ir.types import normalize_axes
from gradir.ops.arithmetic import abs, square
from gradir.ops.creation import as_operands
from gradir.ops.elementwise import equal, isfinite, stop_gradient, where
from gradir.ops.shape import squeeze
from gradir.ops.transcendental import exp, log, sqrt


def wide_type(x: TensorType) -> TensorType:
    """`x` with an element type whose range and precision are enough for statistics."""
    return x if x.is_float and not x.is_half else TensorType(FLOAT32, x.shape)


def widened(x: Tensor) -> Tensor:
    """`x` cast to its `wide_type`."""
    return x.astype(wide_type(x.type).dtype)


def centered_moments(x: Tensor, axis: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """x - mean, the mean and the biased variance, of the rank of `x` and at least float32."""
    wide, axes = widened(x), normalize_axes(axis, x.ndim)
    mean = wide.mean(axes, keepdims=True)
    centered = wide - mean
    return centered, mean, square(centered).mean(axes, keepdims=True)


def var(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations from the mean, divided by their number less `ddof`."""
    (x,) = as_operands(x)
    return _narrowed(_variance(x, axis, ddof, keepdims), x)


def std(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Where all elements are equal, its gradient is 0."""
    (x,) = as_operands(x)
    return _narrowed(_root(_variance(x, axis, ddof, keepdims), 2), x)


def norm(x: TensorLike, ord: float = 2, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The vector norm of order `ord` over `axis`, or over everything. Its gradient at 0 is 0."""
    (x,) = as_operands(x)
    if isinstance(ord, str) or not ord >= 1:
        raise OptionError(f"the order of a norm must be a number of at least 1, not {ord!r}")
    if ord == math.inf:
        return abs(x).max(axis, keepdims=keepdims)
    powers = square(widened(x)) if ord == 2 else abs(widened(x)) ** ord
    return _narrowed(_root(powers.sum(axis, keepdims=keepdims), ord), x)


def logsumexp(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    (x,) = as_operands(x)
    wide, axes = widened(x), normalize_axes(axis, x.ndim)
    peak = stop_gradient(wide.max(axes, keepdims=True))
    peak = where(isfinite(peak), peak, 0)
    result = _narrowed(log(exp(wide - peak).sum(axes, keepdims=True)) + peak, x)
    return result if keepdims else squeeze(result, axes)


def _variance(x: Tensor, axis: Axes, ddof: int, keepdims: bool) -> Tensor:
    axes = normalize_axes(axis, x.ndim)
    wide = widened(x)
    deviations = square(wide - wide.mean(axes, keepdims=True))
    return deviations.sum(axes, keepdims=keepdims) / (product(x.shape[a] for a in axes) - ddof)


def _root(total: Tensor, order: float) -> Tensor:
    """The root of a sum of powers, without the infinite slope at 0."""
    if order == 1:
        return total
    return where(equal(total, 0), 0, sqrt(total) if order == 2 else total ** (1 / order))


def _narrowed(result: Tensor, x: Tensor) -> Tensor:
    return result.astype(x.dtype) if x.type.is_float else result
