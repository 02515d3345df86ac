"""Finds the tensors that may be infinite or NaN because something before them was exactly 0."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache

from gradir.ir import Composite, Constant, Graph, Node, Tensor, TensorType, Trait, upstream
from gradir.ir.leaves import placeholders
from gradir.ops.activation import Relu
from gradir.ops.arithmetic import Abs, Add, Div, Maximum, Mul, Pow, Square
from gradir.ops.gather import ScatterAdd
from gradir.ops.pooling import AveragePool
from gradir.ops.reduction import Reduction
from gradir.ops.shape import Broadcast, Reshape, Transpose
from gradir.ops.transcendental import Sqrt

_WITHOUT_POLES = (
    Trait.FINITE_AT_ZERO
    | (Trait.EXACT | Trait.VIEW | Trait.ORDERS | Trait.SELECTS)
    | (Trait.REDUCES | Trait.CONTRACTS | Trait.NORMALIZES | Trait.BOUNDED)
)


class _Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def singular_tensors(graph: Graph) -> set[Tensor]:
    """What comes of dividing by, or taking a power or logarithm of, a value that a ReLU feeds.

    A scatter leaves zeros too. Operands that are provably positive, such as a variance plus
    epsilon, do not count.
    """
    signs: dict[Tensor, _Sign] = {}
    after_relu: set[Tensor] = set()
    singular: set[Tensor] = set()
    for node in graph.nodes:
        signs |= dict.fromkeys(node.outputs, _sign(node, [signs[x] for x in node.inputs]))
        if isinstance(node.op, Relu | ScatterAdd) or any(x in after_relu for x in node.inputs):
            after_relu.update(node.outputs)
        at_risk = any(x in after_relu and signs[x] < _Sign.POSITIVE for x in _poles(node))
        if at_risk or any(x in singular for x in node.inputs):
            singular.update(node.outputs)
    return singular


def _poles(node: Node) -> tuple[Tensor, ...]:
    """The operands for which 0 may give an infinite result: all, of an op that is not known."""
    if node.op.traits & _WITHOUT_POLES or not any(y.type.is_float for y in node.outputs):
        return ()
    match node.op:
        case Div():
            return node.inputs[1:]
        case Pow():
            return node.inputs[:1]
        case Composite() as op if not _expands_to_poles(op, tuple(x.type for x in node.inputs)):
            return ()
    return node.inputs


@lru_cache(maxsize=1024)
def _expands_to_poles(op: Composite, operands: tuple[TensorType, ...]) -> bool:
    inner = upstream(op.expansion(*placeholders(operands)))
    return any(not isinstance(x.op, Constant) for node in inner for x in _poles(node))


def _sign(node: Node, operands: list[_Sign]) -> _Sign:
    match node.op:
        case Constant(value) if value.size:
            return _Sign(int(value.min() >= 0) + int(value.min() > 0))
        case Square() | Abs() | Relu():
            return _Sign.NOT_NEGATIVE
        case AveragePool():
            return min(*operands, _Sign.NOT_NEGATIVE)
        case Maximum():
            return max(operands)
        case Add():
            return max(operands) if min(operands) else _Sign.ANY
        case Mul() | Div() | Sqrt() | Reduction() | Reshape() | Transpose() | Broadcast():
            return min(operands)
    return _Sign.ANY
