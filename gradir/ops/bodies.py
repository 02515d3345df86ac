"""Turns the nodes that a Python function built into a body graph with explicit captures."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from gradir.ir import (
    Array,
    Constant,
    Graph,
    GraphError,
    Node,
    Tensor,
    TensorType,
    evaluate,
    rebuild,
    upstream,
)
from gradir.ir.effects import Assign, Check, Effect
from gradir.ir.graph import body_graph
from gradir.ir.leaves import NamedLeaf, placeholders
from gradir.ir.origin import SHARED_SITE
from gradir.ir.rewrite import substitute_tensors
from gradir.ir.tensor import next_serial
from gradir.ops.creation import DimValue
from gradir.ops.elementwise import StopGradient
from gradir.ops.shape import Broadcast, Reshape


@dataclass(frozen=True)
class Argument(StopGradient):
    """Stands for its operand, or an element of it, in a traced function. No finished graph has one.

    Unlike a new input, it shows where the value comes from, by which dropout tells masks apart.
    """

    foldable: ClassVar[bool] = False
    is_element: bool = False

    def infer(self, source: TensorType) -> TensorType:
        return source.with_shape(source.shape[self.is_element :])

    def evaluate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(
            "a tensor from inside a loop, vmap or a custom gradient is used outside of it",
            hint="return it from the function",
        )

    to_onnx = evaluate


class Trace:
    """Create one, build nodes on its `arguments` and on any other tensors, then `close` it."""

    def __init__(self, arguments: Iterable[Tensor] = ()) -> None:
        self.arguments = list(arguments)
        self._start = next_serial()
        self._results: list[Tensor] = []
        self._nodes: dict[Node, None] = {}

    def __contains__(self, tensor: object) -> bool:
        """Whether `tensor` was computed after this trace began."""
        return (
            isinstance(tensor, Tensor)
            and tensor.node.serial > self._start
            and tensor.origin.site != SHARED_SITE
            and not isinstance(tensor.op, NamedLeaf | Constant)
        )

    def close(self, results: Iterable[Tensor], *, hoist: bool = False) -> None:
        """With `hoist`, what does not depend on the arguments stays outside of the body."""
        self._results = list(results)
        reached = upstream(
            (tensor for tensor in self._results if tensor in self),
            operands=lambda node: [tensor for tensor in node.inputs if tensor in self],
        )
        varying = set(self.arguments)
        for node in reached:
            if not hoist or not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
                self._nodes[node] = None

    @property
    def effects(self) -> list[Node]:
        """The state updates and checks inside. The body leaves them to the op's builder."""
        return [node for node in self._nodes if isinstance(node.op, Assign | Check)]

    @property
    def reads(self) -> list[Tensor]:
        """The arguments and outer tensors that the body needs."""
        operands = [tensor for node in self._nodes for tensor in node.inputs]
        needed = dict.fromkeys([*operands, *self._results])
        return [t for t in needed if t.node not in self._nodes and not _is_fill(t)]

    @property
    def captures(self) -> list[Tensor]:
        return [tensor for tensor in self.reads if tensor not in self.arguments]

    def varies(self, tensor: Tensor) -> bool:
        return tensor.node in self._nodes or tensor in self.arguments

    def body(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Graph:
        """The graph from `inputs`, which must include all `reads`, to `results`."""
        formal = placeholders(tensor.type for tensor in inputs)
        inner = dict(zip(inputs, formal, strict=True))
        for node in self._nodes:
            operands = [inner.get(tensor, tensor) for tensor in node.inputs]
            made = operands[:1] if isinstance(node.op, Effect) else rebuild(node, operands)
            inner.update(zip(node.outputs, made, strict=True))
        return body_graph(formal, [inner.get(tensor, tensor) for tensor in results])


def inline(body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of `body`, computed from `operands` by ordinary nodes."""
    actual = dict(zip(body.inputs.values(), operands, strict=True))
    return substitute_tensors(list(body.outputs.values()), actual)


def evaluate_body(body: Graph, operands: Sequence[Array]) -> list[Array]:
    return list(evaluate(body, dict(zip(body.inputs, operands, strict=True))).values())


def types_of(tensors: Mapping[str, Tensor]) -> tuple[TensorType, ...]:
    return tuple(tensor.type for tensor in tensors.values())


def _is_fill(tensor: Tensor) -> bool:
    """A repeated scalar is copied into the body, where simplification can see its value."""
    while isinstance(tensor.op, Broadcast | Reshape):
        (tensor,) = tensor.inputs
    return isinstance(tensor.op, Constant | DimValue) and tensor.size == 1
