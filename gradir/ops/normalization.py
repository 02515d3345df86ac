"""Normalisation. Data may be halves; arithmetic, parameters and statistics are at least float32."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gradir.ir import (
    FLOAT64,
    Composite,
    Emitter,
    Op,
    Shape,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    product,
    register_gradient,
)
from gradir.ir.types import broadcast_shapes, common_dtype, normalize_axes, require_kind
from gradir.ops.arithmetic import square
from gradir.ops.batch_norm import BatchNorm
from gradir.ops.creation import constant
from gradir.ops.pooling import AveragePool
from gradir.ops.shape import broadcast_to, with_rank
from gradir.ops.statistics import centered_moments, wide_type, widened
from gradir.ops.transcendental import exp, log, sqrt
from gradir.ops.window import Window


@dataclass(frozen=True)
class Normalization(Op):
    """Brings each slice over the sorted `axes` to mean 0 and variance 1.

    All operands and results have the rank of x. To move a layout across it, renumber `axes`.
    """

    traits = Trait.NORMALIZES
    axes: tuple[int, ...]
    epsilon: float

    def _has_kernel(self, x: TensorType) -> bool:
        trailing = tuple(range(x.ndim - len(self.axes), x.ndim))
        return self.axes == trailing and x.dtype != FLOAT64

    def _emit_kernel(self, emit: Emitter, outputs: int, *operands: str) -> tuple[str, ...]:
        attributes = {"axis": self.axes[0], "epsilon": self.epsilon}
        return emit.multi_node("LayerNormalization", outputs, *operands, **attributes)


class Standardize(Normalization, Composite):
    """The normalised x, and the reciprocal of the standard deviation that it was divided by."""

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require_kind("normalise", x, "f")
        shape = (1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return x, wide_type(x).with_shape(shape)

    def to_onnx(self, emit: Emitter, x: str) -> tuple[str, ...]:
        kind = emit.type_of(x)
        if not self._has_kernel(kind):
            return emit.multi_inline(self.expand, x)
        one = emit.constant(1, kind.dtype)
        scale = emit.node("Expand", one, emit.sizes(kind.shape[self.axes[0] :]))
        y, _, inverse = self._emit_kernel(emit, 3, x, scale)
        return y, inverse

    def expand(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centered, _, variance = centered_moments(x, self.axes)
        inverse = 1 / sqrt(variance + self.epsilon)
        return (centered * inverse).astype(x.dtype), inverse


@register_gradient(Standardize, linear=True)
def _standardize_gradient(
    op: Standardize, g: tuple[Tensor | None, Tensor | None], y: tuple[Tensor, Tensor], x: Tensor
) -> tuple[Tensor | None]:
    (by_unit, by_inverse), unit, inverse = g, widened(y[0]), y[1]
    dx = None
    if by_unit is not None:
        dx = _project(widened(by_unit), unit, op.axes) * inverse
    if by_inverse is not None:
        part = unit * (by_inverse * inverse * inverse / -product(x.shape[a] for a in op.axes))
        dx = part if dx is None else dx + part
    return (None if dx is None else dx.astype(x.dtype),)


class LayerNorm(Normalization, Composite):
    """The normalised x times gamma plus beta, in one pass where onnxruntime has a kernel."""

    def infer(self, x: TensorType, gamma: TensorType, beta: TensorType) -> TensorType:
        common_dtype("normalise with", wide_type(x), gamma, beta)
        require_kind("normalise", x, "f")
        if broadcast_shapes("normalise with", x, gamma, beta) != x.shape:
            raise ShapeError(f"the scale {gamma} and the offset {beta} do not fit {x}")
        return x

    def expand(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        unit, _ = Standardize(self.axes, self.epsilon).apply(widened(x))
        return (unit * gamma + beta).astype(x.dtype)

    def to_onnx(self, emit: Emitter, x: str, gamma: str, beta: str) -> str:
        first, kind = self.axes[0], emit.type_of(x)
        shared = all(product(emit.type_of(p).shape[:first]) == 1 for p in (gamma, beta))
        if not (shared and self._has_kernel(kind)):
            return emit.inline(self.expand, x, gamma, beta)

        def as_slice(parameter: Tensor) -> Tensor:
            row = parameter.reshape(parameter.shape[first:]).astype(kind.dtype)
            return broadcast_to(row, kind.shape[first:])

        parameters = [emit.inline(as_slice, parameter) for parameter in (gamma, beta)]
        return self._emit_kernel(emit, 1, x, *parameters)[0]


@register_gradient(LayerNorm, linear=True)
def _layer_norm_gradient(
    op: LayerNorm, g: Tensor, y: Tensor, x: Tensor, gamma: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    g, (unit, inverse) = widened(g), Standardize(op.axes, op.epsilon).apply(widened(x))
    return (_project(g * gamma, unit, op.axes) * inverse).astype(x.dtype), g * unit, g


def _project(g: Tensor, unit: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`g` without its parts along the constant and along `unit`, which normalising removes."""
    return g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True)


