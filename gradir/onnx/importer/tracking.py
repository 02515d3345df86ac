"""Follows shape arithmetic: the values of small tensors that are made of constants and sizes.

Such a value is an array, of dtype object if it holds dims. There a boolean is a dim that is 0 or 1,
and a float is a `Ratio`, or a `Rounded` product.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradir import ops
from gradir.ir import Array, Constant, Dim, GraphError, Node, Symbolic, Tensor, upstream
from gradir.ir.dims import (
    EXACT_DENOMINATOR,
    is_negative,
    max_dim,
    min_dim,
    never_negative,
    scale_dim,
)
from gradir.ir.evaluate import evaluate_node
from gradir.ir.types import is_float, is_half
from gradir.onnx import limits
from gradir.onnx.importer.residues import tidy
from gradir.ops import arithmetic, elementwise
from gradir.ops.creation import DimValue
from gradir.ops.gather import Take
from gradir.ops.reduction import Sum
from gradir.ops.shape import Broadcast, Reshape, Transpose
from gradir.ops.slicing import Concat, Flip, Pad, Slice

_MOVING = Reshape | Transpose | Broadcast | Slice | Flip | Pad | Concat | Take


class _UnknownError(Exception):
    """The value cannot be written in dims."""


@dataclass(frozen=True)
class Ratio:
    """A float that depends on sizes, as in floor(height * 0.5). The denominator is positive."""

    numerator: Dim
    denominator: Dim = 1

    @classmethod
    def of(cls, value: Ratio | Rounded | Dim | float) -> Ratio:
        if isinstance(value, Rounded):
            raise _UnknownError
        if isinstance(value, float):
            return cls(*value.as_integer_ratio())
        return value if isinstance(value, Ratio) else cls(value)

    def __neg__(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)

    def __add__(self, other: Ratio) -> Ratio:
        numerator = self.numerator * other.denominator + other.numerator * self.denominator
        return Ratio(numerator, self.denominator * other.denominator)

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.numerator * other.numerator, self.denominator * other.denominator)

    def positive_part(self) -> Ratio:
        return Ratio(max_dim(self.numerator, 0), self.denominator)

    def floor(self) -> Dim:
        return self.numerator // self.denominator

    def truncated(self) -> Dim:
        above, below = max_dim(self.numerator, 0), max_dim(-self.numerator, 0)
        return above // self.denominator - below // self.denominator


@dataclass(frozen=True)
class Rounded:
    """A size times a float such as 1.3. Only the whole part of that product can be followed."""

    whole: Dim
    is_unsigned: bool


class Tracker:
    """Looks at each node once, and only when a value downstream of it is asked for."""

    def __init__(self, known: Mapping[Tensor, Array] | None = None) -> None:
        self._values: dict[Tensor, Array | None] = dict(known or {})

    def value(self, tensor: Tensor) -> Array | None:
        for node in upstream([tensor], stop=self._values):
            self._values.update(dict.fromkeys(node.outputs))
            operands = [value for x in node.inputs if (value := self._values[x]) is not None]
            if len(operands) == len(node.inputs) and _is_trackable(node):
                self._values.update(zip(node.outputs, _evaluate(node, operands), strict=False))
        return self._values[tensor]

    def simplest(self, tensor: Tensor) -> Tensor:
        """Integers that follow from shapes, rebuilt so that what led to them can drop out."""
        is_small = tensor.type.is_static and int(tensor.size) <= limits.MAX_RANK
        if tensor.dtype.kind != "i" or not is_small or not tensor.inputs:
            return tensor
        if (value := self.value(tensor)) is None:
            return tensor
        simple = dims_tensor(value.ravel().tolist(), tensor.dtype).reshape(tensor.shape)
        self._values[simple] = value
        return simple


def dims_tensor(dims: Sequence[Dim], dtype: Any = "int64") -> Tensor:
    """A vector of sizes."""
    if not any(isinstance(dim, Symbolic) for dim in dims):
        return ops.constant(np.array(dims, dtype))
    return ops.stack([ops.constant(dim, dtype) for dim in dims])


def is_below_zero(dim: Dim) -> Dim:
    """1 or 0."""
    return max_dim(-dim, 0) - max_dim(-dim - 1, 0)


def _is_trackable(node: Node) -> bool:
    if isinstance(node.op, Constant | DimValue):
        return True
    small = (y.type.is_static and int(y.size) <= limits.MAX_TRACKED_ELEMENTS for y in node.outputs)
    return node.op.foldable and not node.op.size_names and not node.op.bodies and all(small)


def _evaluate(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    op = node.op
    try:
        if isinstance(op, DimValue) and isinstance(op.dim, Symbolic):
            return [np.array(Ratio(op.dim) if is_float(op.dtype) else op.dim, object)]
        if not any(operand.dtype == object for operand in operands):
            return evaluate_node(node, operands)
        is_sum = isinstance(op, Sum) and not node.outputs[0].type.is_float
        if is_sum or isinstance(op, _MOVING):
            result = op.evaluate(*operands)
        else:
            result = np.frompyfunc(_element_rule(node), len(operands), 1)(*operands)
        return [_settled(np.asarray(result, object), node.outputs[0])]
    except (_UnknownError, GraphError, ArithmeticError, LookupError, TypeError, ValueError):
        return []


def _settled(value: Array, tensor: Tensor) -> Array:
    """An ordinary array, if no dim is left in it."""
    return (
        value
        if any(isinstance(x, Symbolic | Ratio | Rounded) for x in value.flat)
        else value.astype(tensor.dtype)
    )


def _element_rule(node: Node) -> Callable[..., Any]:
    op = node.op
    from_float = any(x.type.is_float for x in node.inputs)
    if isinstance(op, elementwise.Identity):
        return lambda x: x
    if isinstance(op, elementwise.Cast):
        if is_float(op.dtype) and not is_half(op.dtype):
            return Ratio.of
        if op.dtype.kind == "i" and op.dtype.itemsize > 2:
            return lambda x: x.whole if isinstance(x, Rounded) else Ratio.of(x).truncated()
        if op.dtype.kind == "b":
            return lambda x: 1 - _is_zero(Ratio.of(x).numerator)
    if from_float and type(op) in _FLOAT_RULES:
        return lambda *xs: _bounded(_float_rule(node, xs))
    if not from_float and type(op) in _INTEGER_RULES:
        return lambda *xs: _bounded(tidy(_INTEGER_RULES[type(op)](*xs)))
    raise _UnknownError


def _float_rule(node: Node, operands: Sequence[Ratio | Rounded | float]) -> Dim | Ratio | Rounded:
    match node.op, operands:
        case arithmetic.Floor(), [Rounded(whole, is_unsigned=True)]:
            return Ratio(whole)
        case arithmetic.Mul(), [Ratio(n, 1), float(factor)] | [float(factor), Ratio(n, 1)] if (
            factor > 0 and not _is_exact(factor)
        ):
            return Rounded(scale_dim(n, node.outputs[0].dtype.type(factor)), never_negative(n))
    if any(isinstance(x, float) and not _is_exact(x) for x in operands):
        raise _UnknownError
    return _FLOAT_RULES[type(node.op)](*map(Ratio.of, operands))


def _is_exact(factor: float) -> bool:
    return factor.as_integer_ratio()[1] <= EXACT_DENOMINATOR


def _bounded(value: Dim | Ratio | Rounded) -> Dim | Ratio | Rounded:
    if len(str(value)) > limits.MAX_SIZE_EXPRESSION:
        raise _UnknownError
    return value


def _divide(a: Dim, b: Dim) -> Dim:
    """Towards 0, as ONNX divides integers."""
    a, b = (-a, -b) if is_negative(b) else (a, b)
    return a // b if a % b == 0 else Ratio(a, _positive(b)).truncated()


def _positive(dim: Dim) -> Dim:
    if dim == 0 or not never_negative(dim):
        raise _UnknownError
    return dim


def _is_zero(dim: Dim) -> Dim:
    return 1 - is_below_zero(dim) - is_below_zero(-dim)


_INTEGER_RULES: dict[type, Callable[..., Dim]] = {
    arithmetic.Add: lambda a, b: a + b,
    arithmetic.Sub: lambda a, b: a - b,
    arithmetic.Mul: lambda a, b: a * b,
    arithmetic.Div: _divide,
    arithmetic.Mod: lambda a, b: a % b,
    arithmetic.Neg: lambda a: -a,
    arithmetic.Square: lambda a: a * a,
    arithmetic.Abs: lambda a: max_dim(a, 0) + max_dim(-a, 0),
    arithmetic.Maximum: max_dim,
    arithmetic.Minimum: min_dim,
    elementwise.Equal: lambda a, b: _is_zero(a - b),
    elementwise.Less: lambda a, b: is_below_zero(a - b),
    elementwise.LessOrEqual: lambda a, b: 1 - is_below_zero(b - a),
    elementwise.Not: lambda a: 1 - a,
    elementwise.And: lambda a, b: a * b,
    elementwise.Or: lambda a, b: a + b - a * b,
    elementwise.Where: lambda condition, a, b: b + condition * (a - b),
}
_FLOAT_RULES: dict[type, Callable[..., Ratio | Dim]] = {
    arithmetic.Add: lambda a, b: a + b,
    arithmetic.Sub: lambda a, b: a + -b,
    arithmetic.Mul: lambda a, b: a * b,
    arithmetic.Div: lambda a, b: a * Ratio(b.denominator, _positive(b.numerator)),
    arithmetic.Neg: lambda a: -a,
    arithmetic.Floor: lambda a: Ratio(a.floor()),
    arithmetic.Ceil: lambda a: -Ratio((-a).floor()),
    # tf2onnx casts integers to floats for these.
    arithmetic.Maximum: lambda a, b: b + (a + -b).positive_part(),
    arithmetic.Minimum: lambda a, b: a + -(a + -b).positive_part(),
    elementwise.Less: lambda a, b: is_below_zero((a + -b).numerator),
    elementwise.LessOrEqual: lambda a, b: 1 - is_below_zero((b + -a).numerator),
}
