"""Helpers for matching imported tensors, which see through the ways that exporters differ."""

from __future__ import annotations

from collections.abc import Iterator
from types import UnionType

from gradir.ir import Op, Tensor, upstream
from gradir.ir.evaluate import evaluate_tensors
from gradir.ops.arithmetic import Div, Mul
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import Cast, Identity
from gradir.ops.reduction import Max, Sum
from gradir.ops.shape import Broadcast, Reshape
from gradir.ops.stabilized import Stabilized


def skip(x: Tensor, kinds: type | UnionType) -> Tensor:
    """The first tensor back from `x` that is not made by one of these ops from a float."""
    while isinstance(x.op, kinds) and x.inputs[0].type.is_float:
        x = x.inputs[0]
    return x


def plain(x: Tensor) -> Tensor:
    """`x` without the ops that only name it."""
    return skip(x, Identity | Stabilized)


def as_written(x: Tensor) -> Tensor:
    """`x` as the file has it, even if a stable form was found for it."""
    x = skip(x, Identity)
    return x.inputs[1] if isinstance(x.op, Stabilized) else x


def are_same(a: Tensor, b: Tensor) -> bool:
    """Whether they are one tensor, or one op of the same operands, as exporters repeat them."""
    a, b = plain(a), plain(b)
    if a is b or not (a.op.foldable and a.op == b.op and a.index == b.index):
        return a is b
    return [*map(plain, a.inputs)] == [*map(plain, b.inputs)]


def is_float_cast(x: Tensor) -> bool:
    return isinstance(x.op, Cast) and x.type.is_float and x.inputs[0].type.is_float


def scalar(x: Tensor) -> float | None:
    """The value of a constant with one element, whose casts exporters often leave unfolded."""
    source = x
    while isinstance(source.op, Identity | Reshape | Cast):
        source = source.inputs[0]
    return None if scalar_value(source) is None else float(evaluate_tensors([x], {})[0].item())


def is_fixed_number(x: Tensor) -> bool:
    """Whether it is a single number that no gradient passes through."""
    floats = upstream([x], operands=lambda node: [t for t in node.inputs if t.type.is_float])
    return x.size == 1 and all(node.op.foldable for node in floats)


def reduction_of(y: Tensor, kind: type[Sum | Max]) -> tuple[Tensor, tuple[int, ...]] | None:
    """The operand and the axes, if `y` is such a reduction, laid out to broadcast against it."""
    result = skip(y, Identity | Reshape | Broadcast)
    if isinstance(result.op, kind) and lines_up(y, result):
        return result.inputs[0], result.op.axes
    return None


def lines_up(y: Tensor, source: Tensor) -> bool:
    """Whether the reshapes and broadcasts from `source` to `y` leave each element on its axes."""
    while y is not source and isinstance(y.op, Identity | Broadcast | Stabilized | Cast):
        y = y.inputs[0]
    rest = skip(y, Identity | Reshape | Stabilized | Cast)
    return rest is source and (1,) * (source.ndim - y.ndim) + y.shape == source.shape


def operand_orders(y: Tensor, kind: type[Op]) -> list[tuple[Tensor, Tensor]]:
    """Both orders of the operands, if `y` is the result of this commutative op."""
    y = plain(y)
    if not isinstance(y.op, kind):
        return []
    a, b = y.inputs
    return [(a, b), (b, a)]


def quotients(y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The dividend and the divisor of a / b or a * (1 / b)."""
    if isinstance(y.op, Div):
        yield y.inputs[0], y.inputs[1]
    for a, factor in operand_orders(y, Mul):
        match plain(factor):
            case Tensor(Div(), [one, b]) if scalar(one) == 1:
                yield a, b
