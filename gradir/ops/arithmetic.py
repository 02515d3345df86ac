"""Elementwise arithmetic."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from gradir.ir import (
    FLOAT32,
    INT64,
    Array,
    DTypeError,
    Emitter,
    Masked,
    Scalar,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    register_gradient,
    register_zero_gradient,
)
from gradir.ir.scalars import call, greater_of, lesser_of, library_function, select
from gradir.ir.types import is_float
from gradir.ops.creation import as_operands, scalar_value
from gradir.ops.elementwise import CHEAP_ELEMENTWISE, EXACT_ELEMENTWISE, Elementwise, equal, where
from gradir.ops.transcendental import log

Pair = tuple[Tensor, Tensor]


class Add(Elementwise):
    function, verb = np.add, "add"
    traits = CHEAP_ELEMENTWISE

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a + b


@register_gradient(Add, linear=True)
def _add_gradient(op: Add, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
    return g, g


class Sub(Elementwise):
    function, verb = np.subtract, "subtract"
    traits = CHEAP_ELEMENTWISE

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a - b


@register_gradient(Sub, linear=True)
def _sub_gradient(op: Sub, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
    return g, -g


class Mul(Elementwise):
    function, verb = np.multiply, "multiply"
    traits = CHEAP_ELEMENTWISE

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a * b


@register_gradient(Mul, linear=True)
def _mul_gradient(op: Mul, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
    return g * b, g * a


class Div(Elementwise):
    """On integers it rounds towards zero, as ONNX does."""

    verb = "divide"

    def evaluate(self, a: Array, b: Array) -> Array:
        quotient: Array = a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b
        return quotient

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a / b

    def is_fusible(self, *operands: TensorType) -> bool:
        return operands[0].is_float  # an integer division by 0 would end the process


@register_gradient(Div, linear=True)
def _div_gradient(op: Div, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
    scaled = g / b
    return scaled, -(scaled * y)


class Mod(Elementwise):
    """The remainder of integers, with the divisor's sign."""

    function, kinds = np.mod, "iu"


class Pow(Elementwise):
    function, kinds = np.power, "fi"
    expression = library_function("pow")

    def is_fusible(self, *operands: TensorType) -> bool:
        return operands[0].is_float


@register_gradient(Pow, linear=True)
def _pow_gradient(
    op: Pow, g: Tensor, y: Tensor, base: Tensor, exponent: Tensor
) -> tuple[Tensor | None, Tensor]:
    # At a base of 0 the plain formulas give 0 * inf, where the limits are 0.
    at_zero = equal(base, 0)
    by_exponent = g * y * log(where(at_zero, 1, base))
    fixed = scalar_value(exponent)
    if fixed == 0:
        return None, by_exponent
    lowered = where(at_zero & equal(exponent, 0), 0, exponent - 1) if fixed is None else fixed - 1
    return g * exponent * base**lowered, by_exponent


class Extremum(Elementwise):
    traits = EXACT_ELEMENTWISE
    second_wins: ClassVar[str]
    """The ONNX comparison that holds where the result is the second operand."""

    def to_onnx(self, emit: Emitter, a: str, b: str) -> str:
        if emit.type_of(a).dtype == INT64:  # onnxruntime's kernels go wrong beyond 32 bits
            return emit.node("Where", emit.node(self.second_wins, a, b), b, a)
        return emit.node(self.onnx_name, a, b)


class Maximum(Extremum):
    function, onnx_name, second_wins = np.maximum, "Max", "Less"

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return greater_of(a, b)


class Minimum(Extremum):
    function, onnx_name, second_wins = np.minimum, "Min", "Greater"

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return lesser_of(a, b)