def standardize(x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon), with statistics over `axes`."""
    return Standardize(_sorted_axes(axes, x), float(epsilon)).apply(x)[0]


def layer_norm(
    x: Tensor, axes: Iterable[int], gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Tensor:
    """`standardize` times `gamma` plus `beta`, which broadcast to `x`."""
    if gamma is None and beta is None:
        return standardize(x, axes, epsilon)
    return LayerNorm(_sorted_axes(axes, x), float(epsilon))(x, *_parameters(x, gamma, beta))


def batch_norm(
    x: Tensor, axes: Iterable[int], gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` normalised over `axes`, with the mean and the biased variance, all of the rank of `x`."""
    op = BatchNorm(_sorted_axes(axes, x), float(epsilon))
    y, mean, variance = op.apply(x, *_parameters(x, gamma, beta))
    return y, mean, variance


def normalize_by(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
) -> Tensor:
    """`x` normalised by given statistics: one product and one sum. All operands broadcast."""
    factor = _factor(widened(variance), gamma, epsilon)
    shift = -widened(mean) * factor if beta is None else widened(beta) - widened(mean) * factor
    return x * factor.astype(x.dtype) + shift.astype(x.dtype)


def group_standardize(x: Tensor, groups: int, epsilon: float) -> Tensor:
    """Channels-first `x`, with each sample's `groups` runs of channels standardized apart."""
    channels = x.shape[1]
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        raise ShapeError(f"cannot split {channels} channels into {groups} equal groups")
    rows = x.reshape(x.shape[0], groups, product([channels // groups, *x.shape[2:]]))
    return standardize(rows, [2], epsilon).reshape(x.shape)


def local_response_norm(
    x: Tensor, axis: int, reach: tuple[int, int], bias: float, alpha: float, beta: float
) -> Tensor:
    """x * (bias + alpha * s)^-beta, where s sums the squares within `reach` (before, after)."""
    wide, width = widened(x), sum(reach) + 1
    outer, inner = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    shape: Shape
    if axis == x.ndim - 1:  # one plane of rows pools much faster than a plane for each row
        shape, window = (1, 1, outer, -1), Window((1, width), (1, 1), (1, 1), ((0, 0), reach))
    else:
        shape, window = (outer, 1, -1, inner), Window((width, 1), (1, 1), (1, 1), (reach, (0, 0)))
    means = AveragePool(window)(square(wide).reshape(shape)).reshape(x.shape)
    scale = exp(log(means * (alpha * width) + bias) * -beta)  # several times faster than Pow
    return (wide * scale).astype(x.dtype)


def _parameters(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scale and the offset as the ops take them: present, wide, and of the rank of `x`."""
    dtype = wide_type(x.type).dtype
    gamma = constant(1, dtype) if gamma is None else gamma.astype(dtype)
    beta = constant(0, dtype) if beta is None else beta.astype(dtype)
    return with_rank(gamma, x.ndim), with_rank(beta, x.ndim)


def _factor(variance: Tensor, gamma: Tensor | None, epsilon: float) -> Tensor:
    return (1 if gamma is None else widened(gamma)) / sqrt(variance + epsilon)


def _sorted_axes(axes: Iterable[int], x: Tensor) -> tuple[int, ...]:
    result = tuple(sorted(normalize_axes(axes, x.ndim)))
    if not result:
        raise ShapeError(f"cannot normalise {x.type} over no axes")
    return result
