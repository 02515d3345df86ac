"""Dropout without state, for a model that must keep its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gradir.ir import (
    INT64,
    Assign,
    Emitter,
    Graph,
    Node,
    Op,
    Tensor,
    TensorType,
    derived_from,
    transform,
)
from gradir.ir.rewrite import substitute_tensors
from gradir.ops.random import COUNTER

_COUNTS = float(1 << 24)  # as many as a float32 draw can tell apart


@dataclass(frozen=True)
class RandomCount(Op):
    """An integer that the runtime draws anew in each run."""

    foldable: ClassVar[bool] = False

    @property
    def is_random(self) -> bool:
        return True

    def infer(self) -> TensorType:
        return TensorType(INT64, ())

    def to_onnx(self, emit: Emitter) -> str:
        draw = emit.node("RandomUniform", shape=[1], high=_COUNTS)
        return emit.node("Cast", emit.node("Squeeze", draw), to=INT64)


def without_counter(graph: Graph) -> Graph:
    """`graph`, in which a random draw selects the dropout masks, and not a counter in the state."""
    if COUNTER not in graph.updates:
        return graph
    counter = graph.variables[COUNTER]

    def stop_counting(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        return operands[:1] if isinstance(node.op, Assign) and operands[1] is counter else None

    graph = transform(graph, stop_counting).replace(updates={})
    with derived_from(counter.origin):
        count = RandomCount()()
    drawn = dict(
        zip(graph.results, substitute_tensors(graph.results, {counter: count}), strict=True)
    )
    others = [x for x in graph.variables.values() if x is not counter]
    return graph.replace(mapping=lambda tensor: drawn.get(tensor, tensor), variables=others)
