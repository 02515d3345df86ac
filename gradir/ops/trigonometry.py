"""The tangent, and the inverse trigonometric and the hyperbolic functions."""

from __future__ import annotations

import math

import numpy as np

from gradir.ir import FLOAT32, FLOAT64, Emitter, Tensor, TensorLike, Trait, register_gradient
from gradir.ir.scalars import library_function
from gradir.ops.arithmetic import abs, clip
from gradir.ops.elementwise import Elementwise, equal, isinf, where
from gradir.ops.statistics import widened
from gradir.ops.transcendental import Smooth, cos, exp, log, sin, sqrt, tanh

_HUGE = 1e30
"""From here on, each of these functions equals its asymptote in float64."""


class Trigonometric(Smooth):
    """A function for which onnxruntime has no float64 kernel."""

    def in_float64(self, x: Tensor) -> Tensor:
        """The value, from ops that have one."""
        raise NotImplementedError

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if emit.type_of(x).dtype == FLOAT64:
            return emit.inline(self.in_float64, x)
        return super().to_onnx(emit, x)


class Tan(Trigonometric):
    function, expression = np.tan, library_function("tan")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (1 + y * y)

    def in_float64(self, x: Tensor) -> Tensor:
        return sin(x) / cos(x)


class Asin(Trigonometric):
    function, expression = np.arcsin, library_function("asin")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt((1 - x) * (1 + x))

    def in_float64(self, x: Tensor) -> Tensor:
        return arctan(x / sqrt((1 - x) * (1 + x)))


class Acos(Trigonometric):
    function, expression = np.arccos, library_function("acos")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return -g / sqrt((1 - x) * (1 + x))

    def in_float64(self, x: Tensor) -> Tensor:
        return 2 * arctan(sqrt((1 - x) / (1 + x)))


class Atan(Trigonometric):
    function, expression = np.arctan, library_function("atan")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / (1 + x * x)

    def in_float64(self, x: Tensor) -> Tensor:
        """The float32 estimate, plus the tangent of its error, which is as good as that error."""
        x = clip(x, -_HUGE, _HUGE)
        y = arctan(x.astype(FLOAT32)).astype(x.dtype)
        sine, cosine = sin(y), cos(y)
        return y + (x * cosine - sine) / (cosine + x * sine)


class Sinh(Trigonometric):
    function, expression = np.sinh, library_function("sinh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * Cosh()(x)

    def in_float64(self, x: Tensor) -> Tensor:
        return tanh(x) * cosh(x)


class Cosh(Trigonometric):
    function, expression = np.cosh, library_function("cosh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * Sinh()(x)

    def in_float64(self, x: Tensor) -> Tensor:
        up, down = exp(x / 2), exp(x / -2)  # exp(x) overflows before the result does
        return up / 2 * up + down / 2 * down


class Asinh(Trigonometric):
    function, expression = np.arcsinh, library_function("asinh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt(x * x + 1)

    def in_float64(self, x: Tensor) -> Tensor:
        sign = _sign(x)
        size = x * sign
        near = _log1p(size + x * x / (1 + sqrt(1 + x * x)))
        return sign * where(size < _HUGE, near, log(size) + math.log(2))


class Acosh(Trigonometric):
    traits = Trait.ELEMENTWISE
    function, expression = np.arccosh, library_function("acosh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt((x - 1) * (x + 1))

    def in_float64(self, x: Tensor) -> Tensor:
        near = _log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
        return where(x < _HUGE, near, log(x) + math.log(2))


class Atanh(Trigonometric):
    function, expression = np.arctanh, library_function("atanh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / ((1 - x) * (1 + x))

    def in_float64(self, x: Tensor) -> Tensor:
        return (_log1p(x) - _log1p(-x)) / 2


class Atan2(Elementwise):
    """The angle of the point (x, y). ONNX has no such op."""

    function, expression, kinds = np.arctan2, library_function("atan2"), "f"

    def to_onnx(self, emit: Emitter, y: str, x: str) -> str:
        return emit.inline(lambda y, x: _angle(widened(y), widened(x)).astype(y.dtype), y, x)


@register_gradient(Atan2, linear=True)
def _atan2_gradient(
    op: Atan2, g: Tensor, angle: Tensor, y: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """At the origin it is 0. The squares would leave the range of a half type."""
    wide_y, wide_x = widened(y), widened(x)
    squared = wide_x * wide_x + wide_y * wide_y
    squared = where(equal(squared, 0), 1, squared)
    return g * (wide_x / squared).astype(g.dtype), g * (-wide_y / squared).astype(g.dtype)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """The slope is at most 1, so that the gradient of a loaded file is finite on both axes too."""
    up, right = _sign(y), _sign(x)
    rise, run = y * up, x * right
    is_steep = abs(y) > abs(x)
    short, long = where(is_steep, run, rise), where(is_steep, rise, run)
    slope = where(isinf(short) & isinf(long), 1, short / where(equal(long, 0), 1, long))
    acute = arctan(slope)
    acute = where(is_steep, math.pi / 2 - acute, acute)
    return up * where(right < 0, math.pi - acute, acute)


def _sign(x: Tensor) -> Tensor:
    """1 or -1, also for the two zeros."""
    return 1 - 2 * (x + 1 / x < 0).astype(x.dtype)


def _log1p(x: Tensor) -> Tensor:
    """log(1 + x). The second term makes up for what the sum rounds away."""
    total = 1 + x
    return log(total) + where(total > 0, (x - (total - 1)) / total, 0)


def tan(x: TensorLike) -> Tensor:
    return Tan().of(x)


def arcsin(x: TensorLike) -> Tensor:
    return Asin().of(x)


def arccos(x: TensorLike) -> Tensor:
    return Acos().of(x)


def arctan(x: TensorLike) -> Tensor:
    return Atan().of(x)


def arctan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return Atan2().of(y, x)


def sinh(x: TensorLike) -> Tensor:
    return Sinh().of(x)


def cosh(x: TensorLike) -> Tensor:
    return Cosh().of(x)


def arcsinh(x: TensorLike) -> Tensor:
    return Asinh().of(x)


def arccosh(x: TensorLike) -> Tensor:
    return Acosh().of(x)


def arctanh(x: TensorLike) -> Tensor:
    return Atanh().of(x)
