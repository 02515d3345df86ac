"""Random streams, which tell the draws of a graph apart.

A draw such as `random.normal(shape)` has no operand to be numbered by, and a count through the
whole process would give a rebuilt model other noise. So the first graph that reaches a stream
numbers it, in the order in which the draws were made.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import ClassVar

import numpy as np

from gradir.ir.emitter import Emitter
from gradir.ir.errors import GraphError
from gradir.ir.op import Op
from gradir.ir.origin import SHARED_SITE, Origin, derived_from
from gradir.ir.tensor import Node, Tensor, next_serial
from gradir.ir.types import Array, TensorType

RANDOM_ORIGIN = Origin("random", "", site=SHARED_SITE)
"""Tracing leaves nodes of this origin outside of a body, where a graph can find them."""


@dataclass(eq=False)
class Stream(Op):
    """A uint64 scalar that differs from every other stream of its graph. It is set only once."""

    foldable: ClassVar[bool] = False
    number: int | None = None
    serial: int = field(default_factory=next_serial, repr=False)

    def attributes(self) -> dict[str, int | None]:
        return {"number": self.number}

    def infer(self) -> TensorType:
        return TensorType(np.dtype(np.uint64), ())

    def evaluate(self) -> Array:
        if self.number is None:
            raise GraphError("a random tensor has a value only in a graph")
        return np.array(self.number, np.uint64)

    def to_onnx(self, emit: Emitter) -> str:
        return emit.node("Identity", emit.constant(self.evaluate()))  # a node that import can find

    @cached_property
    def substitute(self) -> Tensor:
        """What takes its place in a graph where an older stream has its number."""
        return new_stream()


def new_stream(number: int | None = None) -> Tensor:
    with derived_from(RANDOM_ORIGIN):
        return Stream(number)()


def number_streams(nodes: Sequence[Node]) -> dict[Tensor, Tensor]:
    """Number the new streams, and return substitutes for those that other graphs numbered alike."""
    streams = [(node.op, node.outputs[0]) for node in nodes if isinstance(node.op, Stream)]
    owners: dict[int, Stream] = {}
    free = (number for number in count() if number not in owners)
    substitutes = {}
    for op, tensor in sorted(streams, key=lambda pair: (pair[0].number is None, pair[0].serial)):
        while True:
            op.number = next(free) if op.number is None else op.number
            if owners.setdefault(op.number, op) is op:
                break
            substitutes[tensor] = op.substitute
            assert isinstance(op.substitute.op, Stream)
            op = op.substitute.op
    return substitutes
