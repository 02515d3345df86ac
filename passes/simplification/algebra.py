"""Identities of arithmetic. None hides a NaN, so `x * 0` and `x - x` stay."""

from __future__ import annotations

import numpy as np

from gradir import ops
from gradir.ir import Tensor, rewrites
from gradir.ir.effects import Effect
from gradir.ir.types import kind_of
from gradir.ops.arithmetic import Add, Div, Mul, Neg, Pow, Sub
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import Cast, Identity, Not, Where
from gradir.ops.reduction import Sum


@rewrites(Identity, Effect)
def skip_carrier(tensor: Tensor) -> Tensor | None:
    """The graph has collected its effects, so they need not ride on the dataflow any more."""
    return tensor.inputs[0]


@rewrites(Add, Sub, Mul, Div, Pow)
def drop_neutral_operand(tensor: Tensor) -> Tensor | None:
    a, b = tensor.inputs
    neutral = 0 if isinstance(tensor.op, Add | Sub) else 1
    if scalar_value(b) == neutral:
        return ops.broadcast_to(a, tensor.shape)
    if scalar_value(a) == neutral and isinstance(tensor.op, Add | Mul):
        return ops.broadcast_to(b, tensor.shape)
    return None


@rewrites(Neg, Not)
def cancel_negations(tensor: Tensor) -> Tensor | None:
    (inner,) = tensor.inputs
    return inner.inputs[0] if inner.op == tensor.op else None


@rewrites(Add, Sub, Sum, Where)
def absorb_negation(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Add(), [a, Tensor(Neg(), [b])]) | Tensor(Add(), [Tensor(Neg(), [b]), a]):
            return a - b
        case Tensor(Sub(), [a, Tensor(Neg(), [b])]):
            return a + b
        case Tensor(Sum() as total, [Tensor(Neg(), [x])]):
            return -total(x)
        case Tensor(Where(), [Tensor(Not(), [condition]), a, b]):
            return Where()(condition, b, a)
    return None


@rewrites(Mul)
def merge_factors(tensor: Tensor) -> Tensor | None:
    """Two constant factors are one. Halves are left alone: the order guards float16's range."""
    match tensor:
        case Tensor(Mul(), [first, x]) if (
            scalar_value(first) is not None and scalar_value(x) is None
        ):
            return x * first
        case Tensor(Mul(), [Tensor(Mul(), [x, first]), second]) if (
            x.type.is_float and not x.type.is_half
        ):
            a, b = scalar_value(first), scalar_value(second)
            limits = np.finfo(x.dtype)
            if a and b and float(limits.tiny) < abs(a * b) < float(limits.max):
                return x * (first * second)
    return None


@rewrites(Cast)
def merge_casts(tensor: Tensor) -> Tensor | None:
    """A cast that loses nothing can be skipped on the way to another."""
    (x,) = tensor.inputs
    match x:
        case Tensor(Cast(wide), [first]) if (
            kind_of(first.dtype) == kind_of(wide) and first.dtype <= wide
        ):
            return first.astype(tensor.dtype)
    return x if x.dtype == tensor.dtype else None


@rewrites(Where)
def decide_selection(tensor: Tensor) -> Tensor | None:
    condition, a, b = tensor.inputs
    decided = scalar_value(condition)
    if decided is None and a is not b:
        return None
    return ops.broadcast_to(a if decided else b, tensor.shape)


RULES = (
    skip_carrier,
    drop_neutral_operand,
    cancel_negations,
    absorb_negation,
    merge_factors,
    merge_casts,
    decide_selection,
)
