"""A graph in float64 for NumPy evaluation. Ops that have none are run by onnxruntime."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gradir.ir import (
    CPU,
    FLOAT64,
    Array,
    Constant,
    Graph,
    Node,
    Op,
    Tensor,
    TensorType,
    rebuild,
    transform,
)
from gradir.ir.leaves import placeholders
from gradir.ir.types import is_float
from gradir.onnx.opaque import RANDOM_OPS, Opaque
from gradir.runtime.session import Session


@dataclass(frozen=True)
class Delegated(Op):
    """Evaluates `op` in a session, in its own element types. All sizes must be fixed."""

    foldable: ClassVar[bool] = False
    op: Op
    operands: tuple[TensorType, ...]

    def infer(self, *operands: TensorType) -> Any:
        return _widened(self.op.infer(*self.operands))

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        feeds = dict(zip(self._session.graph.inputs, operands, strict=True))
        return tuple(self._session.run(feeds).values())

    @cached_property
    def _session(self) -> Session:
        inputs = placeholders(self.operands)
        outputs = {f"result_{i}": result for i, result in enumerate(self.op.apply(*inputs))}
        return Session(Graph(outputs, inputs=inputs), device=str(CPU))


def with_observed_sizes(
    graph: Graph, feeds: Mapping[str, Array], sizes: Mapping[str, int]
) -> Graph:
    """`graph` with the sizes of its feeds fixed, and those that depend on their values too."""
    graph = graph.with_sizes(sizes)
    binders = {str(k): t for node in graph.nodes for k, t in node.bound_sizes().items()}
    if not binders:
        return graph
    probe = Graph({f"size of {k}": t for k, t in binders.items()}, inputs=graph.inputs.values())
    values = Session(probe, device=str(CPU)).run(feeds).values()
    axes = (
        zip(t.shape, v.shape, strict=True) for t, v in zip(binders.values(), values, strict=True)
    )
    return graph.with_sizes({str(d): n for pairs in axes for d, n in pairs if str(d) in binders})


def with_fixed_noise(graph: Graph, feeds: Mapping[str, Array]) -> Graph:
    """`graph` with one draw in place of each random op, so that its runs can be compared."""

    def is_random(node: Node) -> bool:
        return isinstance(node.op, Opaque) and node.op.op_type.startswith(RANDOM_OPS)

    if not any(map(is_random, graph.nodes)):
        return graph
    noise = {f"noise {i}": node.outputs[0] for i, node in enumerate(filter(is_random, graph.nodes))}
    drawn = Session(Graph(noise, inputs=graph.inputs.values()), device=str(CPU)).run(feeds)
    values = {y.node: [Constant(drawn[name])().reshape(y.shape)] for name, y in noise.items()}
    return transform(graph, lambda node, _: values.get(node))


def in_float64(graph: Graph) -> Graph:
    """The same computation with every float widened. All sizes must be fixed."""

    def widen(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        op = node.op
        if node.inputs and type(op).evaluate is Op.evaluate:
            return rebuild(node, operands, Delegated(op, tuple(x.type for x in node.inputs)))
        old = op.attributes()
        changes: dict[str, Any] = {k: new for k in old if (new := _widened(old[k])) is not old[k]}
        op = dataclasses.replace(op, **changes) if changes else op  # type: ignore[type-var]
        return rebuild(node, operands, op.map_bodies(in_float64))

    return transform(graph, widen)


def is_delegated(op: Op) -> bool:
    inner = (node.op for body in op.bodies for node in body.nodes)
    return isinstance(op, Delegated) or any(map(is_delegated, inner))


def _widened(value: Any) -> Any:
    match value:
        case np.dtype() if is_float(value):
            return FLOAT64
        case np.ndarray() if is_float(value.dtype):
            return value.astype(FLOAT64)
        case TensorType():
            return value.with_dtype(_widened(value.dtype))
        case [TensorType(), *_]:
            return tuple(map(_widened, value))
    return value
