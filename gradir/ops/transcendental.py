"""Elementwise functions of one float: roots, exponentials, trigonometry."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from gradir.ir import Array, Emitter, Scalar, Tensor, TensorLike, Trait, register_gradient
from gradir.ir.scalars import call, library_function
from gradir.ops.elementwise import CHEAP_ELEMENTWISE, Elementwise


class Smooth(Elementwise):
    """A differentiable function of one float."""

    traits = Trait.ELEMENTWISE | Trait.FINITE_AT_ZERO
    kinds: ClassVar[str] = "f"

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """`g` times the derivative at `x`, where the result is `y`."""
        raise NotImplementedError


@register_gradient(Smooth, linear=True)
def _smooth_gradient(op: Smooth, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (op.chain(g, y, x),)


class Exp(Smooth):
    function, expression = np.exp, library_function("exp")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * y


class Log(Smooth):
    traits = Trait.ELEMENTWISE
    function, expression = np.log, library_function("log")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / x


class Sqrt(Smooth):
    function, expression = np.sqrt, library_function("sqrt")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * 0.5 / y


class Sin(Smooth):
    function, expression = np.sin, library_function("sin")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * cos(x)


class Cos(Smooth):
    function, expression = np.cos, library_function("cos")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return -(g * sin(x))


class Tanh(Smooth):
    traits = Trait.ELEMENTWISE | Trait.BOUNDED
    function, expression = np.tanh, library_function("tanh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * TanhSlope()(y)


class TanhSlope(Smooth):
    """1 - y * y. As one op, its gradient is a single product with a factor that sweeps share."""

    traits = CHEAP_ELEMENTWISE | Trait.BOUNDED

    def expression(self, y: Scalar) -> Scalar:
        return 1 - y * y

    def evaluate(self, y: Array) -> Array:
        slope: Array = 1 - y * y
        return slope

    def to_onnx(self, emit: Emitter, y: str) -> str:
        return emit.inline(lambda y: 1 - y * y, y)

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (x * -2)


class Sigmoid(Smooth):
    traits = Trait.ELEMENTWISE | Trait.BOUNDED

    def evaluate(self, x: Array) -> Array:
        result: Array = np.exp(-np.logaddexp(0, -x))
        return result

    def expression(self, x: Scalar) -> Scalar:
        return 1 / (call("exp", -x) + 1)

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (y * (1 - y))


class Erf(Smooth):
    function = np.vectorize(math.erf, otypes=[float])
    expression = library_function("erf")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (exp(-(x * x)) * (2 / math.sqrt(math.pi)))


def exp(x: TensorLike) -> Tensor:
    return Exp().of(x)


def log(x: TensorLike) -> Tensor:
    return Log().of(x)


def sqrt(x: TensorLike) -> Tensor:
    return Sqrt().of(x)


def sin(x: TensorLike) -> Tensor:
    return Sin().of(x)


def cos(x: TensorLike) -> Tensor:
    return Cos().of(x)


def tanh(x: TensorLike) -> Tensor:
    return Tanh().of(x)


def sigmoid(x: TensorLike) -> Tensor:
    return Sigmoid().of(x)


def erf(x: TensorLike) -> Tensor:
    return Erf().of(x)
