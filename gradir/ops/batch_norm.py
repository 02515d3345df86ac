"""Batch normalisation in training mode, and its gradient, each as one op.

Data may be halves. The arithmetic, the parameters and the statistics are at least float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradir.ir import (
    Composite,
    Dim,
    DTypeError,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    product,
    register_gradient,
)
from gradir.ir.types import require_kind
from gradir.ops.shape import broadcast_to
from gradir.ops.statistics import centered_moments, wide_type, widened
from gradir.ops.transcendental import sqrt


@dataclass(frozen=True)
class OverBatch(Composite):
    """Base of batch norm and its gradient, which take statistics over the sorted `axes`.

    All operands and results have the rank of x. To move a layout across one, renumber `axes`.
    """

    axes: tuple[int, ...]
    epsilon: float

    def count(self, x: Tensor) -> Dim:
        """The number of elements behind each statistic."""
        return product(x.shape[axis] for axis in self.axes)

    def deviation(self, variance: Tensor) -> Tensor:
        """The standard deviation that x is divided by."""
        return sqrt(variance + self.epsilon)

    def _statistic_type(self, x: TensorType, *per_channel: TensorType) -> TensorType:
        """The type of the mean and the variance, to which `per_channel` must broadcast."""
        require_kind("normalise", x, "f")
        statistic = wide_type(x).with_shape(
            1 if axis in self.axes else size for axis, size in enumerate(x.shape)
        )
        for operand in per_channel:
            if operand.dtype != statistic.dtype:
                raise DTypeError(f"normalising {x} takes {statistic.dtype}, not {operand}")
            pairs = zip(operand.shape, statistic.shape, strict=False)
            if operand.ndim != x.ndim or any(size not in (1, full) for size, full in pairs):
                raise ShapeError(f"{operand} does not fit the statistics {statistic} of {x}")
        return statistic


class BatchNorm(OverBatch):
    """(x, gamma, beta) -> (y, mean, biased variance)."""

    traits = Trait.NORMALIZES

    def infer(self, x: TensorType, gamma: TensorType, beta: TensorType) -> tuple[TensorType, ...]:
        statistic = self._statistic_type(x, gamma, beta)
        return x, statistic, statistic

    def expand(self, x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        centered, mean, variance = centered_moments(x, self.axes)
        return self._affine(centered, variance, gamma, beta).astype(x.dtype), mean, variance

    def normalize(
        self, x: Tensor, mean: Tensor, variance: Tensor, gamma: Tensor, beta: Tensor
    ) -> Tensor:
        """y from known statistics, by elementwise ops alone."""
        return self._affine(widened(x) - mean, variance, gamma, beta).astype(x.dtype)

    def _affine(self, centered: Tensor, variance: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return centered * (gamma / self.deviation(variance)) + beta


class BatchNormGradient(OverBatch):
    """(g, x, gamma, mean, variance) -> (dx, dgamma, dbeta), for the gradient g of y.

    dx has the type of x, though g may be wider. dgamma and dbeta have that of the statistics.
    The mean and the variance must be the results of the `BatchNorm` node itself: higher derivatives
    reach x through them.
    """

    traits = Trait.ALONG_AXES

    def infer(
        self, g: TensorType, x: TensorType, *per_channel: TensorType
    ) -> tuple[TensorType, ...]:
        if wide_type(g) != wide_type(x):
            raise ShapeError(f"the gradient {g} does not fit {x}")
        statistic = self._statistic_type(x, *per_channel)
        return x, statistic, statistic

    def expand(
        self, g: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        g, centered, deviation = widened(g), widened(x) - mean, self.deviation(variance)
        dbeta = g.sum(self.axes, keepdims=True)
        dgamma = (g * centered).sum(self.axes, keepdims=True) / deviation
        # The least-squares line of g over the centred x, which normalising takes away.
        slope, intercept = dgamma / deviation / self.count(x), dbeta / self.count(x)
        dx = (g - (centered * slope + intercept)) * (gamma / deviation)
        return dx.astype(x.dtype), dgamma, dbeta


@register_gradient(BatchNorm, linear=True)
def _batch_norm_gradient(
    op: BatchNorm,
    g: Sequence[Tensor | None],
    y: Sequence[Tensor],
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (by_y, by_mean, by_variance), (_, mean, variance) = g, y
    parts: list[Tensor] = []
    dgamma = dbeta = None
    if by_y is not None:
        gradient = BatchNormGradient(op.axes, op.epsilon)
        dx, dgamma, dbeta = gradient.apply(by_y, x, gamma, mean, variance)
        if by_mean is None and by_variance is None:
            return dx, dgamma, dbeta
        parts.append(widened(dx))
    if by_mean is not None:
        parts.append(by_mean / op.count(x))
    if by_variance is not None:
        parts.append((widened(x) - mean) * (by_variance * 2 / op.count(x)))
    return broadcast_to(sum(parts[1:], parts[0]), x.shape).astype(x.dtype), dgamma, dbeta
