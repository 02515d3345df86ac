"""A body graph in which a named size has a value that is computed at run time.

The gradient of a while loop is a scan over as many steps as the loop took. Naming that number only
inside a body keeps it out of all outer types, so such a gradient can be nested, copied and batched.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np

from gradir.ir import INT64, Array, Dim, Emitter, Graph, Op, ShapeError, Tensor, TensorType, as_dim
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops.bodies import evaluate_body, types_of
from gradir.ops.branching import Cond
from gradir.ops.shape import zeros


@dataclass(frozen=True)
class BindSize(Op):
    """The operands are an int64 scalar n and the captures. If n is 0, the results are zeros.

    The body takes 0, 1, ..., n - 1, whose size has a name of its own, and the captures.
    """

    body: Graph

    @property
    def size(self) -> Dim:
        return types_of(self.body.inputs)[0].shape[0]

    def infer(self, n: TensorType, *captures: TensorType) -> tuple[TensorType, ...]:
        if captures != types_of(self.body.inputs)[1:]:
            raise ShapeError(f"the body of {self.kind} does not take {captures}")
        return types_of(self.body.outputs)

    def with_sizes(self, sizes: Mapping[str, Dim]) -> Self:
        return super().with_sizes({k: dim for k, dim in sizes.items() if k != str(self.size)})

    def evaluate(self, n: Array, *captures: Array) -> tuple[Array, ...]:
        if n > 0:
            return tuple(evaluate_body(self.body, [np.arange(int(n)), *captures]))
        return tuple(np.zeros(y.shape, y.dtype) for y in types_of(self.body.outputs))

    def to_onnx(self, emit: Emitter, n: str, *captures: str) -> tuple[str, ...]:
        zero, one = emit.constant(0, INT64), emit.constant(1, INT64)
        nothing = [zeros(y.shape, y.dtype) for y in types_of(self.body.outputs)]
        skip = body_graph(placeholders(types_of(self.body.inputs)), nothing)
        positions = emit.node("Range", zero, n, one)
        return Cond(self.body, skip).to_onnx(
            emit, emit.node("Greater", n, zero), positions, *captures
        )


def unused_size(body: Graph) -> Dim:
    """A name for `BindSize` that hides none of those that `body` mentions."""
    taken = {name.text for node in body.nodes for name in node.op.size_names}
    return as_dim(next(name for n in count() if (name := f"loop_steps_{n}") not in taken))


def bind_size(
    n: Tensor, positions: Tensor, captures: Mapping[Tensor, Tensor], results: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`results`, which are built on placeholders: `positions`, and one for each of the captures."""
    read = set(body_graph([positions], results).inputs.values())
    used = {formal: actual for formal, actual in captures.items() if formal in read}
    return BindSize(body_graph([positions, *used], results)).apply(n, *used.values())
