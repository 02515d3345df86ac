"""Decides which nodes compute in a half type. The choice is the same for both.

Products do, and so does what lies between two of them and is safe there. A norm there reads and
writes halves, with float32 inside. That leaves sums, a residual stream that only norms read,
exponentials, losses and any op that is not known here in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from gradir.ir import BOOL, FLOAT32, Constant, Graph, Node, Tensor, Trait
from gradir.ir.effects import value_operands
from gradir.ops.arithmetic import Add, Mul, Sub
from gradir.ops.attention import Attention
from gradir.ops.elementwise import Cast
from gradir.ops.pooling import ArgMaxPool
from gradir.ops.shape import Broadcast, Reshape

_FITS_HALVES = Trait.CONTRACTS | Trait.EXACT | Trait.VIEW | Trait.BOUNDED
FLOAT16_TINY, FLOAT16_MAX = 2.0**-14, 65504.0
_LARGEST_FACTOR = 4.0  # a gradient's scale leaves room for this much growth


def half_nodes(graph: Graph, is_exempt: Callable[[Node], bool]) -> set[Node]:
    after_product: set[Node] = set()
    able: set[Node] = set()
    streams = _residual_streams(graph)
    for node in graph.nodes:
        if Trait.CONTRACTS in node.op.traits or any(x.node in after_product for x in node.inputs):
            after_product.add(node)
            if not is_exempt(node) and _is_able(node, able, streams):
                able.add(node)
    chosen: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = (r for y in node.outputs for r in graph.consumers[y] if y in float_operands(r))
        if node in able and (Trait.CONTRACTS in node.op.traits or not chosen.isdisjoint(readers)):
            chosen.add(node)
    # These give integers, and so just follow their operand.
    return chosen | {
        n for n in graph.nodes if isinstance(n.op, ArgMaxPool) and n.inputs[0].node in chosen
    }


def float_operands(node: Node) -> Sequence[Tensor]:
    """The operands whose element type the node computes in."""
    if Trait.NORMALIZES in node.op.traits:
        return node.inputs[:1]
    if isinstance(node.op, Attention):  # a mask's large numbers would not fit
        return node.inputs[:3]
    return [x for x in value_operands(node) if x.type.is_float]


def scope_matches(scope: str, patterns: Iterable[str]) -> bool:
    """Whether a glob matches `scope` or a scope around it."""
    return any(
        scope == glob or fnmatchcase(scope, glob) or fnmatchcase(scope, f"{glob}/*")
        for glob in patterns
    )


def _is_able(node: Node, able: Container[Node], streams: Container[Tensor]) -> bool:
    operands = float_operands(node)
    if not operands or any(x.dtype != FLOAT32 for x in operands):
        return False
    bounds = [_bound(x) for x in operands if isinstance(_source(x).op, Constant)]
    if not all(bound == 0 or FLOAT16_TINY <= bound <= FLOAT16_MAX for bound in bounds):
        return False
    match node.op:
        case Broadcast():  # its gradient is a long sum
            return False
        case op if Trait.NORMALIZES in op.traits:
            return operands[0].node in able and operands[0] not in streams
        case Add() | Sub():
            return any(x.node in able for x in operands)
        case Mul():
            return all(x.node in able or _bound(x) <= _LARGEST_FACTOR for x in operands)
    return bool(node.op.traits & _FITS_HALVES)


def _residual_streams(graph: Graph) -> set[Tensor]:
    """The sums of two whole tensors, and what follows from them with no product or norm between.

    Such a stream adds up a term for each layer, and inverting a coupling subtracts them again.
    """
    streams: set[Tensor] = set()
    for node in graph.nodes:
        is_sum = isinstance(node.op, Add | Sub) and node.inputs[0].shape == node.inputs[1].shape
        passes_on = not node.op.traits & (Trait.CONTRACTS | Trait.NORMALIZES)
        if is_sum or (passes_on and not streams.isdisjoint(node.inputs)):
            streams.update(node.outputs)
    return streams


def _bound(x: Tensor) -> float:
    """The largest magnitude in a constant or in a scaled mask, such as dropout's."""
    match _source(x):
        case Tensor(Constant(value)):
            return float(np.abs(value).max(initial=0))
        case Tensor(Cast(), [mask]) if mask.dtype == BOOL:
            return 1
        case Tensor(Mul(), [Tensor(Cast()) as mask, Tensor(Constant()) as factor]):
            return _bound(mask) * _bound(factor)
    return math.inf


def _source(x: Tensor) -> Tensor:
    while isinstance(x.op, Broadcast | Reshape):
        (x,) = x.inputs
    return x