@register_gradient(Extremum, linear=True)
def _extremum_gradient(
    op: Extremum, g: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> tuple[Masked, Masked]:
    second_wins = a < b if isinstance(op, Maximum) else b < a
    return Masked(g, ~second_wins), Masked(g, second_wins)


class Neg(Elementwise):
    function, kinds = np.negative, "fi"
    traits = EXACT_ELEMENTWISE

    def expression(self, x: Scalar) -> Scalar:
        return -x


@register_gradient(Neg, linear=True)
def _neg_gradient(op: Neg, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (-g,)


class Square(Elementwise):
    """x * x, whose gradient is one product instead of two and a sum."""

    function = np.square
    traits = CHEAP_ELEMENTWISE

    def expression(self, x: Scalar) -> Scalar:
        return x * x

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node("Mul", x, x)


@register_gradient(Square, linear=True)
def _square_gradient(op: Square, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (g * 2 * x,)


class Abs(Elementwise):
    function = np.abs
    traits = EXACT_ELEMENTWISE

    def expression(self, x: Scalar) -> Scalar:
        return select(x < 0, -x, x) if x.dtype.kind in "iu" else call("fabs", x)


@register_gradient(Abs, linear=True)
def _abs_gradient(op: Abs, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (g * sign(x),)


class Sign(Elementwise):
    function = np.sign
    traits = CHEAP_ELEMENTWISE

    def expression(self, x: Scalar) -> Scalar:
        return select(x > 0, x.like(1), select(x < 0, -x.like(1), x))

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if emit.type_of(x).dtype == INT64:  # as for Max
            return emit.inline(lambda x: sign(x.astype(FLOAT32)).astype(INT64), x)
        return emit.node("Sign", x)


class Floor(Elementwise):
    traits = Trait.ELEMENTWISE | Trait.FINITE_AT_ZERO
    function, kinds = np.floor, "f"
    expression = library_function("floor")


class Ceil(Elementwise):
    traits = Trait.ELEMENTWISE | Trait.FINITE_AT_ZERO
    function, kinds = np.ceil, "f"
    expression = library_function("ceil")


class Round(Elementwise):
    traits = Trait.ELEMENTWISE | Trait.FINITE_AT_ZERO
    function, kinds = np.round, "f"
    expression = library_function("rint")


register_zero_gradient(Sign, Floor, Ceil, Round)


def add(a: TensorLike, b: TensorLike) -> Tensor:
    return Add().of(a, b)


def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    return Sub().of(a, b)


def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    return Mul().of(a, b)


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    quotient = Div().of(a, b)
    if not quotient.type.is_float:
        raise DTypeError(
            f"cannot divide integers ({quotient.type}) with /",
            hint="use //, or convert them with .astype()",
        )
    return quotient


def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    a, b = as_operands(a, b)
    return floor(a / b) if a.type.is_float else Div()(a - a % b, b)


def mod(a: TensorLike, b: TensorLike) -> Tensor:
    """The remainder, with the divisor's sign."""
    a, b = as_operands(a, b)
    return a - a // b * b if a.type.is_float else Mod()(a, b)


def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    base, exponent = as_operands(base, exponent)
    is_square = scalar_value(exponent) == 2 and exponent.type == base.type.with_shape(())
    return square(base) if is_square else Pow()(base, exponent)


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The greater of each pair. At a tie the gradient goes to `a`."""
    return Maximum().of(a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The lesser of each pair. At a tie the gradient goes to `a`."""
    return Minimum().of(a, b)


def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """`x` limited to [low, high]. The gradient passes at the limits too."""
    (x,) = as_operands(x)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def negative(x: TensorLike) -> Tensor:
    return Neg().of(x)


def square(x: TensorLike) -> Tensor:
    return Square().of(x)


def abs(x: TensorLike) -> Tensor:
    return Abs().of(x)


def sign(x: TensorLike) -> Tensor:
    return Sign().of(x)


def floor(x: TensorLike) -> Tensor:
    return Floor().of(x)


def ceil(x: TensorLike) -> Tensor:
    return Ceil().of(x)


def round(x: TensorLike) -> Tensor:
    """The nearest integer; a half goes to the even one."""
    return Round().of(x)
