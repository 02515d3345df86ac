"""The base of the elementwise ops, and those that convert, compare and select."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from gradir.ir import (
    BOOL,
    Array,
    DType,
    Emitter,
    Indices,
    Masked,
    Op,
    Operand,
    Scalar,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    register_gradient,
    register_zero_gradient,
)
from gradir.ir.scalars import call, select
from gradir.ir.types import as_dtype, broadcast_shapes, common_dtype, is_float, require_kind
from gradir.ops.creation import as_operands, as_tensor

CHEAP_ELEMENTWISE = Trait.ELEMENTWISE | Trait.CHEAP | Trait.FINITE_AT_ZERO
EXACT_ELEMENTWISE = CHEAP_ELEMENTWISE | Trait.EXACT


@dataclass(frozen=True)
class Elementwise(Op):
    """Each element of the result depends on the same element of the broadcast operands alone.

    Passes rely on that to move layouts across it. A simple subclass sets only class attributes.
    """

    traits = Trait.ELEMENTWISE
    function: ClassVar[Callable[..., Any]]
    expression: ClassVar[Callable[..., Scalar]]
    """A method from the operands' elements to the result's. An op that has one can be fused."""
    onnx_name: ClassVar[str] = ""
    """Defaults to the class's name."""
    kinds: ClassVar[str] = "fiu"
    """NumPy's letters for the element types that it accepts."""

    @property
    def verb(self) -> str:
        return f"apply {self.kind} to"

    def infer(self, *args: Any, **kwargs: Any) -> TensorType:
        dtype = common_dtype(self.verb, *args)
        require_kind(self.verb, args[0], self.kinds)
        return TensorType(dtype, broadcast_shapes(self.verb, *args))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return type(self).function(*args)

    def to_onnx(self, *args: Any, **kwargs: Any) -> str:
        emit: Emitter = args[0]
        return emit.node(self.onnx_name or self.kind, *args[1:])

    def element(self, index: Indices, *operands: Operand) -> Scalar:
        return self.expression(*(operand.broadcast(index) for operand in operands))

    def is_fusible(self, *operands: TensorType) -> bool:
        return hasattr(self, "expression")

    def of(self, *operands: TensorLike) -> Tensor:
        """Apply the op to tensors and Python or NumPy values."""
        return self(*as_operands(*operands))


class Identity(Elementwise):
    """A tensor of its own, so that it can have its own name and gradient."""

    function, kinds = np.asarray, "bfiu"
    traits = EXACT_ELEMENTWISE | Trait.VIEW

    def expression(self, x: Scalar) -> Scalar:
        return x

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return x


@register_gradient(Identity, linear=True)
def _identity_gradient(op: Identity, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (g,)


class StopGradient(Elementwise):
    function, onnx_name, kinds = np.asarray, "Identity", "bfiu"
    traits = EXACT_ELEMENTWISE | Trait.VIEW

    def expression(self, x: Scalar) -> Scalar:
        return x


@dataclass(frozen=True)
class Cast(Elementwise):
    traits = CHEAP_ELEMENTWISE
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def expression(self, x: Scalar) -> Scalar:
        return x.astype(self.dtype)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node("Cast", x, to=self.dtype)


@register_gradient(Cast, linear=True)
def _cast_gradient(op: Cast, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (cast(g, x.dtype),)


class Where(Elementwise):
    function = np.where
    traits = EXACT_ELEMENTWISE

    def expression(self, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return select(condition, a, b)

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require_kind("select by", condition, "b")
        shape = broadcast_shapes("select with", condition, a, b)
        return TensorType(common_dtype("select between", a, b), shape)


@register_gradient(Where, linear=True)
def _where_gradient(
    op: Where, g: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor
) -> tuple[None, Masked, Masked]:
    return None, Masked(g, condition), Masked(g, ~condition)


class Predicate(Elementwise):
    traits = CHEAP_ELEMENTWISE

    def infer(self, *operands: TensorType) -> TensorType:
        return super().infer(*operands).with_dtype(BOOL)


class Equal(Predicate):
    function, kinds = np.equal, "bfiu"

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a.equals(b)


class Less(Predicate):
    function = np.less

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a < b


class LessOrEqual(Predicate):
    function = np.less_equal

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a <= b


class IsNaN(Predicate):
    function, kinds = np.isnan, "f"

    def expression(self, x: Scalar) -> Scalar:
        return ~x.equals(x)


class IsInf(Predicate):
    function, kinds = np.isinf, "f"

    def expression(self, x: Scalar) -> Scalar:
        return call("fabs", x).equals(math.inf)


class And(Predicate):
    function, kinds = np.logical_and, "b"

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a & b


class Or(Predicate):
    function, kinds = np.logical_or, "b"

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a | b


class Xor(Predicate):
    function, kinds = np.logical_xor, "b"

    def expression(self, a: Scalar, b: Scalar) -> Scalar:
        return a ^ b


class Not(Predicate):
    function, kinds = np.logical_not, "b"

    def expression(self, x: Scalar) -> Scalar:
        return ~x


register_zero_gradient(StopGradient)


def stop_gradient(x: TensorLike) -> Tensor:
    """The value of `x`, treated as a constant by differentiation."""
    return StopGradient().of(x)


def cast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """`x` with another element type."""
    element = as_dtype(dtype)
    x = as_tensor(x, element if is_float(element) else None)
    return x if x.dtype == element else Cast(element)(x)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition holds, else `b`. NaN in the other branch stays out of gradients."""
    condition = as_tensor(condition)
    a, b = as_operands(a, b)
    if a.dtype == b.dtype == BOOL:  # onnxruntime has no Where on booleans
        return (condition & a) | (~condition & b)
    return Where()(condition, a, b)


def equal(a: TensorLike, b: TensorLike) -> Tensor:
    return Equal().of(a, b)


def not_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return ~equal(a, b)


def less(a: TensorLike, b: TensorLike) -> Tensor:
    return Less().of(a, b)


def less_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return LessOrEqual().of(a, b)


def greater(a: TensorLike, b: TensorLike) -> Tensor:
    return less(b, a)


def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return less_equal(b, a)


def isnan(x: TensorLike) -> Tensor:
    return IsNaN().of(x)


def isinf(x: TensorLike) -> Tensor:
    return IsInf().of(x)


def isfinite(x: TensorLike) -> Tensor:
    return ~(isnan(x) | isinf(x))


def logical_and(a: TensorLike, b: TensorLike) -> Tensor:
    return And().of(a, b)


def logical_or(a: TensorLike, b: TensorLike) -> Tensor:
    return Or().of(a, b)


def logical_xor(a: TensorLike, b: TensorLike) -> Tensor:
    return Xor().of(a, b)


def logical_not(x: TensorLike) -> Tensor:
    return Not().of(x)
